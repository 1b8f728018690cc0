"""Sends each GEMM on Hopper to the kernel that measured fastest for its format and its number of tokens.

One token goes to the GEMV in `gemv.py` if that has the format, and up to 512 go to the Gluon GEMM in
`hopper.py`. Larger batches go to cuBLAS, apart from the cases that `HopperLinear.tiling` names.
"""

from collections.abc import Hashable, Iterable
from itertools import product
from typing import get_args

import torch
from torch import Tensor

from ..activation_quant import InputQuantiser
from ..interface import Activation, GemmWeights, Kernels, LinearKernel, Norm, ScaledMatrix, TorchLinear
from ..selection import triton_is_tested
from . import gemv
from .hopper_tiling import (
    FEW_ROWS,
    SWIZZLE_BYTES,
    Matrix,
    Output,
    Tiling,
    matches_cublas,
    padded_rows,
    tiling_for,
)
from .scaled import ScaledLinear
from .split_k import sum_splits

HAS_GLUON_GEMM = triton_is_tested()  # without it, all batches of more than one token use the fallback
if HAS_GLUON_GEMM:
    from . import hopper

# With block scales cuBLAS is a sixth slower than without, so the Gluon GEMM stays ahead a little longer.
_FEW_ROWS_WITH_BLOCKS = FEW_ROWS + 128
# Up to here a W8A8 GEMM treats the kernel that quantises its input as it does a norm. See `_hopper_gemm`.
_MAX_ROWS_FOR_PAUSES = 32


def hopper_supports(matrix: ScaledMatrix) -> bool:
    """Whether the Gluon GEMM has this format. It takes blocks of 128 columns, but not with INT8 inputs."""
    is_int8_w8a8 = matrix.quantizes_inputs and matrix.values.dtype == torch.int8
    return len(matrix.scales) == 1 or (matrix.group == SWIZZLE_BYTES and not is_int8_w8a8)


