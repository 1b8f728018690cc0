"""The general GEMM for weight-only quantised matrices, in plain Triton, for linear layers and for experts.

It reads a `PackedMatrix` as it was loaded, whatever its sizes and groups. `dispatch.py` calls it on GPUs
other than Hopper, in float32, and for the matrices that the Hopper kernel cannot run.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..interface import FP8, ExpertActivation, PackedMatrix
from ..launch import kernel, kernel_for_any_rows, pdl_launch_and_wait, pdl_options, power_of_two
from ..moe.interface import ExpertLists, activate, find_tile
from .tiling import Tiling

_UNPACK_BLOCK = 64


@kernel
def _small_float(bits: tl.tensor, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """Converts E2M1 or E4M3 to float32. It goes through float16's bits, because Ampere has neither type."""
    width: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS
    bits = bits.to(tl.int32)
    half = (bits >> width & 1) << 15 | (bits & (1 << width) - 1) << 10 - MANTISSA_BITS
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (
        1 << 16 - (1 << EXPONENT_BITS - 1)
    )


@kernel
def _float_scales(scales: tl.tensor) -> tl.tensor:
    """Converts scales to float32. E8M0 scales arrive as uint8, and E4M3 scales as int8."""
    if scales.dtype == tl.uint8:
        result = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.int8:
        result = _small_float(scales, 4, 3)
    else:
        result = scales.to(tl.float32)
    return result


@kernel
def _load_weights(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    column_groups_ptr: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Dequantises `BLOCK_K` inputs of these `outputs` to float32, apart from any output scales.

    Each `RUN` consecutive inputs share a scale. Past the last input, the weights are finite but meaningless.
    """
    per_byte: tl.constexpr = 1 if KIND == "int8" else 2
    at = tl.multiple_of(start // per_byte, BLOCK_K // per_byte) + tl.arange(0, BLOCK_K // per_byte)[None, :]
    codes = tl.load(
        codes_ptr + (expert * N + outputs)[:, None] * (K // per_byte) + at, at < K // per_byte, other=0
    )
    if KIND != "int8":
        codes = tl.interleave(codes & 15, codes >> 4)
    weights = _small_float(codes, 2, 1) if KIND == "fp4" else codes.to(tl.float32)
    weights = tl.reshape(weights, (outputs.shape[0], BLOCK_K // RUN, RUN))
    runs = tl.minimum(start + tl.arange(0, BLOCK_K // RUN) * RUN, K - 1)
    groups = runs // GROUP if column_groups_ptr is None else tl.load(column_groups_ptr + expert * K + runs)
    offsets = (expert * GROUPS + groups[None, :]) * N + outputs[:, None]
    if zero_points_ptr is not None:
        weights -= tl.load(zero_points_ptr + offsets).to(tl.float32)[:, :, None]
    elif KIND != "fp4":
        weights -= 8 if KIND == "int4" else 128
    weights *= _float_scales(tl.load(scales_ptr + offsets))[:, :, None]
    return tl.reshape(weights, (outputs.shape[0], BLOCK_K))


@kernel_for_any_rows
def _packed_gemm(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    output_scales_ptr: tl.tensor,
    column_groups_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    split_size: int,
    counts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    rows: int,
    LOCAL: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `BLOCK_M` rows of `x`, [rows, K], by `BLOCK_N` rows of the weights, [N, K].

    The grid's second axis splits K into ranges of `split_size` inputs. With an `ACTIVATION`, a block
    alternates gate rows and up rows, and has half as many outputs. With `counts_ptr`, the weights are a stack
    of experts, and the rows are those of `GroupedGemm.forward`.
    """
    gated: tl.constexpr = ACTIVATION is not None
    width: tl.constexpr = N // 2 if gated else N
    written: tl.constexpr = BLOCK_N // 2 if gated else BLOCK_N
    blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, block, split = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.program_id(1)
    slots = tl.arange(0, BLOCK_M)
    pdl_launch_and_wait(PDL)
    if counts_ptr is None:
        expert, x_rows = tl.zeros((), tl.int64), tile * BLOCK_M + slots
        is_token, out_rows = x_rows < rows, split * rows + x_rows
    else:
        expert, position, row, left = find_tile(counts_ptr, tile, LOCAL, LOCAL_BLOCK, BLOCK_M)
        if left <= 0:
            return
        expert, is_token = expert.to(tl.int64), slots < left
        pairs = tl.load(lists_ptr + expert * rows + position + slots, is_token, other=0)
        x_rows, out_rows = pairs // TOP_K if gated else row + slots, row + slots if gated else pairs
    own = tl.arange(0, BLOCK_N)
    own = own % 2 * width + (block * written + own // 2) % width if gated else (block * written + own) % width
    xs = x_ptr + x_rows.to(tl.int64)[:, None] * K
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(split * split_size, tl.minimum(split * split_size + split_size, K), BLOCK_K):
        weights = _load_weights(
            codes_ptr, scales_ptr, zero_points_ptr, column_groups_ptr, expert, own, start,
            N, K, KIND, GROUPS, GROUP, RUN, BLOCK_K,
        )  # fmt: skip
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(xs + columns, is_token[:, None] & (columns < K), other=0.0)
        acc = tl.dot(x, tl.trans(weights.to(x.dtype)), acc, input_precision="ieee")
    if output_scales_ptr is not None:
        acc *= tl.load(output_scales_ptr + expert * N + own)[None, :]
    if bias_ptr is not None:
        acc += tl.where(split == 0, tl.load(bias_ptr + expert * N + own).to(tl.float32), 0.0)[None, :]
    if gated:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, written, 2)))
        acc = activate(gate, up, ACTIVATION, ALPHA, LIMIT)
    outputs = block * written + tl.arange(0, written)[None, :]
    tl.store(
        out_ptr + out_rows.to(tl.int64)[:, None] * width + outputs, acc, is_token[:, None] & (outputs < width)
    )


