"""The one decoder that every supported family shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..collectives import Collectives
from ..kernels.interface import Batch, Fp8Matrix, Kernels, Projection, Rope
from .config import ModelConfig
from .quantization import Fp8Scheme
from .sharding import Matrix, Sharding, vocabulary_parts
from .tensors import TensorReader
from .weights import EMBEDDING, HEAD, Cut, Weights


@dataclass
class _Layer:
    attention_norm: Tensor
    qkv: Projection
    rope: Rope
    kv_scales: Tensor | None
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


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
        scheme: Fp8Scheme | None = None,
        fp8_kv: bool = False,
    ) -> None:
        self.config = config
        self.collectives = collectives
        self._kernels = kernels
        hidden, head, traits = Cut.whole(config.hidden_size), Cut.whole(config.head_size), config.traits
        reader = TensorReader(weights, dtype, cos_sin.device, scheme)
        own_heads = range(
            *(end // config.head_size for end in (sharding.keys.kept.start, sharding.keys.kept.stop))
        )

        def projection(matrix: Matrix, has_bias: bool, is_head: bool = False) -> Projection:
            # Products that are summed over ranks add the bias once.
            bias = reader.stacked(matrix.rows, "bias") if has_bias and not matrix.columns.kept.start else None
            if isinstance(weight := reader.matrix(matrix, is_head), Fp8Matrix):
                return kernels.fp8_projection(weight, bias, dtype)
            return Projection(kernels, kernels.linear(weight, bias))

        def norm(name: str, size: Cut) -> Tensor:
            return reader.stacked({name: size}, "weight")

        def layer(index: int) -> _Layer:
            at = f"model.layers.{index}"
            qkv, output, gate_up, down = sharding.layer_matrices(index, config.hidden_size)
            query_norm, key_norm = (
                norm(f"{at}.self_attn.{n}_norm", head) if traits.head_norm else None for n in "qk"
            )
            return _Layer(
                attention_norm=norm(f"{at}.input_layernorm", hidden),
                qkv=projection(qkv, traits.qkv_bias),
                rope=Rope(cos_sin, query_norm, key_norm, config.eps),
                kv_scales=reader.kv_scales(f"{at}.self_attn", Cut(config.kv_heads, own_heads))
                if fp8_kv
                else None,
                output=projection(output, traits.output_bias),
                mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
                gate_up=projection(gate_up, traits.mlp_bias),
                down=projection(down, traits.mlp_bias),
            )

        # A fine-tune may have trained its head apart and left the flag on. transformers then unties them too.
        tied = weights.tied_matrix() if config.tied_embeddings else None
        shares = tied is not None and not (scheme and scheme.at_load)
        # The largest tensors come first: loading one takes scratch memory of its own size.
        if not shares:
            vocabulary = Matrix({tied or HEAD: sharding.vocabulary}, hidden)
            self._head = projection(vocabulary, has_bias=False, is_head=True).of
        self._embedding = reader.stacked({tied or EMBEDDING: Cut.whole(config.vocab_size)}, "weight", hidden)
        if shares:
            own = sharding.vocabulary.kept
            self._head = kernels.linear(self._embedding[own.start : own.stop], None, shared=True)
        self._layers = [layer(index) for index in range(config.layers)]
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
            qkv = layer.qkv.of_norm(update, residual, layer.attention_norm, eps)
            qkv = qkv.view(len(tokens), -1, self.config.head_size)
            kernels.rope_store(qkv, layer_kv, batch, layer.rope, layer.kv_scales)
            attended = kernels.attend(qkv, layer_kv, batch, layer.kv_scales)
            if keep is not None and layer is self._layers[-1]:  # from here on no token affects another
                attended, residual = attended.index_select(0, keep), residual.index_select(0, keep)
                if not len(keep):
                    return residual
            update = total(layer.output.of(attended))
            after_layer(index)
            gate_up = layer.gate_up.of_norm(update, residual, layer.mlp_norm, eps)
            update = total(layer.down.of_gated(gate_up))
        return kernels.add_norm(update, residual, self._final_norm, eps)

    def head(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self.collectives.size == 1:
            return logits
        parts = zip(self.collectives.gather(logits), self._repeated_logits, strict=True)
        return torch.cat([part[:, repeated:] for part, repeated in parts], dim=1)
