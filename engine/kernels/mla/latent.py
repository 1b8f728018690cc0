"""The Triton kernels for DeepSeek's multi-head latent attention (MLA).

The cached latent vectors are never expanded to keys and values: the layer projects the queries into the
latent space instead. The tensors' shapes are those of `MlaBackend`. One kernel serves both the KV splits of
decode and the tiles of prefill, which `metadata.py` describes.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..attention.decode import reduce_splits
from ..attention.interface import ForwardBatch
from ..attention.metadata import KernelConfig
from ..launch import kernel, pdl_launch_and_wait, pdl_options, power_of_two
from .interface import MlaHeadShape, MlaRope

HEADS_PER_PROGRAM = 16


def group_size(heads: int) -> int:
    """Returns how many heads share a program.

    The groups are as even as possible. 20 heads make two groups of 10, which fill 60 of a prefill tile's 64
    rows, whereas a group of 4 that is padded to 16 would fill only 16.
    """
    return math.ceil(heads / math.ceil(heads / HEADS_PER_PROGRAM))


@kernel
def _mla_rope_and_store(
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
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalises and rotates one token's `latent`, [RANK + ROTARY], and writes it to its page of `cache`.

    It also rotates the token's `queries`, [HEADS, ROTARY], in place.
    """
    token, features, half = tl.program_id(0).to(tl.int64), tl.arange(0, RANK), tl.arange(0, ROTARY // 2)
    pdl_launch_and_wait(PDL)
    position, row = tl.load(positions_ptr + token), tl.load(rows_ptr + token)
    page = tl.load(table_ptr + row * table_stride + position // PAGE_SIZE).to(tl.int64)
    source = latent_ptr + token * LATENT_STRIDE
    target = cache_ptr + page * PAGE_STRIDE + position % PAGE_SIZE * (RANK + ROTARY)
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
    own, mask = queries_ptr + token * TOKEN_STRIDE + heads * HEAD_STRIDE + lows[None, :], heads < HEADS
    lower, upper = tl.load(own, mask, other=0.0), tl.load(own + apart, mask, other=0.0)
    tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
    tl.store(own, lower * cos[None, :] - upper * sin[None, :], mask)
    tl.store(own + apart, upper * cos[None, :] + lower * sin[None, :], mask)


@kernel
def _mla_attention(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    work_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends a group of heads for one KV split if there is a `partial_ptr`, and otherwise for one tile.

    `queries` is [tokens, HEADS, RANK + ROTARY] and `out` is [tokens, HEADS, RANK]. A split that needs a
    reduction goes to `partial`, [splits, HEADS, RANK], and `lse`, [splits, HEADS], instead.
    """
    groups = (HEADS + GROUP - 1) // GROUP
    item, members = tl.program_id(0) // groups, tl.arange(0, ROWS)
    offsets, heads = members // GROUP, tl.program_id(0) % groups * GROUP + members % GROUP
    entry = work_ptr + item * 5
    pdl_launch_and_wait(PDL)
    first, row, start, length = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    if length == 0:
        return
    if partial_ptr is None:
        begin, end, lasts, mask = 0, start + length, start + offsets, offsets < length
    else:
        begin, end, lasts, mask = start, length, length - 1 + offsets, offsets == 0
    mask &= heads < HEADS
    vectors = (first + offsets).to(tl.int64) * HEADS + heads
    features, rotary = tl.arange(0, RANK)[None, :], RANK + tl.arange(0, ROTARY)[None, :]
    own = queries_ptr + vectors[:, None] * (RANK + ROTARY)
    queries, rotated = (
        tl.load(own + features, mask[:, None], 0.0),
        tl.load(own + rotary, mask[:, None], 0.0),
    )
    acc, row_sum = tl.zeros((ROWS, RANK), tl.float32), tl.zeros((ROWS,), tl.float32)
    row_max = tl.full((ROWS,), float("-inf"), tl.float32)
    for block in range(begin, end, KEYS):
        positions = block + tl.arange(0, KEYS)
        read = tl.minimum(positions, end - 1)  # unwritten memory could hold NaN
        pages = tl.load(table_ptr + row * table_stride + read // PAGE_SIZE).to(tl.int64)
        tokens = cache_ptr + (pages * PAGE_STRIDE + read % PAGE_SIZE * (RANK + ROTARY))[:, None]
        latents = tl.load(tokens + features)
        scores = tl.dot(rotated, tl.trans(tl.load(tokens + rotary)), input_precision="ieee")
        scores = tl.dot(queries, tl.trans(latents), scores, input_precision="ieee") * SCALE
        scores = tl.where(positions[None, :] <= lasts[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(weights.to(latents.dtype), latents, acc * alpha[:, None], input_precision="ieee")
        row_sum, row_max = row_sum * alpha + tl.sum(weights, 1), new_max
    result = acc / row_sum[:, None]
    if partial_ptr is not None:
        # Triton 3.9's interpreter cannot broadcast a scalar comparison, so the comparison is of vectors.
        reduced, slots = mask & (tl.load(entry + 4) + 0 * heads != 0), item * HEADS + heads
        tl.store(partial_ptr + slots[:, None] * RANK + features, result, reduced[:, None])
        tl.store(lse_ptr + slots, row_max + tl.log2(row_sum), reduced)
        mask &= ~reduced
    tl.store(out_ptr + vectors[:, None] * RANK + features, result, mask[:, None])


def rope_and_store(
    latent: Tensor, queries: Tensor, cache: Tensor, batch: ForwardBatch, rope: MlaRope
) -> None:
    tokens, heads, rotary = queries.shape
    _mla_rope_and_store[(tokens,)](
        *(latent, queries, cache, batch.positions, batch.rows, batch.page_table, batch.page_table.stride(0)),
        *(*rope, len(rope.norm), rotary, heads, power_of_two(heads)),
        *(latent.stride(0), *queries.stride()[:2], cache.shape[1], cache.stride(0)),
        **pdl_options(cache.device),
    )


def attend(
    queries: Tensor,
    cache: Tensor,
    page_table: Tensor,
    tables: list[Tensor],
    spec: MlaHeadShape,
    decode: KernelConfig,
    prefill: KernelConfig,
) -> Tensor:
    """Launches the kernel once for the KV splits and once for the prefill tiles, and reduces the splits."""
    (splits, reductions, tiles), (tokens, heads, _), rank = tables, queries.shape, spec.kv_lora_rank
    out, group = queries.new_empty(tokens, heads, rank), group_size(heads)
    inputs = queries, cache, out, page_table, page_table.stride(0)
    shape = heads, group, rank, spec.rope_size, cache.shape[1], cache.stride(0)
    scale = spec.scale * math.log2(math.e)
    partials = [out.new_empty(len(splits), heads, *size, dtype=torch.float32) for size in ((rank,), ())]
    for work, sums, config in ((splits, partials, decode), (tiles, [None, None], prefill)):
        if len(work):
            arguments = *inputs, work, *sums, scale, *shape, config.block_rows, config.block_keys
            _mla_attention[(len(work) * -(-heads // group),)](*arguments, **config.launch_options(out.device))
    reduce_splits(out, reductions, *partials)
    return out