@kernel
def _unpack_rows(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    output_scales_ptr: tl.tensor,
    column_groups_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first: int,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one square tile of the weights, [N, K], to `out`, whose first row is row `first`."""
    start, rows = tl.program_id(0) * BLOCK, tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own, columns = (first + rows) % N, start + tl.arange(0, BLOCK)[None, :]
    weights = _load_weights(
        codes_ptr, scales_ptr, zero_points_ptr, column_groups_ptr, 0, own, start,
        N, K, KIND, GROUPS, GROUP, RUN, BLOCK,
    )  # fmt: skip
    if output_scales_ptr is not None:
        weights *= tl.load(output_scales_ptr + own)[:, None]
    tl.store(out_ptr + rows[:, None] * K + columns, weights, (first + rows < N)[:, None] & (columns < K))


def _matrix_arguments(
    matrix: PackedMatrix, k: int, block_k: int
) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Returns the kernels' arguments from `codes_ptr` to `column_groups_ptr`, and those from `N` to `RUN`."""
    groups, n = matrix.scales.shape[-2:]
    scales = matrix.scales.view(torch.int8) if matrix.scales.dtype == FP8 else matrix.scales
    run = math.gcd(block_k, matrix.group if groups > 1 else 0) if matrix.column_groups is None else 1
    tensors = matrix.codes, scales, matrix.zero_points, matrix.output_scales, matrix.column_groups
    return tensors, (n, k, matrix.kind, groups, matrix.group, run)


def unpack_rows(matrix: PackedMatrix, first: int, out: Tensor) -> None:
    """Fills `out`, [rows, k], with the weights from row `first` on.

    `rows` is a multiple of 64, unless `out` ends at the matrix's last row.
    """
    rows, k = out.shape
    tensors, sizes = _matrix_arguments(matrix, k, _UNPACK_BLOCK)
    grid = -(-k // _UNPACK_BLOCK), -(-rows // _UNPACK_BLOCK)
    _unpack_rows[grid](*tensors, out, first, *sizes, _UNPACK_BLOCK)


def row_arguments(x: Tensor, lists: ExpertLists | None, block_m: int) -> tuple[int, tuple[object, ...]]:
    """Returns the number of row blocks, and both GEMM kernels' arguments from `counts_ptr` to `TOP_K`."""
    if lists is None:
        return -(-len(x) // block_m), (None, None, len(x), 0, 0, 0)
    local = len(lists.counts)
    arguments = lists.counts, lists.pairs, lists.tokens, local, power_of_two(local), lists.top_k
    return lists.max_tiles(block_m), arguments


def multiply(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    activation: ExpertActivation | None = None,
    lists: ExpertLists | None = None,
) -> None:
    """Implements `PackedGemm.multiply` for a matrix of contiguous tensors."""
    n, k = matrix.scales.shape[-1], x.shape[1]
    row_blocks, rows = row_arguments(x, lists, tiling.block_m)
    tensors, sizes = _matrix_arguments(matrix, k, tiling.block_k)
    _packed_gemm[(row_blocks * -(-n // tiling.block_n), tiling.splits)](
        *(x, *tensors, bias, out, tiling.split_size(k), *rows, *sizes),
        *(*(activation or (None, None, None)), tiling.block_m, tiling.block_n, tiling.block_k),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(x.device),
    )
