"""The attention back ends of deterministic mode on the CPU. `cpu.py` creates them.

They inherit RoPE and the KV cache write from the reference back ends. Their softmax is exact in the sense of
`cpu_math.py`: a key that a query does not see adds an exact zero. So a token gets the same bits whether it is
decoded, verified as a draft, or computed in a prefill chunk of any size.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..attention.interface import ForwardBatch
from ..reference.attention import ReferenceMhaBackend
from ..reference.mla import ReferenceMlaBackend
from ..reference.sparse_mla import ReferenceSparseMlaBackend
from . import cpu_math
from .cpu_math import EXACT_ARITHMETIC, SlicedRows

# Sums over the context leave room for this many keys, because their rounding must not follow the true number.
_MAX_KEYS = 2**22 - 1
_SCORES_PER_CALL = 2**20  # bounds the scratch memory


def exact_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends `queries`, [..., rows, size], to `keys` and `values`, [..., context, size].

    `visible` broadcasts to [..., rows, context], and `sinks` to [..., rows, 1].
    """
    bits = cpu_math.significant_bits(queries.dtype)
    scores = SlicedRows(queries, bits, bits, keys.shape[-1]).linear(cpu_math.round_rows(keys, bits))
    scores *= scale
    if softcap:
        scores = cpu_math.soft_cap(scores, softcap)
    is_hidden = ~visible
    best = scores.masked_fill_(is_hidden, -torch.inf).amax(-1, keepdim=True)
    weights = cpu_math.exp(scores.sub_(best)).masked_fill_(is_hidden, 0)
    total = cpu_math.exact_sum(weights, _MAX_KEYS)
    if sinks is not None:
        total += cpu_math.exp(sinks - best)
    # A bound for each feature of the values would depend on keys that a query does not see. So each value is
    # scaled by a power of two of its own, which moves into its weights.
    values = values.double()
    bounds = cpu_math.row_bounds(values)
    scaled = cpu_math.round_to_bits(values, bounds, bits).div_(bounds)
    attended = SlicedRows(weights.mul_(bounds.mT), bits + 4, bits, _MAX_KEYS).linear(scaled.mT)
    return cpu_math.narrowed(attended.div_(total), queries.dtype)


def attend_pages(
    queries: Tensor,
    kv: Tensor,
    batch: ForwardBatch,
    dequantise: Callable[[Tensor], Tensor] | None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    last_visible: Tensor | None = None,
) -> Tensor:
    """Does the work of the reference `attend_pages`, one span at a time."""
    (_, heads, head_size), (_, kv_heads, _, page_size, _) = queries.shape, kv.shape
    stored, sequences = kv.view(torch.uint8) if dequantise else kv, batch.exact_sequences()
    output, scale = queries.new_empty(queries.shape), scale or head_size**-0.5
    for (first, row, start, count), is_decode in zip(
        sequences.stacked().tolist(), sequences.is_decode, strict=True
    ):
        context = torch.arange(max(0, start + 1 - window) if window else 0, start + count, device=kv.device)
        entries = stored[batch.page_table[row, context // page_size], :, :, context % page_size]
        entries = entries.permute(2, 1, 0, 3)[:, None]  # [key or value, 1, KV heads, context, head size]
        entries = dequantise(entries) if dequantise else entries
        last_seen = batch.positions if last_visible is None or is_decode else last_visible
        step = max(1, _SCORES_PER_CALL // (heads * len(context)))
        for begin in range(first, first + count, step):
            own = slice(begin, min(begin + step, first + count))
            visible = context <= last_seen[own, None]
            if window:
                visible &= context > batch.positions[own, None] - window
            # The query heads that share a KV head become rows of one GEMM.
            rows = queries[own].transpose(0, 1).reshape(kv_heads, -1, head_size)
            row_sinks = None if sinks is None else sinks.repeat_interleave(len(visible)).view(kv_heads, -1, 1)
            visible = visible.repeat(heads // kv_heads, 1)
            result = exact_attention(rows, entries[0, 0], entries[-1, 0], visible, scale, softcap, row_sinks)
            output[own] = result.view(heads, -1, head_size).transpose(0, 1)
    return output


class InvariantCpuMhaBackend(ReferenceMhaBackend):
    """Multi-head and grouped-query attention, with or without a sliding window."""

    _math = EXACT_ARITHMETIC
    _attend_pages = staticmethod(attend_pages)


class InvariantCpuMlaBackend(ReferenceMlaBackend):
    """MLA, which attends on the latent in prefill as it does in decode."""

    _math = EXACT_ARITHMETIC
    _attend_pages = staticmethod(attend_pages)


class InvariantCpuSparseMlaBackend(ReferenceSparseMlaBackend):
    """Sparse MLA. Of keys with equal scores, the indexer selects the earlier ones."""

    _math = EXACT_ARITHMETIC

    def _attend_selected(self, queries: Tensor, latents: Tensor, visible: Tensor) -> Tensor:
        return exact_attention(queries, latents, latents, visible, self._shape.scale)
