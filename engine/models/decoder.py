"""The one decoder that every supported family shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..collectives import Collectives
from ..kernels.interface import Batch, Kernels, Linear, Rope
from .config import ModelConfig
from .sharding import Sharding, vocabulary_parts
from .weights import EMBEDDING, HEAD, Cut, Weights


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
    """One rank's part of the model. All ranks make the same calls in the same order."""

    def __init__(
        self,
        config: ModelConfig,
        sharding: Sharding,
        weights: Weights,
        kernels: Kernels,
        collectives: Collectives,
        cos_sin: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self.config = config
        self.collectives = collectives
        self._kernels = kernels
        hidden, head, traits = Cut.whole(config.hidden_size), Cut.whole(config.head_size), config.traits

        def stacked(rows: dict[str, Cut], suffix: str, *columns: Cut) -> Tensor:
            """This rank's parts of the named tensors, one below the other."""
            heights, widths = ([len(cut.kept) for cut in cuts] for cuts in (rows.values(), columns))
            whole = torch.empty(sum(heights), *widths, dtype=dtype, device=cos_sin.device)
            for (name, cut), part in zip(rows.items(), torch.split(whole, heights), strict=True):
                weights.fill(f"{name}.{suffix}", part, (cut, *columns))
            return whole

        def linear(rows: dict[str, Cut], columns: Cut, bias: bool) -> Linear:
            bias = bias and columns.kept.start == 0  # products that are summed over ranks add it once
            return kernels.linear(stacked(rows, "weight", columns), stacked(rows, "bias") if bias else None)

        def norm(name: str, size: Cut) -> Tensor:
            return stacked({name: size}, "weight")

        def layer(at: str) -> _Layer:
            queries, keys, mlp = sharding.queries, sharding.keys, sharding.mlp
            qkv = {f"{at}.self_attn.{n}_proj": cut for n, cut in (("q", queries), ("k", keys), ("v", keys))}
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
            self._head = linear({HEAD: sharding.vocabulary}, hidden, bias=False)
        self._embedding = stacked({tied or EMBEDDING: Cut.whole(config.vocab_size)}, "weight", hidden)
        if tied is not None:
            own = sharding.vocabulary.kept
            self._head = kernels.linear(self._embedding[own.start : own.stop], None, shared=True)
        self._layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = norm("model.norm", hidden)
        parts = vocabulary_parts(config.vocab_size, collectives.size)
        self._repeated_logits = [0, *(before.stop - part.start for before, part in pairwise(parts))]

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        kv: Sequence[Tensor],
        keep: Tensor | None,
        after_layer: Callable[[int], None],
    ) -> Tensor:
        """Writes every token's KV, and returns what `head` takes for the tokens in `keep` (None: all).

        `after_layer` follows a sum over ranks, so by then every rank has written that layer's KV.
        """
        kernels, total, eps = self._kernels, self.collectives.sum, self.config.eps
        residual, update = self._embedding.index_select(0, tokens), None
        for index, (layer, layer_kv) in enumerate(zip(self._layers, kv, strict=True)):
            qkv = layer.qkv(kernels.add_norm(update, residual, layer.attention_norm, eps))
            qkv = qkv.view(len(tokens), -1, self.config.head_size)
            kernels.rope_store(qkv, layer_kv, batch, layer.rope)
            attended = kernels.attend(qkv, layer_kv, batch)
            if keep is not None and layer is self._layers[-1]:  # from here on no token affects another
                attended, residual = attended.index_select(0, keep), residual.index_select(0, keep)
                if not len(keep):
                    return residual
            hidden = kernels.add_norm(total(layer.output(attended)), residual, layer.mlp_norm, eps)
            after_layer(index)
            update = total(layer.down(kernels.silu_mul(layer.gate_up(hidden))))
        return kernels.add_norm(update, residual, self._final_norm, eps)

    def head(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self.collectives.size == 1:
            return logits
        parts = zip(self.collectives.gather(logits), self._repeated_logits, strict=True)
        return torch.cat([part[:, repeated:] for part, repeated in parts], dim=1)
