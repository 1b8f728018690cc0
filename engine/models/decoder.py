"""The one decoder that every supported family shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import Batch, Kernels, Linear, Rope
from .config import ModelConfig
from .weights import EMBEDDING, HEAD, Weights


@dataclass
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    rope: Rope
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, cos_sin: Tensor, dtype: torch.dtype
    ) -> None:
        self.config = config
        self._kernels = kernels
        hidden, mlp, head, traits = config.hidden_size, config.mlp_size, config.head_size, config.traits

        def stacked(rows: dict[str, int], suffix: str, *columns: int) -> Tensor:
            """The named tensors, one below the other."""
            whole = torch.empty(sum(rows.values()), *columns, dtype=dtype, device=cos_sin.device)
            for name, part in zip(rows, torch.split(whole, list(rows.values())), strict=True):
                weights.fill(f"{name}.{suffix}", part)
            return whole

        def linear(rows: dict[str, int], columns: int, bias: bool) -> Linear:
            return kernels.linear(stacked(rows, "weight", columns), stacked(rows, "bias") if bias else None)

        def norm(name: str, size: int) -> Tensor:
            return stacked({name: size}, "weight")

        def layer(at: str) -> _Layer:
            queries, keys = config.heads * head, config.kv_heads * head
            qkv = {f"{at}.self_attn.{n}_proj": size for n, size in (("q", queries), ("k", keys), ("v", keys))}
            query_norm, key_norm = (
                norm(f"{at}.self_attn.{n}_norm", head) if traits.head_norm else None for n in "qk"
            )
            return _Layer(
                attention_norm=norm(f"{at}.input_layernorm", hidden),
                qkv=linear(qkv, hidden, traits.qkv_bias),
                rope=Rope(cos_sin, query_norm, key_norm, config.eps),
                output=linear({f"{at}.self_attn.o_proj": hidden}, queries, traits.output_bias),
                mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
                gate_up=linear(
                    {f"{at}.mlp.gate_proj": mlp, f"{at}.mlp.up_proj": mlp}, hidden, traits.mlp_bias
                ),
                down=linear({f"{at}.mlp.down_proj": hidden}, mlp, traits.mlp_bias),
            )

        # A fine-tune may have trained its head apart and left the flag on. transformers then unties them too.
        tied = weights.tied_matrix() if config.tied_embeddings else None
        # The largest tensors come first: loading one takes scratch memory of its own size.
        if tied is None:
            self.head = linear({HEAD: config.vocab_size}, hidden, bias=False)
        self._embedding = stacked({tied or EMBEDDING: config.vocab_size}, "weight", hidden)
        if tied is not None:
            self.head = kernels.linear(self._embedding, None, shared=True)
        self._layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = norm("model.norm", hidden)

    def forward(self, tokens: Tensor, batch: Batch, kv: Sequence[Tensor], keep: Tensor | None) -> Tensor:
        """Writes every token's KV, and returns what `head` takes for the tokens in `keep` (None: all)."""
        kernels, eps = self._kernels, self.config.eps
        residual, update = self._embedding.index_select(0, tokens), None
        for layer, layer_kv in zip(self._layers, kv, strict=True):
            qkv = layer.qkv(kernels.add_norm(update, residual, layer.attention_norm, eps))
            qkv = qkv.view(len(tokens), -1, self.config.head_size)
            kernels.rope_store(qkv, layer_kv, batch, layer.rope)
            attended = kernels.attend(qkv, layer_kv, batch)
            if keep is not None and layer is self._layers[-1]:  # from here on no token affects another
                attended, residual = attended.index_select(0, keep), residual.index_select(0, keep)
                if not len(keep):
                    return residual
            hidden = kernels.add_norm(layer.output(attended), residual, layer.mlp_norm, eps)
            update = layer.down(kernels.silu_mul(layer.gate_up(hidden)))
        return kernels.add_norm(update, residual, self._final_norm, eps)
