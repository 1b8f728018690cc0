"""The GEMV kernel, for a step with a single token. It needs no tensor cores.

With programmatic dependent launch (PDL), a program loads its first weights into registers before it waits for
the previous kernel. The programs are small, so those of the next GEMV can start while the last programs of
this GEMV finish, and the memory bus stays busy between the two kernels. Every program reads the whole input
row, so it also computes the RMSNorm that precedes the GEMV.

The weights have 16 bits, or 8 bits with 16-bit inputs (W8A16). For W8A8 the GEMM is faster even on one token.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..activation import gated
from ..fp8_quant import fp8_to_fp16
from ..interface import Activation, GemmWeights, Norm
from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait

_MAX_K = 32_768  # a longer input row does not fit the registers
_SHORT_ROW_BYTES, _LONG_ROW_BYTES = 12_288, 32_768  # between these, a tile has two rows instead of four
# With 16 inputs a thread, the compiler takes 64 to 72 registers. At 64, an SM holds 32 warps instead of 24.
_MAX_REGISTERS = 64
_constexpr_function: Callable[..., Any] = triton.constexpr_function


class Tiling(NamedTuple):
    """The launch parameters of the GEMV."""

    block_n: int  # the rows of weights in a tile
    tiles: int  # the tiles of a program; each is loaded while the previous one is multiplied
    warps: int


@functools.cache
def tiling_for(n: int, k: int, item_bytes: int) -> Tiling | None:
    """Returns the tiling for [n, k], or None if the GEMV cannot run it.

    A tile is four rows, or two if four would take so many registers that few programs fit an SM. With very
    long rows an SM holds only one program in any case, and four rows halve the reading of `x`. 8-bit weights
    have more tiles, so that a program reads as many bytes for each conversion of `x`.
    """
    is_medium = _SHORT_ROW_BYTES < k * item_bytes <= _LONG_ROW_BYTES
    tiling = Tiling(2 if is_medium else 4, 4 // item_bytes, 8 if k * item_bytes > 4096 else 4)
    return None if n < tiling.block_n * tiling.tiles or k % 16 or k > _MAX_K else tiling


@_constexpr_function
def _per_thread(remaining: int, threads: int, most: int) -> int:
    """Returns the columns that each thread takes of the next chunk. The last chunk may be narrower."""
    return min(most, max(most // 4, 1 << (-(-remaining // threads) - 1).bit_length()))


@kernel
def _load_chunk(
    row_ptr: tl.tensor, start: tl.constexpr, K: tl.constexpr, THREADS: tl.constexpr, VEC: tl.constexpr
) -> tl.tensor:
    """Loads one of `_load_row`'s chunks, from column `start` on."""
    at = start + tl.arange(0, THREADS)[:, None] * VEC + tl.arange(0, 8 if VEC == 16 else VEC)[None, :]
    chunk = tl.load(row_ptr + at, at < K, other=0.0)
    if VEC == 16:
        both = tl.join(chunk, tl.load(row_ptr + at + 8, at < K, other=0.0))
        chunk = tl.reshape(tl.permute(both, (0, 2, 1)), (THREADS, VEC))
    return chunk


@kernel
def _load_row(row_ptr: tl.tensor, K: tl.constexpr, THREADS: tl.constexpr, VEC: tl.constexpr) -> "tl.tuple":
    """Loads [K] as chunks of [THREADS, VEC].

    Each load reads 8 consecutive values for each thread, even if `VEC` is 16. Triton then places every input
    in the thread that holds the weights that multiply it.
    """
    chunks: tl.tuple = ()
    for start in tl.static_range(0, K, THREADS * VEC):
        chunks += (_load_chunk(row_ptr, start, K, THREADS, _per_thread(K - start, THREADS, VEC)),)
    return chunks


@kernel
def _load_tile(rows: tl.tensor, K: tl.constexpr, THREADS: tl.constexpr, VEC: tl.constexpr) -> "tl.tuple":
    """Loads K weights from each pointer in `rows`, as chunks of [rows, CHUNK]."""
    chunks: tl.tuple = ()
    for start in tl.static_range(0, K, THREADS * VEC):
        columns = tl.arange(start, start + THREADS * _per_thread(K - start, THREADS, VEC))
        at = tl.max_contiguous(columns, _per_thread(K - start, THREADS, VEC))[None, :]
        if start + at.shape[1] <= K:
            chunks += (tl.load(rows[:, None] + at, eviction_policy="evict_first"),)
        else:
            chunks += (tl.load(rows[:, None] + at, at < K, other=0.0, eviction_policy="evict_first"),)
    return chunks


