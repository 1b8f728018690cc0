"""A matrix product for a single row, which needs no tensor cores.

A program loads its first weights into registers before it waits for the kernel before it. Small programs take
each other's places as they end, so the memory bus stays busy between two products. Each program has the whole
row, and so also applies the norm and the FP8 rounding that come before the product.
"""

import functools
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from ..fp8_quant import narrow, scale_for, widen
from ..interface import GemmWeights, Norm
from ..launch import await_earlier, kernel, let_next_start, overlap, power_of_two

_MOST_INPUTS = 16_384  # that fit the registers
# With 16 inputs a thread, the compiler takes 64 to 72 registers. At 64, an SM holds 32 warps instead of 24.
_REGISTERS = 64


class Tiling(NamedTuple):
    outputs: int  # rows of weights in a tile
    tiles: int  # of a program; each is loaded while the one before is used
    warps: int


@functools.cache
def tiling_for(n: int, k: int, item_bytes: int) -> Tiling | None:
    """What measured best in whole layers on Hopper, or None if the kernel does not take the matrix."""
    size_mib, row_bytes = n * k * item_bytes >> 20, k * item_bytes
    tiles = 1 if size_mib < 16 or row_bytes > 12_288 else 4 if size_mib > 64 and item_bytes == 1 else 2
    tiling = Tiling(2 if row_bytes > 24_576 else 4, tiles, 8 if k >= 4096 else power_of_two(-(-k // 1024)))
    return None if n % (tiling.outputs * tiles) or k % 16 or k > _MOST_INPUTS else tiling


@kernel
def _load_row(row_ptr: tl.tensor, K: tl.constexpr, THREADS: tl.constexpr, EACH: tl.constexpr) -> "tl.tuple":
    """Chunks of [THREADS, EACH]. Loads of eight keep every thread's inputs with its weights."""
    chunks: tl.tuple = ()
    for start in tl.static_range(0, K, THREADS * EACH):
        at = start + tl.arange(0, THREADS)[:, None] * EACH + tl.arange(0, 8)[None, :]
        chunk = tl.load(row_ptr + at, at < K, other=0.0)
        if EACH == 16:
            both = tl.join(chunk, tl.load(row_ptr + at + 8, at < K, other=0.0))
            chunk = tl.reshape(tl.permute(both, (0, 2, 1)), (THREADS, EACH))
        chunks += (chunk,)
    return chunks


@kernel
def _load_tile(rows: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> "tl.tuple":
    chunks: tl.tuple = ()
    for start in tl.static_range(0, K, CHUNK):
        at = start + tl.arange(0, CHUNK)[None, :]
        if start + CHUNK <= K:
            chunks += (tl.load(rows[:, None] + at, eviction_policy="evict_first"),)
        else:
            chunks += (tl.load(rows[:, None] + at, at < K, other=0.0, eviction_policy="evict_first"),)
    return chunks


@kernel
def _normed(
    xs: "tl.tuple", weights: "tl.tuple", K: tl.constexpr, EPS: tl.constexpr, ROUNDED: tl.constexpr
) -> "tuple[tl.tuple, tl.tensor]":
    """The row, and a factor for its products. Unless the row must be `ROUNDED`, that is the norm's own."""
    squares = 0.0
    for index in tl.static_range(len(xs)):
        squares += xs[index].to(tl.float32) * xs[index].to(tl.float32)
    factor = tl.rsqrt(tl.sum(squares) / K + EPS)
    normed: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        x = xs[index].to(tl.float32)
        normed += ((x * factor * weights[index]).to(xs[0].dtype) if ROUNDED else x * weights[index],)
    return normed, factor


@kernel
def _rounded(
    xs: "tl.tuple", fixed_scale: float | None, NORMED: tl.constexpr, STORED: tl.constexpr
) -> "tuple[tl.tuple, tl.tensor]":
    """As `round_rows` has it."""
    if fixed_scale is None:
        sizes = 0.0
        for index in tl.static_range(len(xs)):
            sizes = tl.maximum(sizes, tl.abs(xs[index].to(tl.float32)))
        scale = scale_for(tl.max(sizes), NORMED)
    else:
        scale = tl.full((), fixed_scale, tl.float32)
    rounded: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        rounded += (widen(narrow(xs[index].to(tl.float32) * tl.div_rn(1.0, scale), STORED)),)
    return rounded, scale


@kernel
def _one_row(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    fixed_scale: float | None,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILES: tl.constexpr,
    THREADS: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`out` is `WIDTH` long. Gated, a tile has rows of the gate and of the other half in turn."""
    fp8: tl.constexpr = scales_ptr is not None
    each: tl.constexpr = 16 if fp8 else 8
    written: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    # Attention's prefetch must not come too soon.
    feeds_attention: tl.constexpr = norm_ptr is not None and not GATED
    first, outputs = tl.program_id(0).to(tl.int64) * written * TILES, tl.arange(0, OUTPUTS)
    own = first + (outputs % 2 * WIDTH + outputs // 2 if GATED else outputs)
    let_next_start(OVERLAP and not feeds_attention)
    upcoming = _load_tile(weight_ptr + own * K, K, THREADS * each)
    if norm_ptr is not None:
        norm = _load_row(norm_ptr, K, THREADS, each)
    await_earlier(OVERLAP)
    let_next_start(OVERLAP and feeds_attention)
    xs, factor = _load_row(x_ptr, K, THREADS, each), 1.0
    if norm_ptr is not None:
        xs, factor = _normed(xs, norm, K, EPS, fp8)
    if fp8:
        xs, factor = _rounded(xs, fixed_scale, norm_ptr is not None, weight_ptr.dtype.element_ty)
    rows = own[None, :] + tl.arange(0, TILES)[:, None] * written
    target = out_ptr + first + tl.arange(0, TILES * written)
    scale = factor * tl.load(scales_ptr + rows) if fp8 else factor
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + rows)
    before = tl.load(target) if ADDS else 0.0
    # Each warp sums its share of a tile at once. The warps meet only once, after the last tile.
    of_warps = tl.zeros((TILES, OUTPUTS, THREADS // 32), tl.float32)
    for tile in tl.static_range(TILES):
        weights, sums = upcoming, 0.0
        if tile + 1 < TILES:
            upcoming = _load_tile(weight_ptr + (own + (tile + 1) * written) * K, K, THREADS * each)
        for index in tl.static_range(len(xs)):
            wide = (widen(weights[index]) if fp8 else weights[index]).to(tl.float32)
            products = wide * tl.reshape(xs[index], (1, THREADS * each)).to(tl.float32)
            sums += tl.sum(tl.reshape(products, (OUTPUTS, THREADS, each)), 2)
        of_tile = tl.sum(tl.reshape(sums, (OUTPUTS, THREADS // 32, 32)), 2)
        of_warps = tl.where(tl.arange(0, TILES)[:, None, None] == tile, of_tile[None, :, :], of_warps)
    total = tl.reshape(tl.sum(of_warps, 2) * scale + bias, (TILES * OUTPUTS,))
    if GATED:
        gate, up = tl.split(tl.reshape(total, (TILES * written, 2)))
        total = gate * tl.sigmoid(gate) * up
    tl.store(target, total + before)


def multiply(
    x: Tensor,
    weights: GemmWeights,
    tiling: Tiling,
    norm: Norm | None = None,
    gated: bool = False,
    onto: Tensor | None = None,
) -> Tensor:
    """Contiguous [1, k] or its `norm`, by [n, k], to [1, n] or its `silu_mul`.

    That may be added `onto` a row. FP8 weights have one scale for each row. The tiling must divide n.
    """
    (n, k), (outputs, tiles, warps) = weights.values.shape, tiling
    width = n // 2 if gated else n
    out = x.new_empty(1, width) if onto is None else onto
    norm_weight, eps = norm or (None, 0.0)
    fits_registers = not gated and weights.scales is None and tiles == 2 and k == 16 * 32 * warps
    _one_row[(n // (outputs * tiles),)](
        *(x, norm_weight, weights.values, weights.scales, weights.bias, out, weights.input_scale),
        *(eps, width, k, outputs, tiles, 32 * warps, gated, onto is not None),
        num_warps=warps,
        maxnreg=_REGISTERS if fits_registers else None,
        **overlap(x.device),
    )
    return out
