"""The attention block of a decoder layer that has DeepSeek's multi-head latent attention (MLA).

`DecoderLayer` calls it in the same way as the block in `attention.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..kernels.mla.interface import MlaHeadShape
from ..models.config import MlaConfig
from .base import Layer, LayerContext
from .graph_break import run_attention
from .indexer import Indexer
from .linear import Linear
from .norm import RmsNorm
from .parameter import MatrixShard, Parameters
from .rope import MlaRotaryEmbedding


@dataclass(eq=False)
class MlaAttention(Layer):
    """Pre-norm multi-head latent attention with absorbed projections.

    The cached latents are never expanded. The key half of `kv_b_proj` is applied to the queries, and its
    value half to the attention output.
    """

    ctx: LayerContext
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
        self.head_shape = MlaHeadShape(heads, mla.kv_lora_rank, mla.qk_rope_head_dim, mla.scale, indexer)
        kernels = self.ctx.kernels
        self._backend = (kernels.sparse_mla if indexer else kernels.mla)(self.head_shape)

    def create(self) -> Parameters:
        """Allocates `kv_b_proj` as its two halves.

        `key_up` and `value_up` are contiguous [heads, head dim, kv_lora_rank], in one allocation.
        """
        mla, heads, weight = self.mla, self.ctx.sharding.num_heads, self.ctx.empty(*self.kv_b_proj.shape)
        halves = torch.split(weight, [heads * mla.qk_nope_head_dim, heads * mla.v_head_dim])
        self.key_up, self.value_up = (half.view(heads, -1, mla.kv_lora_rank) for half in halves)
        return self.kv_b_proj.weight_parameters(
            weight, self.ctx.quant.load_dequantized, self._split_kv_b_proj
        )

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
        width = self.ctx.sharding.num_heads * self.mla.v_head_dim
        return run_attention(self._attend, [queries, latent], kv, batch, width)

    def _attend(self, queries: Tensor, latent: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        mla, latent_size = self.mla, latent.shape[1]
        heads = torch.unflatten(queries, 1, (len(self.key_up), -1))
        q_nope, q_rope = torch.split(heads, [mla.qk_nope_head_dim, mla.qk_rope_head_dim], 2)
        queries = torch.cat((_bmm_by_head(q_nope, self.key_up), q_rope), 2)
        # The latents come first in a layer's part of a page, and an indexer's keys may follow them.
        cache = kv.as_strided((len(kv), kv.shape[3], latent_size), (kv.stride(0), latent_size, 1))
        q_rope = queries[:, :, mla.kv_lora_rank :]
        self._backend.rope_and_store(latent, q_rope, cache, batch, self.rope.kernel_args)
        return _bmm_by_head(self._backend.attend(queries, cache, batch), self.value_up.mT).flatten(1)

    def _split_kv_b_proj(self, weight: Tensor) -> None:
        """Moves all key rows of `kv_b_proj` before its value rows. The checkpoint alternates them."""
        by_head = weight.view(len(self.key_up), -1, self.mla.kv_lora_rank).clone()
        self.key_up.copy_(by_head[:, : self.mla.qk_nope_head_dim])
        self.value_up.copy_(by_head[:, self.mla.qk_nope_head_dim :])


def _bmm_by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies [tokens, heads, m] by [heads, m, n], which gives [tokens, heads, n]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
