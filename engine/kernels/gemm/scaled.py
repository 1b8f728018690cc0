"""The general GEMM for FP8 and INT8 weights, with activations of the same type (W8A8) or of 16 bits (W8A16).

One Triton kernel serves every scale layout and every GPU. On Hopper, `dispatch.py` prefers the Gluon GEMM,
and large FP8 W8A8 batches go to cuBLAS if it takes their scales (`cublas_fp8.py`). In deterministic mode,
which cannot use cuBLAS, the kernel also runs unquantised weights.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor

from ....common.errors import SetupError
from ..activation_quant import InputQuantiser
from ..fp8_quant import as_storage_type, fp8_to_fp16
from ..interface import Activation, GemmWeights, Kernels, LinearKernel, Norm, ScaledMatrix
from ..launch import MIN_BLOCK_K, Tiling, kernel_for_any_rows, pdl_launch_and_wait, pdl_options, power_of_two
from . import cublas_fp8

_FEW_ROWS = 64  # larger batches get large tiles, or cuBLAS
_GROUP_M = tl.constexpr(8)  # row blocks that use the same weights in turn, while those are in L2


@functools.cache
def _tiling_for(rows: int, tuned: bool, is_w8a8: bool) -> Tiling:
    """Returns the tiling for `rows` tokens, which must be a power of two.

    Hopper multiplies FP8 natively only in tiles of at least 64 outputs.
    """
    if not tuned:
        return Tiling(16 if rows == 16 else 64, 64, 64, 4, 3)
    if rows > _FEW_ROWS:
        return Tiling(128, 128, 128, 8, 4)
    return Tiling(rows, 64, 256 if is_w8a8 else 128, 4, 6)


@kernel_for_any_rows
def _scaled_gemm(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [rows, K], by the weights, [N, K], and writes one block of `out`, [rows, N].

    `x` has the weights' type if it has `x_scales`, [rows]. The weights' scales are [groups, N], for groups of
    `GROUP` columns. Weights without scales have the type of `x`.
    """
    band = tl.program_id(1) * _GROUP_M
    group_m = tl.minimum(tl.cdiv(rows, BLOCK_M) - band, _GROUP_M)
    first = (tl.program_id(0) // group_m).to(tl.int64) * BLOCK_N
    pdl_launch_and_wait(PDL)
    if first >= N:  # the last group of row blocks may need fewer programs
        return
    tokens = ((band + tl.program_id(0) % group_m) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    outputs, inputs = first + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    mask = (tokens < rows)[None, :]
    read = outputs if N % BLOCK_N == 0 else tl.minimum(outputs, N - 1)
    weights = weight_ptr + read[:, None] * K + inputs[None, :]
    xs = x_ptr + tokens[None, :] * K + inputs[:, None]
    is_int8: tl.constexpr = x_ptr.dtype.element_ty == tl.int8
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if is_int8 and GROUP >= K else tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        if K % BLOCK_K == 0:
            weight, x = tl.load(weights + start), tl.load(xs + start, mask, other=0.0)
        else:
            inside = inputs < K - start
            weight = tl.load(weights + start, inside[None, :], other=0.0)
            x = tl.load(xs + start, mask & inside[:, None], other=0.0)
        if x_scales_ptr is None and scales_ptr is not None:
            weight = (weight if weight.dtype == tl.int8 else fp8_to_fp16(weight)).to(x.dtype)
        elif x.dtype == tl.uint8:
            weight, x = fp8_to_fp16(weight), fp8_to_fp16(x)
        if GROUP < K:
            scales = tl.load(scales_ptr + start // GROUP * N + read)
            acc += tl.dot(weight, x, input_precision="ieee") * scales[:, None]
        elif x.dtype.is_fp8():  # Hopper's FP8 accumulator keeps only about 14 bits
            acc = tl.dot(weight, x, acc, max_num_imprecise_acc=BLOCK_K)
        else:
            acc = tl.dot(weight, x, acc, input_precision="ieee", out_dtype=acc.dtype)
    if GROUP >= K and scales_ptr is not None:
        acc = acc.to(tl.float32) * tl.load(scales_ptr + read)[:, None]
    if x_scales_ptr is not None:
        acc *= tl.load(x_scales_ptr + tokens[None, :], mask, other=0.0)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + read)[:, None]
    inside_out = mask if N % BLOCK_N == 0 else mask & (outputs < N)[:, None]
    tl.store(out_ptr + tokens[None, :] * N + outputs[:, None], acc, inside_out)


def multiply(
    x: Tensor, x_scales: Tensor | None, weights: GemmWeights, group: int, tiling: Tiling, dtype: torch.dtype
) -> Tensor:
    """Multiplies contiguous [rows, k] by [n, k], in which `group` columns share a scale. It gives `dtype`."""
    (rows, k), (values, bias, scales), n = x.shape, weights, len(weights.values)
    block_m, block_n, block_k, warps, stages = tiling
    row_blocks, out = -(-rows // block_m), x.new_empty(rows, n, dtype=dtype)
    group_m = min(row_blocks, _GROUP_M.value)
    arguments = x, x_scales, values, scales, bias, out, rows, n, k, group, block_m, block_n, block_k, stages
    grid = -(-n // block_n) * group_m, -(-row_blocks // group_m)
    _scaled_gemm[grid](*arguments, num_warps=warps, num_stages=stages, **pdl_options(x.device))
    return out


class ScaledLinear(LinearKernel):
    """Runs the 8-bit GEMM. For W8A8 it quantises the input inside the norm or activation that produces it."""

    def __init__(
        self, kernels: Kernels, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype, tuned: bool
    ) -> None:
        super().__init__(kernels)
        k = matrix.values.shape[1]
        has_blocks = matrix.group < k
        if has_blocks and matrix.group % MIN_BLOCK_K:
            raise SetupError(
                f"on a GPU, blocks of scales must be a multiple of {MIN_BLOCK_K} columns wide, and the "
                f"checkpoint's blocks and --tp-size leave {matrix.group}; use another --tp-size, or the CPU"
            )
        self._group, self._dtype, self._tuned = matrix.group, dtype, tuned
        values, input_dtype = matrix.values, matrix.values.dtype if matrix.quantizes_inputs else None
        self.weights = GemmWeights(as_storage_type(values), bias, matrix.scales)
        self.inputs = InputQuantiser(kernels, input_dtype, matrix.input_scale, matrix.all_reduce_max)
        largest_power = matrix.group & -matrix.group  # the largest power of two that divides `group`
        self._max_block_k = largest_power if has_blocks else max(MIN_BLOCK_K, power_of_two(k))
        self._cublas = cublas_fp8.bind(matrix, bias, dtype) if tuned else None
        self.fits_cublas = self._cublas is not None

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self._gemm(*self.inputs.after_norm(x, residual, norm))

    def act_forward(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        return self._gemm(*self.inputs.after_activation(gate_up, activation))

    def forward(self, x: Tensor) -> Tensor:
        return self._gemm(*self.inputs.plain(x))

    def _gemm(self, x: Tensor, x_scales: Tensor | None) -> Tensor:
        if len(x) > _FEW_ROWS and x_scales is not None and self.fits_cublas and self._cublas:
            return self._cublas(x, x_scales)
        tiling = _tiling_for(max(16, power_of_two(len(x))), self._tuned, x_scales is not None)
        tiling = tiling._replace(block_k=min(tiling.block_k, self._max_block_k))
        return multiply(x, x_scales, self.weights, self._group, tiling, self._dtype)
