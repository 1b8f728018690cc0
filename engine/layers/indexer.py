"""The indexer of DeepSeek Sparse Attention, which chooses the earlier tokens that each token attends to.

`MlaAttention` calls it before it attends. The indexer's keys lie behind the MLA latents in the same pages, so
they are cached, handed off and stored with them. A KV cache group of their own would leave most of each of
its pages empty: a key has 128 values, and a latent has 576.
"""

import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..kernels.mla.interface import IndexerRope, MlaHeadShape
from ..quantization.activation_scales import scale_for_bound
from .base import Layer, LayerContext
from .linear import Linear
from .norm import RmsNorm
from .parameter import MatrixShard, Parameter, Parameters, ShardRange

_KEY_NORM_EPS = 1e-6


class Indexer(Layer):
    """One layer's indexer. Every rank runs all of it, so that all ranks choose the same tokens."""

    def __init__(self, ctx: LayerContext, module: str, head_shape: MlaHeadShape) -> None:
        mla, whole = ctx.sharding.config.arch.mla, ShardRange.whole
        assert mla and mla.indexer and mla.q_lora_rank
        self.ctx, self._module, self._interleaved = ctx, module, mla.indexer.interleaved
        self._heads, self._head_size, _ = mla.indexer.shape
        self._backend = ctx.kernels.sparse_mla(head_shape)
        q_rows = {f"{module}.wq_b": whole(self._heads * self._head_size)}
        self.q_proj = Linear(ctx, MatrixShard(q_rows, whole(mla.q_lora_rank)))
        rows = {f"{module}.wk": whole(self._head_size), f"{module}.weights_proj": whole(self._heads)}
        self.key_and_weights_proj = Linear(ctx, MatrixShard(rows, ctx.sharding.hidden))

    def create(self) -> Parameters:
        weight, bias = (self.ctx.empty(self._head_size, dtype=torch.float32) for _ in range(2))
        self._rope = IndexerRope(self.ctx.cos_sin[0], weight, bias, _KEY_NORM_EPS, self._interleaved)
        shards = (ShardRange.whole(self._head_size),)
        return {
            f"{self._module}.k_norm.weight": Parameter(weight, shards),
            f"{self._module}.k_norm.bias": Parameter(bias, shards),
        }

    def finish(self) -> None:
        """Scales the keys into FP8's range if the cache is FP8. A positive factor changes no selection.

        The bound is that of the normalised key's length, doubled because YaRN may lengthen it.
        """
        if self.ctx.has_kv_scales:
            weight, bias = self._rope.weight, self._rope.bias
            scale = scale_for_bound(2 * float(self._head_size**0.5 * weight.abs().max() + bias.norm()))
            weight /= scale
            bias /= scale

    def forward(
        self,
        residual: Tensor,
        norm: RmsNorm,
        q_latent: Tensor,
        q_norm: RmsNorm,
        kv: Tensor,
        batch: ForwardBatch,
    ) -> None:
        """Stores the tokens' keys in `kv`, and leaves the selection in `batch` for the attention back end.

        The norms are those of the attention block, for its input and for its compressed queries.
        """
        size, page_size = self._head_size, kv.shape[3]
        queries = torch.unflatten(self.q_proj.norm_forward(None, q_latent, q_norm), 1, (self._heads, size))
        projected = self.key_and_weights_proj.norm_forward(None, residual, norm)
        cache = torch.unflatten(kv.view(len(kv), -1)[:, -page_size * size :], 1, (page_size, size))
        self._backend.select_tokens(
            queries, projected[:, :size], projected[:, size:], cache, batch, self._rope
        )
