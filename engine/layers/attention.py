"""The attention block of a decoder layer: MHA or GQA. `mla.py` has DeepSeek's MLA.

A block adds the previous block's `update` to `residual`, normalises and projects the sum, and has its
attention back end store the KV and attend. `DecoderLayer` then applies `o_proj` and all-reduces the result.
A block asks for its back end in its constructor, so a head shape that the device cannot run is refused before
any weight is downloaded.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch, MhaHeadShape
from ..quantization.activation_scales import kv_scale_parameters
from .base import Layer, LayerContext
from .linear import Linear
from .norm import RmsNorm
from .parameter import Parameter, Parameters
from .rope import RotaryEmbedding


@dataclass(eq=False)
class Attention(Layer):
    """Pre-norm multi-head or grouped-query attention, with an optional sliding window and optional sinks."""

    is_gated: ClassVar[bool] = False
    ctx: LayerContext
    module: str  # the prefix under which a checkpoint stores the sinks, and the scales of an FP8 KV cache
    norm: RmsNorm
    qkv_proj: Linear
    rope: RotaryEmbedding
    o_proj: Linear
    index: int  # of the decoder layer, which decides the window and the shape of the KV heads

    def __post_init__(self) -> None:
        sharding, config = self.ctx.sharding, self.ctx.sharding.config
        (kv_heads, self._head_size), self.window = (
            config.kv_shape_at(self.index),
            config.window_at(self.index),
        )
        self._kv_heads = sharding.split_heads(kv_heads)
        shape = sharding.num_heads, len(self._kv_heads.kept), self._head_size
        spec = MhaHeadShape(
            *shape,
            is_gated=self.is_gated,
            has_fp8_cache=self.ctx.has_kv_scales,
            is_bidirectional=config.layer_type_at(self.index) in self.ctx.bidirectional_layers,
        )
        self._backend = self.ctx.kernels.attention.for_mha(spec)
        self.sinks: Tensor | None = None  # [heads]
        self.kv_scales: Tensor | None = None  # [key or value, KV heads]

    def create(self) -> Parameters:
        sharding, parameters = self.ctx.sharding, {}
        if sharding.config.arch.attention_sinks:
            self.sinks = self.ctx.empty(sharding.num_heads, dtype=torch.float32)
            parameters[f"{self.module}.sinks"] = Parameter(
                self.sinks, (sharding.split(sharding.config.heads),)
            )
        if self.ctx.has_kv_scales:
            self.kv_scales = self.ctx.empty(2, len(self._kv_heads.kept), dtype=torch.float32)
            parameters |= kv_scale_parameters(self.module, self.kv_scales, self._kv_heads)
        return parameters

    def forward(self, update: Tensor | None, residual: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        return self._attend(self._project(update, residual), kv, batch)

    def store_kv(self, residual: Tensor, kv: Tensor, batch: ForwardBatch) -> None:
        """Writes the tokens' keys and values as `forward` does, without attending."""
        qkv = self._project(None, residual)
        self._backend.rope_and_store(qkv, kv, batch, self.rope.kernel_args, self.kv_scales)

    def _project(self, update: Tensor | None, residual: Tensor) -> Tensor:
        qkv = self.qkv_proj.norm_forward(update, residual, self.norm)
        return qkv.view(len(residual), -1, self._head_size)

    def _attend(self, qkv: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        rope = self.rope.kernel_args
        return self._backend.store_and_attend(qkv, kv, batch, rope, self.kv_scales, self.window, self.sinks)


class GatedAttention(Attention):
    """Attention whose output is multiplied by the sigmoid of a gate. `q_proj` puts one after each query."""

    is_gated = True

    def _attend(self, qkv: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        gates = qkv[:, 1 : 2 * self.ctx.sharding.num_heads : 2]
        return self.ctx.kernels.sigmoid_mul(super()._attend(qkv, kv, batch), gates)