@kernel
def _normed(
    xs: "tl.tuple", weights: "tl.tuple", K: tl.constexpr, EPS: tl.constexpr
) -> "tuple[tl.tuple, tl.tensor]":
    """Applies RMSNorm's weight. The caller applies the returned factor to the results."""
    squares = 0.0
    weighted: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        x = xs[index].to(tl.float32)
        squares += tl.sum(x * x, 1)
        weighted += (x * weights[index],)
    return weighted, tl.rsqrt(tl.sum(squares) / K + EPS)


@kernel
def _gemv(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILES: tl.constexpr,
    THREADS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [K], by `TILES` tiles of weights, [BLOCK_N, K], into their part of `out`, [WIDTH].

    With a gated `ACTIVATION`, a tile alternates gate rows and up rows. If the outputs do not divide evenly,
    the last program overlaps the one before it, and stores only its own outputs.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    is_scaled: tl.constexpr = scales_ptr is not None
    is_fp8: tl.constexpr = is_scaled and weight_ptr.dtype.element_ty != tl.int8
    vec: tl.constexpr = 16 if is_scaled else 8
    written: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    # The QKV projection lets the next kernel start late, or attention would prefetch its pages too early.
    feeds_attention: tl.constexpr = norm_ptr is not None and not GATED
    start, outputs = tl.program_id(0).to(tl.int64) * written * TILES, tl.arange(0, BLOCK_N)
    ragged: tl.constexpr = WIDTH % (written * TILES) != 0
    first = tl.minimum(start, WIDTH - written * TILES) if ragged else start
    own = first + (outputs % 2 * WIDTH + outputs // 2 if GATED else outputs)
    pdl_launch_dependents(PDL and not feeds_attention)
    next_tile = _load_tile(weight_ptr + own * K, K, THREADS, vec)
    if norm_ptr is not None:
        norm = _load_row(norm_ptr, K, THREADS, vec)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL and feeds_attention)
    xs, factor = _load_row(x_ptr, K, THREADS, vec), 1.0
    if norm_ptr is not None:
        xs, factor = _normed(xs, norm, K, EPS)
    rows = own[None, :] + tl.arange(0, TILES)[:, None] * written
    target = out_ptr + first + tl.arange(0, TILES * written)
    scale = factor * tl.load(scales_ptr + rows) if is_scaled else factor
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + rows)
    is_own = first + tl.arange(0, TILES * written) >= start if ragged else None
    before = tl.load(target, is_own) if ACCUMULATE else 0.0
    # Each warp reduces its share of every tile. The sum across warps happens once, after the last tile.
    warp_sums = tl.zeros((TILES, BLOCK_N, THREADS // 32), tl.float32)
    for tile in tl.static_range(TILES):
        weights, sums = next_tile, 0.0
        if tile + 1 < TILES:
            next_tile = _load_tile(weight_ptr + (own + (tile + 1) * written) * K, K, THREADS, vec)
        for index in tl.static_range(len(xs)):
            wide = (fp8_to_fp16(weights[index]) if is_fp8 else weights[index]).to(tl.float32)
            products = wide * tl.reshape(xs[index], (1, wide.shape[1])).to(tl.float32)
            sums += tl.sum(tl.reshape(products, (BLOCK_N, THREADS, xs[index].shape[1])), 2)
        tile_sums = tl.sum(tl.reshape(sums, (BLOCK_N, THREADS // 32, 32)), 2)
        warp_sums = tl.where(tl.arange(0, TILES)[:, None, None] == tile, tile_sums[None, :, :], warp_sums)
    total = tl.reshape(tl.sum(warp_sums, 2) * scale + bias, (TILES * BLOCK_N,))
    if GATED:
        gate, up = tl.split(tl.reshape(total, (TILES * written, 2)))
        total = gated(gate, up, ACTIVATION)
    tl.store(target, total + before, is_own)


def multiply(
    x: Tensor,
    weights: GemmWeights,
    tiling: Tiling,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Multiplies contiguous [1, k] by [n, k], which gives [1, n].

    It can apply `norm` first and a gated `activation` afterwards. With `add_to`, it adds the result to
    that row in place. 8-bit weights must have one scale for each output.
    """
    (n, k), (block_n, tiles, warps) = weights.values.shape, tiling
    width = n // 2 if activation else n
    out = x.new_empty(1, width) if add_to is None else add_to
    norm_weight, eps = norm or (None, 0.0)
    fits_registers = not activation and weights.scales is None and tiles == 2 and k == 16 * 32 * warps
    _gemv[(-(-n // (block_n * tiles)),)](
        *(x, norm_weight, weights.values, weights.scales, weights.bias, out),
        *(eps, width, k, block_n, tiles, 32 * warps, activation, add_to is not None),
        num_warps=warps,
        maxnreg=_MAX_REGISTERS if fits_registers else None,
        **pdl_options(x.device),
    )
    return out
