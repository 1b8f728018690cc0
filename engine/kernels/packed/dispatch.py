"""Binds a `PackedMatrix` to its GPU kernel, as a linear layer or as the grouped GEMM of an MoE layer.

`TritonKernels.packed_linear` and `moe/layer.py` call it. A matrix is repacked for `hopper.py` where that
kernel can run it, and otherwise goes to `general.py`. Either way its weights stay packed in GPU memory.
"""

from typing import Any

import torch
from torch import Tensor

from ..gemm.split_k import sum_splits
from ..interface import Activation, ExpertActivation, Kernels, LinearKernel, Norm, PackedMatrix
from ..moe.interface import ExpertLists, GroupedGemm
from ..selection import triton_is_tested
from . import general, scratch
from .repack import RepackedMatrix, can_repack, repack, sort_columns
from .tiling import (
    INVARIANT_GENERAL_TILING,
    MANY_ROWS,
    MANY_ROWS_GENERAL,
    Tiling,
    expert_tiling,
    general_tiling,
    linear_tiling,
    with_splits,
)

HAS_HOPPER_KERNEL = triton_is_tested()
if HAS_HOPPER_KERNEL:
    from . import hopper, hopper_unpack


class PackedGemm:
    """A matrix, or a stack of them, in the layout of the kernel that runs it."""

    def __init__(self, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype, tuned: bool) -> None:
        self.n, self.k = matrix.codes.shape[-2], matrix.codes.shape[-1] * (1 if matrix.kind == "int8" else 2)
        self.bias = bias
        self.matrix: PackedMatrix | RepackedMatrix
        if tuned and HAS_HOPPER_KERNEL and can_repack(matrix, self.k):
            self.matrix = repack(matrix, dtype)
        else:
            parts: list[Any] = [part.contiguous() if torch.is_tensor(part) else part for part in matrix]
            self.matrix = PackedMatrix(*parts)
        self.is_repacked = self.matrix.codes is not matrix.codes

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        tiling: Tiling,
        activation: ExpertActivation | None = None,
        lists: ExpertLists | None = None,
    ) -> None:
        """Multiplies contiguous `x`, [rows, k], by the matrix, adds the bias, and writes contiguous `out`.

        `out` is [splits, rows, n]. An `activation` needs an unsplit K, and halves the width of `out`. With
        `lists`, the rows of `x` and `out` are those of `GroupedGemm.forward`.
        """
        if isinstance(self.matrix, RepackedMatrix):
            hopper.multiply(x, self.matrix, self.bias, out, tiling, activation, lists)
        else:
            general.multiply(x, self.matrix, self.bias, out, tiling, activation, lists)

    def unpack_rows(self, first: int, out: Tensor) -> None:
        """Fills `out`, [rows, k], with the dequantised weights from row `first` on."""
        if isinstance(self.matrix, RepackedMatrix):
            hopper_unpack.unpack_rows(self.matrix, first, out)
        else:
            general.unpack_rows(self.matrix, first, out)


class PackedLinear(LinearKernel):
    """Runs a weight-only quantised linear layer, with the MLP's activation as the gate-up GEMM's epilogue."""

    def __init__(
        self, kernels: Kernels, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype, tuned: bool
    ) -> None:
        super().__init__(kernels)
        matrix, self._input_order = sort_columns(matrix)
        self._gemm = PackedGemm(matrix, bias, dtype, tuned)
        self.is_repacked = self._gemm.is_repacked or self._input_order is not None
        self._total_sms = kernels.num_sms

    def tiling(self, rows: int) -> Tiling | None:
        """Returns the fused kernel's tiling for this many tokens, or None if cuBLAS should run.

        cuBLAS tiles for the whole GPU, so the Hopper kernel keeps all batches on an SM partition.
        """
        gemm, num_sms = self._gemm, self._kernels.num_sms
        if isinstance(gemm.matrix, RepackedMatrix):
            is_fused = rows < MANY_ROWS or num_sms < self._total_sms
            tiling = linear_tiling(rows, gemm.matrix.weight_bytes)
        else:
            is_fused, tiling = rows < MANY_ROWS_GENERAL, general_tiling(rows)
        return with_splits(tiling, -(-rows // tiling.block_m), gemm.n, gemm.k, num_sms) if is_fused else None

    def forward(self, x: Tensor) -> Tensor:
        return sum_splits(self._partial_sums(x, self.tiling(len(x))))

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._partial_sums(x, self.tiling(len(x)))

    def fused_mlp(
        self,
        down: LinearKernel,
        x: Tensor | None,
        residual: Tensor,
        norm: Norm,
        add_residual: bool,
        activation: Activation = "silu",
    ) -> Tensor | None:
        normed, tiling = self._kernels.add_norm(x, residual, norm), self.tiling(len(residual))
        if tiling is None:
            hidden = self._kernels.act_and_mul(self.forward(normed), activation)
        elif tiling.splits == 1:
            hidden = self._partial_sums(normed, tiling, ExpertActivation(activation))[0]
        else:
            hidden = sum_splits(self._partial_sums(normed, tiling), activation)
        return down.forward_add_residual(hidden, residual) if add_residual else down.forward(hidden)

    def _partial_sums(
        self, x: Tensor, tiling: Tiling | None, activation: ExpertActivation | None = None
    ) -> Tensor:
        """Returns the GEMM's split-K partial sums, [splits, tokens, outputs]. No `tiling` means cuBLAS."""
        gemm = self._gemm
        x = x.contiguous() if self._input_order is None else x.index_select(1, self._input_order)
        if tiling is None:
            return scratch.multiply(x, gemm.n, gemm.unpack_rows, gemm.bias)[None]
        out = x.new_empty(tiling.splits, len(x), gemm.n // (2 if activation else 1))
        gemm.multiply(x, out, tiling, activation)
        return out


class PackedGroupedGemm(GroupedGemm):
    """Runs a stack of weight-only quantised experts. A gate-up GEMM has an `activation`."""

    def __init__(
        self,
        kernels: Kernels,
        matrix: PackedMatrix,
        bias: Tensor | None,
        activation: ExpertActivation | None,
        dtype: torch.dtype,
        tuned: bool,
    ) -> None:
        self._kernels, self._activation = kernels, activation
        self._gemm = PackedGemm(matrix, bias, dtype, tuned)
        self.is_repacked = self._gemm.is_repacked

    def forward(self, x: Tensor, lists: ExpertLists) -> Tensor:
        gemm, pairs = self._gemm, lists.tokens * lists.top_k
        if isinstance(gemm.matrix, RepackedMatrix):
            outputs = round(gemm.n * len(lists.counts) * min(1, lists.mean_count))
            sizes = outputs, gemm.matrix.weight_bytes, self._kernels.num_sms
            tiling = expert_tiling(lists.tokens, lists.mean_count, *sizes)
        elif self._kernels.is_batch_invariant:
            tiling = INVARIANT_GENERAL_TILING
        else:
            tiling = general_tiling(lists.mean_count)
        out = x.new_empty(pairs, gemm.n // (2 if self._activation else 1))
        gemm.multiply(x, out, tiling, self._activation, lists)
        return out
