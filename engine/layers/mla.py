"""The attention block of a decoder layer that has DeepSeek's multi-head latent attention (MLA).

`DecoderLayer` calls it in the same way as the block in `attention.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..kernels.mla.interface import MlaHeadShape, MlaWeights
from ..models.config import MlaConfig
from ..quantization.activation_scales import latent_scale_parameters, scale_for_bound
from .base import Layer, LayerContext
from .indexer import Indexer
from .linear import Linear
from .norm import RmsNorm
from .parameter import MatrixShard, Parameters
from .rope import MlaRotaryEmbedding


@dataclass(eq=False)
class MlaAttention(Layer):
    """Pre-norm multi-head latent attention.

    The back end applies `kv_b_proj`, because it chooses whether to expand the cached latents or to project
    the queries into the latent space.
    """

    ctx: LayerContext
    module: str  # the prefix under which a checkpoint stores the scale of an FP8 KV cache
    mla: MlaConfig
    norm: RmsNorm
    qkv_a_proj: Linear  # its outputs are the queries, followed by the KV latent
    q_up: tuple[RmsNorm, Linear] | None  # expands the queries, if the model compresses them too
    rope: MlaRotaryEmbedding
    kv_b_proj: MatrixShard
    o_proj: Linear
    indexer: Indexer | None = None  # in a sparse model, a layer without one reuses the latest selection

    def __post_init__(self) -> None:
        mla, heads = self.mla, self.ctx.sharding.num_heads
        indexer = mla.indexer.shape if mla.indexer else None
        sizes = mla.kv_lora_rank, mla.qk_rope_head_dim, mla.qk_nope_head_dim, mla.v_head_dim
        self.head_shape = MlaHeadShape(heads, *sizes, mla.scale, indexer)
        kernels = self.ctx.kernels
        self._backend = (kernels.sparse_mla if indexer else kernels.mla)(self.head_shape)

    def create(self) -> Parameters:
        self._kv_up = self.ctx.empty(*self.kv_b_proj.shape)
        loader = self.ctx.quant.load_dequantized
        parameters = self.kv_b_proj.weight_parameters(self._kv_up, loader, self._split_kv_b_proj)
        if self.ctx.has_kv_scales:
            self._stored_scale = self.ctx.empty(1, dtype=torch.float32)
            parameters |= latent_scale_parameters(self.module, self._stored_scale)
        return parameters

    def finish(self) -> None:
        """Chooses the scale of an FP8 cache.

        Without a calibrated scale, the latent's norm supplies one: no feature of an RMSNorm's output exceeds
        its weight times the square root of the size. A scale of 1 would leave a layer with small weights in
        FP8's subnormal range.
        """
        scale, norm = 1.0, self.rope.kernel_args.norm
        if self.ctx.has_kv_scales:
            scale = float(self._stored_scale) or scale_for_bound(len(norm) ** 0.5 * float(norm.abs().max()))
        self.weights = MlaWeights(self._kv_up, scale)

    def size_bytes(self) -> int:
        return self.kv_b_proj.numel * self.ctx.dtype.itemsize

    def forward(self, update: Tensor | None, residual: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        latent_size = self.mla.kv_lora_rank + self.mla.qk_rope_head_dim
        projected = self.qkv_a_proj.norm_forward(update, residual, self.norm)
        queries, latent = projected[:, :-latent_size], projected[:, -latent_size:]
        if self.q_up:
            (q_norm, q_b_proj), q_latent = self.q_up, queries.contiguous()
            queries = q_b_proj.norm_forward(None, q_latent, q_norm)
            if self.indexer:
                self.indexer.forward(residual, self.norm, q_latent, q_norm, kv, batch)
        # The latents come first in a layer's part of a page, and an indexer's keys may follow them.
        entry_size = self.head_shape.entry_size(latent.itemsize // kv.itemsize)
        cache = kv.as_strided((len(kv), kv.shape[3], entry_size), (kv.stride(0), entry_size, 1))
        return self._backend.attend(queries, latent, cache, batch, self.rope.kernel_args, self.weights)

    def _split_kv_b_proj(self, weight: Tensor) -> None:
        """Moves all key rows of `kv_b_proj` before its value rows. The checkpoint alternates them."""
        nope_size = self.mla.qk_nope_head_dim
        by_head = torch.unflatten(weight, 0, (self.head_shape.num_heads, -1))
        weight.copy_(torch.cat((by_head[:, :nope_size].flatten(0, 1), by_head[:, nope_size:].flatten(0, 1))))
