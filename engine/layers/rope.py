"""Rotary position embedding (RoPE).

One kernel applies the norms and the rotation and writes the KV cache, and the attention layer launches it.
These layers own the norms, and collect that kernel's arguments.
"""

from ..kernels.attention.interface import Rope
from ..kernels.mla.interface import MlaRope
from .base import Layer, LayerContext
from .norm import RmsNorm


class RotaryEmbedding(Layer):
    """RoPE for the queries and keys of decoder layer `index`, after an optional RMSNorm on each head."""

    def __init__(self, ctx: LayerContext, index: int, *qk_norms: RmsNorm) -> None:
        self.ctx, self._index, self._qk_norms = ctx, index, qk_norms

    def finish(self) -> None:
        config = self.ctx.sharding.config
        cos_sin = self.ctx.cos_sin[-1 if config.window_at(self._index) else 0]
        query_norm, key_norm = [norm.kernel_args.weight for norm in self._qk_norms] or (None, None)
        self.kernel_args = Rope(cos_sin, query_norm, key_norm, config.eps, config.arch.value_norm)


class MlaRotaryEmbedding(Layer):
    """RoPE for the rotary part of MLA's queries and keys, together with the RMSNorm of the KV latent."""

    def __init__(self, ctx: LayerContext, latent_norm: RmsNorm, interleaved: bool) -> None:
        self.ctx, self._latent_norm, self._interleaved = ctx, latent_norm, interleaved

    def finish(self) -> None:
        self.kernel_args = MlaRope(self.ctx.cos_sin[0], *self._latent_norm.kernel_args, self._interleaved)
