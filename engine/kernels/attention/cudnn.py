"""Runs the large, regular parts of a long prompt's attention in cuDNN, which is a third faster on them.

cuDNN cannot read pages, and it spends 50 ms planning each new shape. So it gets only two kinds of work:

- The leading tokens of a prompt's first chunk, rounded down to one of a few lengths. Their keys are all in
  this step's `qkv`.
- For a later chunk, the start of the context, gathered from the pages in blocks of one size.

The kernel in `prefill.py` computes the rest.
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
from .metadata import LOG2_E

MIN_TOKENS = 2048  # cuDNN gets no part of a shorter span
LEADING_LENGTHS = (0, *range(MIN_TOKENS, 16_385, 1024))
CONTEXT_BLOCK = 8192

_QUERIES_PER_CALL = 32_768  # tokens times heads; this many fill a Hopper GPU twice
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
_kernel: Callable[..., Any] = triton.jit(do_not_specialize_on_alignment=["lse_ptr"])


def num_leading_tokens(count: int) -> int:
    """Returns how many of a prompt's first `count` tokens cuDNN computes."""
    return LEADING_LENGTHS[bisect_right(LEADING_LENGTHS, count) - 1]


def num_context_keys(start: int, count: int, heads: int) -> int:
    """Returns how many keys at the start of its context a later chunk leaves to cuDNN."""
    return (
        start // CONTEXT_BLOCK * CONTEXT_BLOCK if count >= max(MIN_TOKENS, _QUERIES_PER_CALL // heads) else 0
    )


def attend_leading(qkv: Tensor, heads: int) -> Tensor:
    """Returns causal attention, [tokens, heads * head size], for the `qkv` of a prompt's first tokens."""
    kv_heads = (qkv.shape[1] - heads) // 2
    q, k, v = torch.split(qkv.transpose(0, 1)[None], [heads, kv_heads, kv_heads], 1)
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1).reshape(len(qkv), -1)


@_kernel
def _merge_block(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    new_ptr: tl.tensor,
    new_lse_ptr: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    """Merges one token's attention to a new block of keys into its result so far.

    `out` is [tokens, heads * head size] and `lse` is [tokens, heads], in base 2. cuDNN's `new_lse` is [heads,
    tokens], in base e. Programs count from the last token, so a smaller grid skips the first tokens.
    """
    token, heads, features = (
        TOKENS - 1 - tl.program_id(0),
        tl.arange(0, PADDED),
        tl.arange(0, HEAD_DIM)[None, :],
    )
    slots, mask = token * HEADS + heads, heads < HEADS
    target = out_ptr + slots[:, None] * HEAD_DIM + features
    result = tl.load(new_ptr + token * TOKEN_STRIDE + heads[:, None] * HEAD_STRIDE + features, mask[:, None])
    lse = tl.load(new_lse_ptr + heads * TOKENS + token, mask, other=0.0) * LOG2_E
    if not FIRST:
        earlier = tl.load(lse_ptr + slots, mask, other=0.0)
        max_lse = tl.maximum(earlier, lse)
        old, new = tl.exp2(earlier - max_lse), tl.exp2(lse - max_lse)
        so_far, total = tl.load(target, mask[:, None]), old + new
        result = so_far * (old / total)[:, None] + result * (new / total)[:, None]
        lse = max_lse + tl.log2(total)
        tl.debug_barrier()  # several threads read each `lse`, and all must do so before it is written
    tl.store(target, result, mask[:, None])
    tl.store(lse_ptr + slots, lse, mask)


def attend_context(
    queries: Tensor, kv: Tensor, kv_scales: Tensor | None, pages: Tensor, out: Tensor, lse: Tensor
) -> None:
    """Attends `queries`, [tokens, heads, head size], to `pages`, which must make up whole context blocks.

    It writes the result to `out`, and the log-sum-exp in base 2 to `lse`, from which the prefill kernel
    resumes.
    """
    count, heads, head = queries.shape
    size = _QUERIES_PER_CALL // heads
    for index, block in enumerate(torch.split(pages, CONTEXT_BLOCK // kv.shape[3])):
        keys, values = _gather(kv, kv_scales, block, queries.dtype)
        for done in range(0, count, size):
            first = min(done, count - size)  # the last call keeps its shape by repeating some tokens
            new, new_lse = _cudnn(queries[first : first + size].transpose(0, 1)[None], keys, values)
            tensors = out[first:], lse[first:], new, new_lse.contiguous()
            shape = new.stride(2), new.stride(1), size, heads, power_of_two(heads), head
            _merge_block[(first + size - done,)](*tensors, *shape, index == 0)


def _gather(kv: Tensor, kv_scales: Tensor | None, pages: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies pages to [key or value, 1, KV heads, tokens, head size]. It copies int64, which is faster."""
    wide = kv.view(torch.int64).permute(2, 1, 0, 3, 4).index_select(2, pages).flatten(2, 3)
    if kv_scales is None:
        return wide.view(dtype)[:, None]
    return wide.view(FP8).to(dtype).mul_(kv_scales[:, :, None, None])[:, None]


def _cudnn(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Calls the ATen operator, because torch's public function does not return the log-sum-exp."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(queries, keys, values, None, True)
    return out, lse
