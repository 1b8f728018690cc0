"""Attention on DeepSeek's latents. They are never expanded: the queries are brought into their space.

`cache` is one layer, [pages, page, rank + rotary]. A token's first `rank` features are its key and its
value, and the rest are the rotated part of its key. All heads share them.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..interface import ForwardBatch, LatentRope
from ..launch import await_inputs, kernel, overlap, power_of_two
from .decode import merge_pieces
from .metadata import Tuning

HEADS_A_PROGRAM = 16


@kernel
def _store_latent(
    latent_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    cos_sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, features, half = tl.program_id(0).to(tl.int64), tl.arange(0, RANK), tl.arange(0, ROTARY // 2)
    await_inputs(OVERLAP)
    position, row = tl.load(positions_ptr + token), tl.load(rows_ptr + token)
    page = tl.load(table_ptr + row * table_stride + position // PAGE).to(tl.int64)
    source = latent_ptr + token * LATENT_STRIDE
    target = cache_ptr + page * PAGE_STRIDE + position % PAGE * (RANK + ROTARY)
    latent = tl.load(source + features).to(tl.float32)
    tl.store(
        target + features,
        latent * tl.rsqrt(tl.sum(latent * latent) / RANK + EPS) * tl.load(norm_ptr + features),
    )

    cos = tl.load(cos_sin_ptr + position * ROTARY + half)
    sin = tl.load(cos_sin_ptr + position * ROTARY + ROTARY // 2 + half)
    lows, apart = half * (2 if INTERLEAVED else 1), 1 if INTERLEAVED else ROTARY // 2
    low, high = tl.load(source + RANK + lows), tl.load(source + RANK + lows + apart)
    tl.store(target + RANK + lows, low * cos - high * sin)
    tl.store(target + RANK + lows + apart, high * cos + low * sin)

    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    own, real = queries_ptr + token * TOKEN_STRIDE + heads * HEAD_STRIDE + lows[None, :], heads < HEADS
    lower, upper = tl.load(own, real, other=0.0), tl.load(own + apart, real, other=0.0)
    tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
    tl.store(own, lower * cos[None, :] - upper * sin[None, :], real)
    tl.store(own + apart, upper * cos[None, :] + lower * sin[None, :], real)


@kernel
def _attend_latent(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    work_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A group of heads, for one piece if there is a `partial_ptr`, and otherwise for one tile."""
    groups = (HEADS + GROUP - 1) // GROUP
    item, members = tl.program_id(0) // groups, tl.arange(0, ROWS)
    steps, heads = members // GROUP, tl.program_id(0) % groups * GROUP + members % GROUP
    entry = work_ptr + item * 5
    await_inputs(OVERLAP)
    first, row, start, length = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    if length == 0:
        return
    if partial_ptr is None:
        begin, end, lasts, real = 0, start + length, start + steps, steps < length
    else:
        begin, end, lasts, real = start, length, length - 1 + steps, steps == 0
    real &= heads < HEADS
    vectors = (first + steps).to(tl.int64) * HEADS + heads
    features, turned = tl.arange(0, RANK)[None, :], RANK + tl.arange(0, ROTARY)[None, :]
    own = queries_ptr + vectors[:, None] * (RANK + ROTARY)
    queries, rotated = tl.load(own + features, real[:, None], 0.0), tl.load(own + turned, real[:, None], 0.0)
    weighted, total = tl.zeros((ROWS, RANK), tl.float32), tl.zeros((ROWS,), tl.float32)
    best = tl.full((ROWS,), float("-inf"), tl.float32)
    for block in range(begin, end, KEYS):
        positions = block + tl.arange(0, KEYS)
        read = tl.minimum(positions, end - 1)  # unwritten memory could hold NaN
        pages = tl.load(table_ptr + row * table_stride + read // PAGE).to(tl.int64)
        tokens = cache_ptr + (pages * PAGE_STRIDE + read % PAGE * (RANK + ROTARY))[:, None]
        latents = tl.load(tokens + features)
        scores = tl.dot(rotated, tl.trans(tl.load(tokens + turned)), input_precision="ieee")
        scores = tl.dot(queries, tl.trans(latents), scores, input_precision="ieee") * SCALE
        scores = tl.where(positions[None, :] <= lasts[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        weighted = tl.dot(
            weights.to(latents.dtype), latents, weighted * fade[:, None], input_precision="ieee"
        )
        total, best = total * fade + tl.sum(weights, 1), new_best
    result = weighted / total[:, None]
    if partial_ptr is not None:
        merged, slots = real & (tl.load(entry + 4) != 0), item * HEADS + heads
        tl.store(partial_ptr + slots[:, None] * RANK + features, result, merged[:, None])
        tl.store(log_total_ptr + slots, best + tl.log2(total), merged)
        real &= ~merged
    tl.store(out_ptr + vectors[:, None] * RANK + features, result, real[:, None])


def store_latent(
    latent: Tensor, queries: Tensor, cache: Tensor, batch: ForwardBatch, rope: LatentRope
) -> None:
    tokens, heads, rotary = queries.shape
    _store_latent[(tokens,)](
        *(latent, queries, cache, batch.positions, batch.rows, batch.page_table, batch.page_table.stride(0)),
        *(*rope, len(rope.norm), rotary, heads, power_of_two(heads)),
        *(latent.stride(0), *queries.stride()[:2], cache.shape[1], cache.stride(0)),
        **overlap(cache.device),
    )


def attend(
    queries: Tensor, cache: Tensor, batch: ForwardBatch, rank: int, scale: float, tuning: Tuning
) -> Tensor:
    tokens, heads, width = queries.shape
    out, group = queries.new_empty(tokens, heads, rank), min(heads, HEADS_A_PROGRAM)
    inputs = queries, cache, out, batch.page_table, batch.page_table.stride(0)
    shape = scale * math.log2(math.e), heads, group, rank, width - rank, cache.shape[1], cache.stride(0)
    pieces = len(batch.pieces)
    partials = [out.new_empty(pieces, heads, *size, dtype=torch.float32) for size in ((rank,), ())]
    for work, sums, rows, (keys, warps, stages) in (
        (batch.pieces, partials, HEADS_A_PROGRAM, tuning.piece),
        (batch.tiles, [None, None], *tuning.tile),
    ):
        if len(work):
            _attend_latent[(len(work) * -(-heads // group),)](
                *inputs,
                work,
                *sums,
                *shape,
                rows,
                keys,
                num_warps=warps,
                num_stages=stages,
                **overlap(out.device),
            )
    merge_pieces(out, batch, *partials)
    return out