class HopperLinear(LinearKernel):
    """Runs a 16-bit or 8-bit GEMM, fused with the norm, activation or residual add where a kernel can.

    The `fallback` holds the weights, and runs the batches that our Hopper kernels do not take.
    """

    def __init__(self, kernels: Kernels, fallback: TorchLinear | ScaledLinear, dtype: torch.dtype) -> None:
        super().__init__(kernels)
        self._fallback, self._dtype, self._total_sms = fallback, dtype, kernels.num_sms
        if isinstance(fallback, ScaledLinear):
            self._weights, self._inputs = fallback.weights, fallback.inputs
        else:
            self._weights, self._inputs = GemmWeights(fallback.weight, fallback.bias), InputQuantiser(kernels)
        self.has_cublas = isinstance(fallback, TorchLinear) or fallback.fits_cublas
        values, is_scaled = self._weights.values, self._weights.scales is not None
        (n, k), is_w8a16 = values.shape, is_scaled and not self._inputs.dtype
        self.matrix = Matrix(n, k, values.itemsize, is_w8a16, self._inputs.dtype == torch.int8)
        has_gemv = not (self._inputs.dtype or self._weights.has_blocks)
        self._gemv_tiling = gemv.tiling_for(n, k, values.itemsize) if has_gemv else None

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 1 and self._gemv_tiling:
            return gemv.multiply(x, self._weights, self._gemv_tiling)
        if tiling := self.tiling(len(x), "sum"):
            return sum_splits(hopper.multiply(*self._inputs.plain(x), self._weights, tiling, self._dtype))
        return self._fallback.forward(x)

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        out = self._try_norm_forward(x, residual, norm, None)
        return self._fallback.norm_forward(x, residual, norm) if out is None else out

    def act_forward(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        if len(gate_up) == 1 and self._gemv_tiling:
            return super().act_forward(gate_up, activation)
        if tiling := self.tiling(len(gate_up), "sum"):
            inputs = self._inputs.after_activation(gate_up, activation)
            return sum_splits(hopper.multiply(*inputs, self._weights, tiling, self._dtype))
        return self._fallback.act_forward(gate_up, activation)

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor | None:
        weights = self._weights
        if len(x) == 1 and self._gemv_tiling:
            gemv.multiply(x, weights, self._gemv_tiling, add_to=residual)
        elif tiling := self.tiling(len(x), "partial sums"):
            return hopper.multiply(*self._inputs.plain(x), weights, tiling, self._dtype)
        elif weights.scales is None and weights.bias is None:
            residual.addmm_(x, weights.values.T)
        else:
            return self._fallback.forward(x)
        return None

    def fused_mlp(
        self,
        down: LinearKernel,
        x: Tensor | None,
        residual: Tensor,
        norm: Norm,
        add_residual: bool,
        activation: Activation = "silu",
    ) -> Tensor | None:
        hidden = self._try_norm_forward(x, residual, norm, activation)
        if hidden is None:
            gate_up = self._fallback.norm_forward(x, residual, norm)
            if self._weights.scales is not None:  # the activation's kernel also quantises the input of `down`
                return down.act_forward(gate_up, activation)
            hidden = self._kernels.act_and_mul(gate_up, activation)
        return down.forward_add_residual(hidden, residual) if add_residual else down.forward(hidden)

    def tiling(self, rows: int, output: Output, after_norm: bool = False) -> Tiling | None:
        """Returns the Gluon GEMM's tiling for this many tokens, or None if the fallback should run.

        cuBLAS is as fast on large batches, and faster in FP8, but it lacks some formats. In 16 bits the Gluon
        GEMM also takes the large batches on an SM partition, where cuBLAS would tile for the whole GPU, and
        most gate-up projections, because cuBLAS cannot fuse the activation.
        """
        if not HAS_GLUON_GEMM:
            return None
        num_sms, matrix = self._kernels.num_sms, self.matrix
        is_16_bit = matrix.item_bytes == 2
        after_norm |= self._inputs.dtype is not None and rows <= _MAX_ROWS_FOR_PAUSES
        few_rows = _FEW_ROWS_WITH_BLOCKS if self._weights.has_blocks else FEW_ROWS
        if rows <= few_rows or not self.has_cublas or (is_16_bit and num_sms < self._total_sms):
            return tiling_for(rows, matrix, output, after_norm, num_sms)
        if not (is_16_bit and output == "activation"):
            return None
        tiling = tiling_for(rows, matrix, output, after_norm, num_sms)
        return tiling if tiling and matches_cublas(rows, matrix, tiling, num_sms) else None

    def _try_norm_forward(
        self, x: Tensor | None, residual: Tensor, norm: Norm, activation: Activation | None
    ) -> Tensor | None:
        """Runs the norm and the GEMM, with any gated `activation` as its epilogue.

        Returns None, without launching anything, if this number of tokens belongs to the fallback.
        """
        if len(residual) == 1 and self._gemv_tiling:
            # The GEMV computes the norm itself. It cannot also add `x`, because one thread block would
            # write the residual while the others read it.
            if x is not None:
                self._kernels.add_norm(x, residual, norm)
            return gemv.multiply(residual, self._weights, self._gemv_tiling, norm, activation)
        if not (tiling := self.tiling(len(residual), "activation" if activation else "sum", after_norm=True)):
            return None
        inputs = self._inputs.after_norm(x, residual, norm)
        return sum_splits(hopper.multiply(*inputs, self._weights, tiling, self._dtype, activation))


def warmup_rows(linears: Iterable[HopperLinear], max_rows: int) -> list[int]:
    """Returns numbers of tokens that together compile every variant of the Gluon GEMM and its norms."""
    distinct = {(linear.matrix, linear.has_cublas): linear for linear in linears}
    reached: set[Hashable] = set()
    needed = []
    for rows in sorted({min(padded_rows(rows), max_rows) for rows in range(2, max_rows + 1)}):
        variants = {
            (key, output, tiling.variant, tiling.splits)
            for (key, linear), output in product(distinct.items(), get_args(Output))
            if (tiling := linear.tiling(rows, output))
        }
        if not variants <= reached:
            reached |= variants
            needed.append(rows)
    return needed
