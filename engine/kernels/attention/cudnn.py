"""Gives cuDNN the large, regular parts of a long prompt's attention, on which it is a third faster than ours.

cuDNN takes no pages, and spends 50 ms on each new shape. So it gets a prompt's opening, whose keys are all in
this step, cut to one of a few lengths. Of a later chunk it gets the distant past, copied from the pages in
blocks of one size. The kernel in `attention.py` does the rest.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..interface import FP8
from ..launch import power_of_two

LEAST_TOKENS = 2048
OPENINGS = (0, *range(LEAST_TOKENS, 16_385, 1024))
PAST_BLOCK = 8192

_QUERIES_AT_ONCE = 32_768  # tokens times heads, which fill Hopper twice
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
_kernel: Callable[..., Any] = triton.jit(do_not_specialize_on_alignment=["log_total_ptr"])


def opening_of(count: int) -> int:
    return OPENINGS[bisect_right(OPENINGS, count) - 1]


def past_of(start: int, count: int, heads: int) -> int:
    """How many of its first keys a span leaves to cuDNN."""
    return start // PAST_BLOCK * PAST_BLOCK if count >= max(LEAST_TOKENS, _QUERIES_AT_ONCE // heads) else 0


def attend_opening(qkv: Tensor, heads: int) -> Tensor:
    kv_heads = (qkv.shape[1] - heads) // 2
    q, k, v = torch.split(qkv.transpose(0, 1)[None], [heads, kv_heads, kv_heads], 1)
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1).reshape(len(qkv), -1)


@_kernel
def _fold(
    out_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    new_ptr: tl.tensor,
    new_log_total_ptr: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    """Weighs one of the last tokens of a new block into the result so far. cuDNN's logarithms are natural."""
    token, heads, features = TOKENS - 1 - tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, HEAD)[None, :]
    slots, real = token * HEADS + heads, heads < HEADS
    target = out_ptr + slots[:, None] * HEAD + features
    result = tl.load(new_ptr + token * TOKEN_STRIDE + heads[:, None] * HEAD_STRIDE + features, real[:, None])
    log_total = tl.load(new_log_total_ptr + heads * TOKENS + token, real, other=0.0) * 1.4426950408889634
    if not FIRST:
        earlier = tl.load(log_total_ptr + slots, real, other=0.0)
        best = tl.maximum(earlier, log_total)
        old, new = tl.exp2(earlier - best), tl.exp2(log_total - best)
        so_far, total = tl.load(target, real[:, None]), old + new
        result = so_far * (old / total)[:, None] + result * (new / total)[:, None]
        log_total = best + tl.log2(total)
        tl.debug_barrier()  # several threads have read each logarithm
    tl.store(target, result, real[:, None])
    tl.store(log_total_ptr + slots, log_total, real)


def attend_past(
    queries: Tensor, kv: Tensor, kv_scales: Tensor | None, pages: Tensor, out: Tensor, log_totals: Tensor
) -> None:
    """[tokens, heads, head] over whole blocks of `pages`, to `out` and to its softmax's totals, in base 2."""
    count, heads, head = queries.shape
    size = _QUERIES_AT_ONCE // heads
    for index, block in enumerate(torch.split(pages, PAST_BLOCK // kv.shape[3])):
        keys, values = _gather(kv, kv_scales, block, queries.dtype)
        for done in range(0, count, size):
            first = min(done, count - size)  # the last tokens go with some that are done
            new, new_log_totals = _cudnn(queries[first : first + size].transpose(0, 1)[None], keys, values)
            tensors = out[first:], log_totals[first:], new, new_log_totals.contiguous()
            shape = new.stride(2), new.stride(1), size, heads, power_of_two(heads), head
            _fold[(first + size - done,)](*tensors, *shape, index == 0)


def _gather(kv: Tensor, kv_scales: Tensor | None, pages: Tensor, dtype: torch.dtype) -> Tensor:
    """To [key or value, 1, kv heads, tokens, head]. Wide elements are copied faster."""
    wide = kv.view(torch.int64).permute(2, 1, 0, 3, 4).index_select(2, pages).flatten(2, 3)
    if kv_scales is None:
        return wide.view(dtype)[:, None]
    return wide.view(FP8).to(dtype).mul_(kv_scales[:, :, None, None])[:, None]


def _cudnn(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """torch's public function does not return the totals."""
    out, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        queries, keys, values, None, True
    )
    return out, log_totals
