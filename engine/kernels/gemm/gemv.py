"""The GEMV kernel, for a step with a single token. It needs no tensor cores.

With programmatic dependent launch (PDL), a program loads its first weights into registers before it waits for
the previous kernel. The programs are small, so those of the next GEMV can start while the last programs of
this GEMV finish, and the memory bus stays busy between the two kernels. Every program reads the whole input
row, so it also computes the RMSNorm and the FP8 quantisation that precede the GEMV.
"""

import functools
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from ..fp8_quant import dynamic_scale, fp8_to_fp16, to_fp8
from ..interface import GemmWeights, Norm
from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two

_MAX_K = 16_384  # a longer input row does not fit the registers
# With 16 inputs a thread, the compiler takes 64 to 72 registers. At 64, an SM holds 32 warps instead of 24.
_MAX_REGISTERS = 64


class Tiling(NamedTuple):
    """The launch parameters of the GEMV."""

    block_n: int  # the rows of weights in a tile
    tiles: int  # the tiles of a program; each is loaded while the previous one is multiplied
    warps: int


@functools.cache
def tiling_for(n: int, k: int, item_bytes: int) -> Tiling | None:
    """Returns the tiling that measured best in whole layers on Hopper, or None if [n, k] is unsupported."""
    size_mib, row_bytes = n * k * item_bytes >> 20, k * item_bytes
    tiles = 1 if size_mib < 16 or row_bytes > 12_288 else 4 if size_mib > 64 and item_bytes == 1 else 2
    tiling = Tiling(2 if row_bytes > 24_576 else 4, tiles, 8 if k >= 4096 else power_of_two(-(-k // 1024)))
    return None if n % (tiling.block_n * tiles) or k % 16 or k > _MAX_K else tiling


@kernel
def _load_row(row_ptr: tl.tensor, K: tl.constexpr, THREADS: tl.constexpr, VEC: tl.constexpr) -> "tl.tuple":
    """Loads [K] as chunks of [THREADS, VEC].

    Each load reads 8 consecutive values for each thread, even if `VEC` is 16. Triton then places every input
    in the thread that holds the weights that multiply it.
    """
    chunks: tl.tuple = ()
    for start in tl.static_range(0, K, THREADS * VEC):
        at = start + tl.arange(0, THREADS)[:, None] * VEC + tl.arange(0, 8)[None, :]
        chunk = tl.load(row_ptr + at, at < K, other=0.0)
        if VEC == 16:
            both = tl.join(chunk, tl.load(row_ptr + at + 8, at < K, other=0.0))
            chunk = tl.reshape(tl.permute(both, (0, 2, 1)), (THREADS, VEC))
        chunks += (chunk,)
    return chunks


@kernel
def _load_tile(rows: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> "tl.tuple":
    """Loads K weights from each pointer in `rows`, as chunks of [rows, CHUNK]."""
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
    xs: "tl.tuple", weights: "tl.tuple", K: tl.constexpr, EPS: tl.constexpr, QUANTISED: tl.constexpr
) -> "tuple[tl.tuple, tl.tensor]":
    """Applies RMSNorm. Unless the row will be `QUANTISED`, the caller must apply the returned factor."""
    squares = 0.0
    for index in tl.static_range(len(xs)):
        squares += xs[index].to(tl.float32) * xs[index].to(tl.float32)
    factor = tl.rsqrt(tl.sum(squares) / K + EPS)
    normed: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        x = xs[index].to(tl.float32)
        normed += ((x * factor * weights[index]).to(xs[0].dtype) if QUANTISED else x * weights[index],)
    return normed, factor


@kernel
def _quantised(
    xs: "tl.tuple", fixed_scale: float | None, NORMED: tl.constexpr, STORED: tl.constexpr
) -> "tuple[tl.tuple, tl.tensor]":
    """Quantises the row as `quantise_rows` does, and returns it in float16 with its scale."""
    if fixed_scale is None:
        sizes = 0.0
        for index in tl.static_range(len(xs)):
            sizes = tl.maximum(sizes, tl.abs(xs[index].to(tl.float32)))
        scale = dynamic_scale(tl.max(sizes), NORMED)
    else:
        scale = tl.full((), fixed_scale, tl.float32)
    rounded: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        rounded += (fp8_to_fp16(to_fp8(xs[index].to(tl.float32) * tl.div_rn(1.0, scale), STORED)),)
    return rounded, scale


@kernel
def _gemv(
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
    BLOCK_N: tl.constexpr,
    TILES: tl.constexpr,
    THREADS: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [K], by `TILES` tiles of weights, [BLOCK_N, K], and writes their part of `out`,
    [WIDTH].

    If `GATED`, a tile alternates gate rows and up rows, and the epilogue is SiLU-and-multiply.
    """
    fp8: tl.constexpr = scales_ptr is not None
    vec: tl.constexpr = 16 if fp8 else 8
    written: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    # The QKV projection lets the next kernel start late, or attention would prefetch its pages too early.
    feeds_attention: tl.constexpr = norm_ptr is not None and not GATED
    first, outputs = tl.program_id(0).to(tl.int64) * written * TILES, tl.arange(0, BLOCK_N)
    own = first + (outputs % 2 * WIDTH + outputs // 2 if GATED else outputs)
    pdl_launch_dependents(PDL and not feeds_attention)
    next_tile = _load_tile(weight_ptr + own * K, K, THREADS * vec)
    if norm_ptr is not None:
        norm = _load_row(norm_ptr, K, THREADS, vec)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL and feeds_attention)
    xs, factor = _load_row(x_ptr, K, THREADS, vec), 1.0
    if norm_ptr is not None:
        xs, factor = _normed(xs, norm, K, EPS, fp8)
    if fp8:
        xs, factor = _quantised(xs, fixed_scale, norm_ptr is not None, weight_ptr.dtype.element_ty)
    rows = own[None, :] + tl.arange(0, TILES)[:, None] * written
    target = out_ptr + first + tl.arange(0, TILES * written)
    scale = factor * tl.load(scales_ptr + rows) if fp8 else factor
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + rows)
    before = tl.load(target) if ACCUMULATE else 0.0
    # Each warp reduces its share of every tile. The sum across warps happens once, after the last tile.
    warp_sums = tl.zeros((TILES, BLOCK_N, THREADS // 32), tl.float32)
    for tile in tl.static_range(TILES):
        weights, sums = next_tile, 0.0
        if tile + 1 < TILES:
            next_tile = _load_tile(weight_ptr + (own + (tile + 1) * written) * K, K, THREADS * vec)
        for index in tl.static_range(len(xs)):
            wide = (fp8_to_fp16(weights[index]) if fp8 else weights[index]).to(tl.float32)
            products = wide * tl.reshape(xs[index], (1, THREADS * vec)).to(tl.float32)
            sums += tl.sum(tl.reshape(products, (BLOCK_N, THREADS, vec)), 2)
        tile_sums = tl.sum(tl.reshape(sums, (BLOCK_N, THREADS // 32, 32)), 2)
        warp_sums = tl.where(tl.arange(0, TILES)[:, None, None] == tile, tile_sums[None, :, :], warp_sums)
    total = tl.reshape(tl.sum(warp_sums, 2) * scale + bias, (TILES * BLOCK_N,))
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
    add_to: Tensor | None = None,
) -> Tensor:
    """Multiplies contiguous [1, k] by [n, k], which gives [1, n]. The tiling must divide n.

    It can apply `norm` first and, if `gated`, `silu_mul` afterwards. With `add_to`, it adds the result to
    that row in place. FP8 weights must have one scale for each output.
    """
    (n, k), (block_n, tiles, warps) = weights.values.shape, tiling
    width = n // 2 if gated else n
    out = x.new_empty(1, width) if add_to is None else add_to
    norm_weight, eps = norm or (None, 0.0)
    fits_registers = not gated and weights.scales is None and tiles == 2 and k == 16 * 32 * warps
    _gemv[(n // (block_n * tiles),)](
        *(x, norm_weight, weights.values, weights.scales, weights.bias, out, weights.input_scale),
        *(eps, width, k, block_n, tiles, 32 * warps, gated, add_to is not None),
        num_warps=warps,
        maxnreg=_MAX_REGISTERS if fits_registers else None,
        **pdl_options(x.device),
    )
    return out
