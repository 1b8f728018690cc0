"""Gives a product of few rows on Hopper to the kernel that streams its weights fastest."""

from typing import Any

import torch
import triton
from torch import Tensor

from . import one_row
from .fp8 import round_norm, round_rows
from .interface import Kernels, Norm, Projection, Weights

# Gluon may change with any release. With another, only a single row has a kernel of ours.
HAS_RING = triton.__version__.startswith(("3.6.", "3.7."))
if HAS_RING:
    from . import ring

_MOST_OUTPUTS = 65_536  # beyond, it is an output head, which no small kernels precede


class FewRowsProjection(Projection):
    """Leaves to the `general` one what neither kernel takes."""

    def __init__(self, kernels: Kernels, general: Projection, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__(kernels, self._of)
        self._general, self._weights, self._dtype = general, weights, dtype
        self._shape = n, k, item_bytes = *weights.values.shape, weights.values.itemsize
        fits = n <= _MOST_OUTPUTS
        self._one_row = one_row.tiling_for(n, k, item_bytes) if fits and not weights.has_blocks else None
        self._has_ring = fits and HAS_RING and self._tiling(1) is not None

    def of_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        if self._takes(len(residual)):
            return self._of_norm(x, residual, norm, gated=False)
        return self._general.of_norm(x, residual, norm)

    def of_gated(self, gate_up: Tensor) -> Tensor:
        return super().of_gated(gate_up) if self._takes(len(gate_up)) else self._general.of_gated(gate_up)

    def onto(self, x: Tensor, residual: Tensor) -> Tensor | None:
        if len(x) == 1 and self._one_row:
            one_row.multiply(x, self._weights, self._one_row, onto=residual)
            return None
        return self._in_ring(x, in_parts=True) if self._takes(len(x)) else self._general.of(x)

    def through(
        self, down: Projection, x: Tensor | None, residual: Tensor, norm: Norm, is_whole: bool
    ) -> Tensor | None:
        if not self._takes(len(residual)):
            return self._general.through(down, x, residual, norm, is_whole)
        hidden = self._of_norm(x, residual, norm, gated=True)
        return down.onto(hidden, residual) if is_whole else down.of(hidden)

    def _takes(self, rows: int) -> bool:
        return (rows == 1 and self._one_row is not None) or (self._has_ring and 0 < rows <= ring.MOST_ROWS)

    def _of(self, x: Tensor) -> Tensor:
        if len(x) == 1 and self._one_row:
            return one_row.multiply(x, self._weights, self._one_row)
        return self._in_ring(x, in_parts=False)[0] if self._takes(len(x)) else self._general.of(x)

    def _of_norm(self, x: Tensor | None, residual: Tensor, norm: Norm, gated: bool) -> Tensor:
        weights, rows = self._weights, len(residual)
        if rows == 1 and self._one_row:
            if x is not None:  # only for the sum, which no program may write while others read it
                self._kernels.add_norm(x, residual, norm)
            return one_row.multiply(residual, weights, self._one_row, norm, gated)
        inputs, scales = (
            (self._kernels.add_norm(x, residual, norm), None)
            if weights.scales is None
            else round_norm(x, residual, norm, weights.input_scale)
        )
        return ring.multiply(inputs, scales, weights, self._tiling(rows), self._dtype, gated)[0]

    def _in_ring(self, x: Tensor, in_parts: bool) -> Tensor:
        weights = self._weights
        inputs, scales = (x, None) if weights.scales is None else round_rows(x, weights.input_scale)
        return ring.multiply(inputs, scales, weights, self._tiling(len(x), in_parts), self._dtype)

    def _tiling(self, rows: int, in_parts: bool = False) -> Any:
        return ring.tiling_for(
            ring.padded(rows), *self._shape, self._weights.has_blocks, in_parts, self._kernels.processors
        )
