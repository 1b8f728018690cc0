"""Products with FP8 weights.

One Triton kernel serves every layout and card. On Hopper, cuBLAS takes many rows if the matrix has no blocks,
and `dispatch.py` takes few if their inputs are rounded.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ....common.errors import SetupError
from ..fp8_quant import round_gated, round_norm, round_rows, storage_type, widen
from ..interface import FP8, Fp8Matrix, Kernels, LinearKernel, Norm
from ..launch import await_inputs, kernel_for_any_rows, overlap, power_of_two

_FEW_ROWS = 64
_LEAST_INPUTS = 32  # of one FP8 product on the tensor cores
_ROW_TILES_TOGETHER = tl.constexpr(8)  # take turns on each tile of weights, while it is in the L2 cache


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@functools.cache
def _tiling_for(rows: int, tuned: bool, rounded: bool) -> Tiling:
    """`rows` is a power of two. Hopper multiplies FP8 itself only in tiles of at least 64 outputs."""
    if not tuned:
        return Tiling(16 if rows == 16 else 64, 64, 64, 4, 3)
    if rows > _FEW_ROWS:
        return Tiling(128, 128, 128, 8, 4)
    if not rounded:
        return Tiling(rows, 64, 128, 4, 6)
    return Tiling(rows, 64, 256, 4, 6)


@kernel_for_any_rows
def _fp8_product(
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
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`x` is [rows, K], in FP8 if it has scales. The weights are [N, K], their scales [groups, N]."""
    band = tl.program_id(1) * _ROW_TILES_TOGETHER
    together = tl.minimum(tl.cdiv(rows, ROWS) - band, _ROW_TILES_TOGETHER)
    first = (tl.program_id(0) // together).to(tl.int64) * OUTPUTS
    await_inputs(OVERLAP)
    if first >= N:  # the last band may need fewer programs
        return
    tokens = ((band + tl.program_id(0) % together) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    outputs, inputs = first + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
    real = (tokens < rows)[None, :]
    read = outputs if N % OUTPUTS == 0 else tl.minimum(outputs, N - 1)
    weights = weight_ptr + read[:, None] * K + inputs[None, :]
    xs = x_ptr + tokens[None, :] * K + inputs[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in tl.range(0, K, INPUTS, num_stages=STAGES):
        if K % INPUTS == 0:
            weight, x = tl.load(weights + start), tl.load(xs + start, real, other=0.0)
        else:
            inside = inputs < K - start
            weight = tl.load(weights + start, inside[None, :], other=0.0)
            x = tl.load(xs + start, real & inside[:, None], other=0.0)
        if x_scales_ptr is None:
            weight = (weight if weight.dtype == tl.int8 else widen(weight)).to(x.dtype)
        elif not x.dtype.is_fp8():
            weight, x = widen(weight), widen(x)
        if GROUP < K:
            scales = tl.load(scales_ptr + start // GROUP * N + read)
            total += tl.dot(weight, x, input_precision="ieee") * scales[:, None]
        elif x.dtype.is_fp8():  # Hopper's own sums of FP8 products keep only about 14 bits
            total = tl.dot(weight, x, total, max_num_imprecise_acc=INPUTS)
        else:
            total = tl.dot(weight, x, total, input_precision="ieee")
    if GROUP >= K:
        total *= tl.load(scales_ptr + read)[:, None]
    if x_scales_ptr is not None:
        total *= tl.load(x_scales_ptr + tokens[None, :], real, other=0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + read)[:, None]
    inside_out = real if N % OUTPUTS == 0 else real & (outputs < N)[:, None]
    tl.store(out_ptr + tokens[None, :] * N + outputs[:, None], total, inside_out)


class Fp8Linear(LinearKernel):
    def __init__(
        self, kernels: Kernels, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype, tuned: bool
    ) -> None:
        super().__init__(kernels)
        n, k = matrix.values.shape
        has_blocks = matrix.group < k
        if has_blocks and matrix.group % _LEAST_INPUTS:
            raise SetupError(
                f"on a GPU, FP8 blocks must be a multiple of {_LEAST_INPUTS} columns wide, and the "
                f"checkpoint's blocks and --tp-size leave {matrix.group}; use another --tp-size, or the CPU"
            )
        self._matrix, self._bias, self._dtype, self._tuned = matrix, bias, dtype, tuned
        values = matrix.values
        self._values = values.view(storage_type(values.device)) if values.dtype == FP8 else values
        self._most_inputs = (
            matrix.group & -matrix.group if has_blocks else max(_LEAST_INPUTS, power_of_two(k))
        )
        self._fits_cublas = tuned and dtype == torch.bfloat16 and not has_blocks and n % 16 == k % 16 == 0

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        if not self._matrix.rounds_inputs:
            return super().norm_forward(x, residual, norm)
        return self._product(*round_norm(x, residual, norm, self._matrix.input_scale))

    def act_forward(self, gate_up: Tensor) -> Tensor:
        if not self._matrix.rounds_inputs:
            return super().act_forward(gate_up)
        return self._product(*round_gated(gate_up, self._matrix.input_scale))

    def forward(self, x: Tensor) -> Tensor:
        if not self._matrix.rounds_inputs:
            return self._product(x, None)
        return self._product(*round_rows(x, self._matrix.input_scale))

    def _product(self, x: Tensor, x_scales: Tensor | None) -> Tensor:
        (rows, k), (_, scales, group, _, _), n = x.shape, self._matrix, len(self._values)
        if rows > _FEW_ROWS and x_scales is not None and self._fits_cublas:
            return torch._scaled_mm(
                x, self._values.T, x_scales, scales, self._bias, out_dtype=self._dtype, use_fast_accum=True
            )
        tiling = _tiling_for(max(16, power_of_two(rows)), self._tuned, x_scales is not None)
        tile_rows, outputs, inputs, warps, stages = tiling
        row_tiles, out = -(-rows // tile_rows), x.new_empty(rows, n, dtype=self._dtype)
        together = min(row_tiles, _ROW_TILES_TOGETHER.value)
        _fp8_product[(-(-n // outputs) * together, -(-row_tiles // together))](
            *(x, x_scales, self._values, scales, self._bias, out, rows, n, k, group, tile_rows, outputs),
            min(inputs, self._most_inputs),
            stages,
            num_warps=warps,
            num_stages=stages,
            **overlap(x.device),
        )
        return out
