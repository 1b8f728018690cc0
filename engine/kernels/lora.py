"""The Triton kernels for multi-LoRA batches, in which every token may use a different adapter.

The tokens are first grouped into tiles that have one adapter each. Then a shrink GEMM applies each tile's
LoRA A matrix, and an expand GEMM adds the result of its B matrix to the base layer's output.

The tiles are built on the device once a step, and their number depends only on the step's size, so a CUDA
graph can hold all three kernels. No sum is atomic, so the results are deterministic.
"""

import math
from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor

from .interface import AdapterStack, AdapterWork
from .launch import kernel_for_any_rows, pdl_launch_and_wait, pdl_options

_FEW_ROWS = 512  # a step with no more tokens than this gets small tiles
SMALL_TILE, _LARGE_TILE = 16, 64
SMALL_TILE_SPLITS = 8  # the split-K factor for small tiles, which would otherwise occupy only a few SMs
_BLOCK_K, _BLOCK_N, _SCAN_BLOCK = 64, 128, 1024


@kernel_for_any_rows
def _build_tiles(
    ids_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    rows: int,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the tokens of one adapter in `tokens`, [tiles, TILE], and marks their tiles in `adapters`,
    [tiles].

    `ids` is [rows]. A program leaves room for the tokens of all earlier adapters, and a partial tile for
    each.
    """
    adapter, block = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((), tl.int32)
    for start in range(0, rows, BLOCK):
        ids = tl.load(ids_ptr + start + block, start + block < rows, other=-1)
        earlier += tl.sum(((ids >= 0) & (ids < adapter)).to(tl.int32))
    free = (earlier // TILE + tl.minimum(adapter, earlier)) * TILE
    for start in range(0, rows, BLOCK):
        own = tl.load(ids_ptr + start + block, start + block < rows, other=-1) == adapter
        slots = free + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens_ptr + slots, start + block, own)
        tl.store(adapters_ptr + slots // TILE, adapter, own & (slots % TILE == 0))
        free += tl.sum(own.to(tl.int32))


@kernel_for_any_rows
def _lora_shrink(
    x_ptr: tl.tensor,
    down_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    rows: int,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies [rows, K] by [adapters, WIDTH, K], to float32 [splits, rows, WIDTH]."""
    tile, split = tl.program_id(0), tl.program_id(2)
    pdl_launch_and_wait(PDL)
    adapter = tl.load(adapters_ptr + tile).to(tl.int64)
    if adapter < 0:
        return
    tokens = tl.load(tokens_ptr + tile * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    ranks = (tl.program_id(1) * RANKS + tl.arange(0, RANKS))[None, :]
    acc = tl.zeros((TILE, RANKS), tl.float32)
    for start in range(0, SPLIT_K, BLOCK_K):
        inputs = split * SPLIT_K + start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + tokens * K + inputs[None, :], (tokens >= 0) & (inputs < K)[None, :], other=0.0)
        down = tl.load(
            down_ptr + (adapter * WIDTH + ranks) * K + inputs[:, None], inputs[:, None] < K, other=0.0
        )
        acc = tl.dot(x, down, acc, input_precision="ieee")
    tl.store(shrunk_ptr + (split * rows + tokens) * WIDTH + ranks, acc, tokens >= 0)


@kernel_for_any_rows
def _lora_expand(
    shrunk_ptr: tl.tensor,
    up_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    FIRST_END: tl.constexpr,
    SECOND_END: tl.constexpr,
    N: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `shrunk`, [SPLITS, rows, WIDTH], by `up`, [adapters, N, RANK], and adds to [rows, N].

    N consists of up to three stacked parts, such as Q, K and V. Each takes its own RANK of the WIDTH columns.
    """
    tile, part = tl.program_id(0), tl.program_id(2)
    start = tl.where(part == 0, 0, tl.where(part == 1, FIRST_END, SECOND_END)) + tl.program_id(1) * BLOCK_N
    end = tl.where(part == 0, FIRST_END, tl.where(part == 1, SECOND_END, N))
    pdl_launch_and_wait(PDL)
    adapter = tl.load(adapters_ptr + tile).to(tl.int64)
    if (adapter < 0) | (start >= end):
        return
    tokens = tl.load(tokens_ptr + tile * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outputs = (start + tl.arange(0, BLOCK_N))[None, :]
    outs, mask = out_ptr + tokens * N + outputs, (tokens >= 0) & (outputs < end)
    acc = tl.load(outs, mask, other=0.0).to(tl.float32)
    for first in range(0, RANK, RANKS):
        ranks = first + tl.arange(0, RANKS)
        shrunk = tl.zeros((TILE, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            columns = (split * rows + tokens) * WIDTH + part * RANK + ranks[None, :]
            shrunk += tl.load(shrunk_ptr + columns, tokens >= 0, other=0.0)
        up = tl.load(up_ptr + (adapter * N + outputs) * RANK + ranks[:, None], outputs < end, other=0.0)
        acc = tl.dot(shrunk.to(up.dtype), up, acc, input_precision="ieee")
    tl.store(outs, acc, mask)


def group_by_adapter(ids: Tensor, adapters: int, tile: int | None = None) -> AdapterWork:
    """Implements `Kernels.group_by_adapter`. The default size of a `tile` follows the number of tokens."""
    rows = len(ids)
    tile = tile or (SMALL_TILE if rows <= _FEW_ROWS else _LARGE_TILE)
    tiles = rows // tile + min(adapters, rows)
    tokens, numbers = torch.split(ids.new_full((tiles * (tile + 1),), -1), [tiles * tile, tiles])
    _build_tiles[(adapters,)](ids, numbers, tokens, rows, tile, _SCAN_BLOCK)
    return AdapterWork(numbers, tokens.view(tiles, tile))


def add_adapters(out: Tensor, x: Tensor, stack: AdapterStack, work: AdapterWork) -> Tensor:
    """Implements `Kernels.add_adapters`."""
    (rows, n), (_, parts, rank, k), (tiles, tile) = out.shape, stack.down.shape, work.tokens.shape
    split_k = -(-k // (_BLOCK_K * (SMALL_TILE_SPLITS if tile == SMALL_TILE else 1))) * _BLOCK_K
    splits, width, ranks, launch = -(-k // split_k), parts * rank, math.gcd(rank, 64), pdl_options(x.device)
    shrunk = x.new_empty(splits, rows, width, dtype=torch.float32)
    _lora_shrink[(tiles, width // ranks, splits)](
        x.contiguous(), stack.down, *work, shrunk, rows, k, width, split_k, tile, ranks, _BLOCK_K, **launch
    )
    longest, ends = max(end - start for start, end in pairwise(stack.bounds)), (*stack.bounds, n)[1:3]
    _lora_expand[(tiles, -(-longest // _BLOCK_N), parts)](
        *(shrunk, stack.up, *work, out, rows, *ends, n, rank, width, splits, tile, ranks, _BLOCK_N),
        num_stages=1,
        **launch,
    )
    return out
