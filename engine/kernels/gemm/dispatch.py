"""Gives each product on Hopper to the kernel that measured fastest for its number of rows."""

import torch
from torch import Tensor

from ..fp8_quant import round_norm, round_rows
from ..interface import Kernels, Norm, Projection, Weights
from ..selection import triton_is_tested
from . import gemv
from .hopper_tiling import FEW_ROWS, Matrix, Tiling, tiling_for, widest_tiling

HAS_RING = triton_is_tested()  # otherwise only a single row has a GEMM kernel of ours
if HAS_RING:
    from . import hopper


class HopperProjection(Projection):
    """Leaves to the `general` one what neither kernel takes."""

    def __init__(self, kernels: Kernels, general: Projection, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__(kernels, self._of)
        self._general, self._weights, self._dtype = general, weights, dtype
        (n, k), item_bytes = weights.values.shape, weights.values.itemsize
        self.matrix = Matrix(n, k, item_bytes, weights.has_blocks)
        self._total_sms = kernels.num_sms
        self._one_row = gemv.tiling_for(n, k, item_bytes) if not weights.has_blocks else None

    def of_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        own = self._of_norm(x, residual, norm, gated=False)
        return self._general.of_norm(x, residual, norm) if own is None else own

    def of_gated(self, gate_up: Tensor) -> Tensor:
        return super().of_gated(gate_up) if self._tiling(len(gate_up)) else self._general.of_gated(gate_up)

    def onto(self, x: Tensor, residual: Tensor) -> Tensor | None:
        weights = self._weights
        if len(x) == 1 and self._one_row:
            gemv.multiply(x, weights, self._one_row, onto=residual)
        elif tiling := self._tiling(len(x), in_parts=True):
            return self._in_ring(x, tiling)
        elif weights.scales is None and weights.bias is None:
            residual.addmm_(x, weights.values.T)
        else:
            return self._general.of(x)
        return None

    def through(
        self, down: Projection, x: Tensor | None, residual: Tensor, norm: Norm, is_whole: bool
    ) -> Tensor | None:
        hidden = self._of_norm(x, residual, norm, gated=True)
        if hidden is None and self._weights.scales is not None:  # its activation rounds for `down`
            return self._general.through(down, x, residual, norm, is_whole)
        if hidden is None:
            hidden = self._kernels.silu_mul(self._general.of_norm(x, residual, norm))
        return down.onto(hidden, residual) if is_whole else down.of(hidden)

    def _of(self, x: Tensor) -> Tensor:
        if len(x) == 1 and self._one_row:
            return gemv.multiply(x, self._weights, self._one_row)
        return self._in_ring(x, tiling)[0] if (tiling := self._tiling(len(x))) else self._general.of(x)

    def _of_norm(self, x: Tensor | None, residual: Tensor, norm: Norm, gated: bool) -> Tensor | None:
        """None if it has done nothing."""
        weights = self._weights
        if len(residual) == 1 and self._one_row:
            if x is not None:  # only for the sum, which no program may write while others read it
                self._kernels.add_norm(x, residual, norm)
            return gemv.multiply(residual, weights, self._one_row, norm, gated)
        if not (tiling := self._tiling(len(residual), gated=gated)):
            return None
        inputs, scales = (
            (self._kernels.add_norm(x, residual, norm), None)
            if weights.scales is None
            else round_norm(x, residual, norm, weights.input_scale)
        )
        return hopper.multiply(inputs, scales, weights, tiling, self._dtype, gated)[0]

    def _in_ring(self, x: Tensor, tiling: Tiling) -> Tensor:
        weights = self._weights
        inputs, scales = (x, None) if weights.scales is None else round_rows(x, weights.input_scale)
        return hopper.multiply(inputs, scales, weights, tiling, self._dtype)

    def _tiling(self, rows: int, in_parts: bool = False, gated: bool = False) -> Tiling | None:
        """With many rows cuBLAS is as fast, but it has no activation, and plans for the whole GPU."""
        num_sms = self._kernels.num_sms
        if not HAS_RING:
            return None
        if rows <= FEW_ROWS or num_sms < self._total_sms:
            return tiling_for(rows, self.matrix, in_parts, num_sms)
        return widest_tiling(rows, self.matrix, num_sms) if gated else None
