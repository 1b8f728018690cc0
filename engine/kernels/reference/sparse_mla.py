"""The reference back end for sparse MLA, in plain PyTorch. `TorchKernels` creates it."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..attention.interface import ForwardBatch
from ..interface import FP8
from ..mla.interface import IndexerRope, MlaHeadShape, SparseMlaBackend
from .attention import rms_norm, rotate
from .mla import ReferenceMlaBackend
from .scaled import to_fp8

_SCRATCH_VALUES = 2**22  # bounds the scores, and the gathered latents, of one call


class ReferenceSparseMlaBackend(ReferenceMlaBackend, SparseMlaBackend):
    """The `SparseMlaBackend` of the CPU.

    Its selection is [tokens, top_k] positions. A token with a shorter context repeats its own position.
    """

    def __init__(self, spec: MlaHeadShape) -> None:
        super().__init__(spec)
        assert spec.indexer
        self._top_k = spec.indexer.top_k

    def select_tokens(
        self,
        queries: Tensor,
        key: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        rope: IndexerRope,
    ) -> None:
        page_size, positions = cache.shape[1], batch.positions
        math, wide = self._math, key.float()
        key = rms_norm(wide - math.mean(wide), rope.weight, rope.eps, math) + rope.bias  # a LayerNorm
        for heads in (queries, key[:, None]):
            rotate(heads[:, :, : rope.cos_sin.shape[1]], rope.cos_sin, batch.cos_sin_rows, rope.interleaved)
        key = key.to(queries.dtype)
        stored = to_fp8(key, torch.tensor(1.0)) if cache.dtype == FP8 else key
        pages = batch.page_table[batch.rows, positions // page_size]
        cache.view(torch.uint8)[pages, positions % page_size] = stored.view(torch.uint8)

        width = min(self._top_k, int(positions.max()) + 1)
        selected = positions[:, None].long().repeat(1, width)
        for first, row, start, count in batch.exact_sequences().stacked().tolist():
            context = torch.arange(start + count, device=cache.device)
            keys = cache[batch.page_table[row, context // page_size], context % page_size].float()
            step = max(1, _SCRATCH_VALUES // (queries.shape[1] * len(context)))
            for begin in range(first, first + count, step):
                own = slice(begin, min(begin + step, first + count))
                by_head = math.linear(queries[own].float(), keys).relu()
                scores = math.linear(weights[own, None].float(), by_head.mT)[:, 0]
                scores.masked_fill_(context > positions[own, None], -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, :width]
                selected[own, : best.shape[1]] = best.minimum(positions[own, None])
        batch.memo[self] = selected

    def _attend_on_latent(
        self, queries: Tensor, cache: Tensor, batch: ForwardBatch, kv_scale: float
    ) -> Tensor:
        selected, page_size, latent_size = batch.memo[self], cache.shape[1], queries.shape[2]
        pages = batch.page_table[batch.rows[:, None], selected // page_size]
        visible = torch.arange(selected.shape[1], device=cache.device) <= batch.positions[:, None]
        output, step = torch.empty_like(queries), max(1, _SCRATCH_VALUES // (selected.shape[1] * latent_size))
        for begin in range(0, len(queries), step):
            own = slice(begin, begin + step)
            latents = cache[pages[own], selected[own] % page_size]
            if cache.dtype == FP8:
                latents = self._dequantised(kv_scale, queries.dtype, latents)
            output[own] = self._attend_selected(queries[own], latents, visible[own, None])
        return output

    def _attend_selected(self, queries: Tensor, latents: Tensor, visible: Tensor) -> Tensor:
        """Attends [tokens, heads, size] to each token's own `latents`, [tokens, top_k, size]."""
        return scaled_dot_product_attention(queries, latents, latents, visible, scale=self._shape.scale)
