"""The first kernel of an MLA layer: RoPE, the KV cache write, and the absorption of the key up-projection.

The absorption does not depend on the other two, so it runs in other programs of the same launch. That saves a
decode step one kernel's latency in every layer.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..attention.interface import ForwardBatch
from ..attention.rope import is_finite
from ..fp8_quant import to_fp8
from ..launch import (
    Tiling,
    kernel,
    kernel_for_any_rows,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    power_of_two,
)
from .interface import MlaHeadShape, MlaRope, MlaWeights
from .paged_cache import find_entries, rope_keys
from .projection import count_programs, project_by_head


@kernel
def _rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Applies RoPE to `x`, [heads, features]. `cos` and `sin` are [1, features / 2]."""
    heads: tl.constexpr = x.shape[0]
    pairs: tl.constexpr = x.shape[1] // 2
    if INTERLEAVED:
        low, high = tl.split(tl.reshape(x, (heads, pairs, 2)))
    else:
        low, high = tl.split(tl.permute(tl.reshape(x, (heads, 2, pairs)), (0, 2, 1)))
    rotated = tl.join(low * cos - high * sin, high * cos + low * sin)
    if not INTERLEAVED:
        rotated = tl.permute(rotated, (0, 2, 1))
    return tl.reshape(rotated, (heads, 2 * pairs))


@kernel_for_any_rows
def _mla_store_and_absorb(
    queries_ptr: tl.tensor,
    latent_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    key_up_ptr: tl.tensor,
    absorbed_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_rows_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    rows: int,
    inverse_scale: float,
    cos_sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Stores one token in each of the first `rows` programs, and absorbs queries in the others.

    `rows` is the number of tokens, and `rows_ptr` holds their rows of the page table.

    A token's `latent`, [RANK + ROPE], is normalised, rotated and written to its page, and the RoPE part of
    its `queries`, [HEADS, NOPE + ROPE], is rotated in place. `absorbed` is [tokens, HEADS, RANK].
    """
    pdl_launch_dependents(PDL)
    if tl.program_id(0) >= rows:
        project_by_head(
            tl.program_id(0) - rows, tl.num_programs(0) - rows, queries_ptr, NOPE + ROPE, key_up_ptr,
            absorbed_ptr, tokens_ptr, schedule_ptr, False, HEADS, NOPE, RANK, QUERY_STRIDE, BLOCK_M, BLOCK_N,
            BLOCK_K, PDL,
        )  # fmt: skip
        return
    dtype: tl.constexpr = latent_ptr.dtype.element_ty
    token, features, rotary = tl.program_id(0).to(tl.int64), tl.arange(0, RANK), tl.arange(0, ROPE)[None, :]
    position, row = tl.load(positions_ptr + token), tl.load(rows_ptr + token)
    angles = cos_sin_ptr + tl.load(cos_sin_rows_ptr + token) * ROPE + tl.arange(0, ROPE // 2)[None, :]
    cos, sin, norm = tl.load(angles), tl.load(angles + ROPE // 2), tl.load(norm_ptr + features)
    pages_ptr = table_ptr + row * table_stride
    entry = find_entries(cache_ptr, pages_ptr, position, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)
    source, heads = latent_ptr + token * LATENT_STRIDE, tl.arange(0, PADDED_HEADS)[:, None]
    own = queries_ptr + token * QUERY_STRIDE + heads * (NOPE + ROPE) + NOPE + rotary
    pdl_wait(PDL)

    latent, key = tl.load(source + features).to(tl.float32), tl.load(source + RANK + rotary)
    queries = tl.load(own, heads < HEADS, 0.0)
    squares = tl.sum(latent * latent)
    latent = (latent * tl.rsqrt(squares / RANK + EPS) * norm).to(dtype)
    # The latent is also the value, so any NaN moves to the RoPE key, for the reason in `attention/rope.py`.
    latent, key = tl.where(is_finite(squares), latent, 0.0), tl.where(is_finite(squares), key, float("nan"))
    if cache_ptr.dtype.element_ty.primitive_bitwidth == 8:
        latent = to_fp8(latent.to(tl.float32) * inverse_scale, cache_ptr.dtype.element_ty)
    tl.store(entry + features, latent)
    tl.store(rope_keys(entry, RANK, dtype) + rotary, _rotate(key, cos, sin, INTERLEAVED))
    queries = _rotate(queries, cos, sin, INTERLEAVED)
    tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
    tl.store(own, queries, heads < HEADS)


def store_and_absorb(
    shape: MlaHeadShape,
    queries: Tensor,
    latent: Tensor,
    cache: Tensor,
    batch: ForwardBatch,
    rope: MlaRope,
    weights: MlaWeights,
    tables: list[Tensor],
    tiling: Tiling,
    num_sms: int,
    is_invariant: bool = False,
) -> Tensor:
    """Stores all of the step's tokens, and returns absorbed queries, in the rows of the `latent_tokens`.

    With an FP8 cache, a bfloat16 model gets them in float16, to which one instruction converts FP8. With
    `is_invariant` the compiler fuses no multiply-add, so every variant of the kernel rounds alike.
    """
    (tokens, _, schedule), heads, rank = tables, shape.num_heads, shape.kv_lora_rank
    dtype = torch.float16 if cache.itemsize == 1 and queries.itemsize == 2 else queries.dtype
    absorbed = queries.new_empty(len(queries) if len(tokens) else 0, heads, rank, dtype=dtype)
    absorbing = count_programs(len(tokens), heads, rank, tiling, num_sms)
    _mla_store_and_absorb[(len(queries) + absorbing,)](
        *(queries, latent, cache, weights.kv_up, absorbed, tokens, schedule),
        *(batch.positions, batch.cos_sin_rows, batch.rows, batch.page_table, batch.page_table.stride(0)),
        *(len(queries), 1 / weights.kv_scale, *rope),
        *(heads, shape.nope_size, rank, shape.rope_size, queries.stride(0), latent.stride(0)),
        *(cache.shape[1], *cache.stride()[:2], power_of_two(heads)),
        *(tiling.block_m, tiling.block_n, max(16, power_of_two(shape.nope_size))),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=not is_invariant,
        **pdl_options(cache.device),
    )
    return absorbed
