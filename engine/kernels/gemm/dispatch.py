"""Sends each GEMM on Hopper to the kernel that measured fastest for its number of tokens.

One token goes to the GEMV in `gemv.py`, and up to 256 go to the Gluon GEMM in `hopper.py`. Larger batches
go to a fallback (cuBLAS, or the FP8 GEMM), apart from the cases that `HopperLinear._tiling` names.
"""

import torch
from torch import Tensor

from ..activation_quant import norm_quantise, quantise_rows
from ..interface import GemmWeights, Kernels, LinearKernel, Norm
from ..selection import triton_is_tested
from . import gemv
from .hopper_tiling import FEW_ROWS, Matrix, Tiling, large_m_tiling, tiling_for

HAS_GLUON_GEMM = triton_is_tested()  # without it, all batches of more than one token use the fallback
if HAS_GLUON_GEMM:
    from . import hopper


class HopperLinear(LinearKernel):
    """Runs a 16-bit or FP8 W8A8 GEMM, fused with the norm, activation or residual add where a kernel can."""

    def __init__(
        self, kernels: Kernels, fallback: LinearKernel, weights: GemmWeights, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels)
        self._fallback, self._weights, self._dtype = fallback, weights, dtype
        (n, k), item_bytes = weights.values.shape, weights.values.itemsize
        self.matrix = Matrix(n, k, item_bytes, weights.has_blocks)
        self._total_sms = kernels.num_sms
        self._gemv_tiling = gemv.tiling_for(n, k, item_bytes) if not weights.has_blocks else None

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 1 and self._gemv_tiling:
            return gemv.multiply(x, self._weights, self._gemv_tiling)
        tiling = self._tiling(len(x))
        return self._gluon_gemm(x, tiling)[0] if tiling else self._fallback.forward(x)

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        out = self._try_norm_forward(x, residual, norm, gated=False)
        return self._fallback.norm_forward(x, residual, norm) if out is None else out

    def act_forward(self, gate_up: Tensor) -> Tensor:
        if self._tiling(len(gate_up)):
            return super().act_forward(gate_up)
        return self._fallback.act_forward(gate_up)

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor | None:
        weights = self._weights
        if len(x) == 1 and self._gemv_tiling:
            gemv.multiply(x, weights, self._gemv_tiling, add_to=residual)
        elif tiling := self._tiling(len(x), split_k=True):
            return self._gluon_gemm(x, tiling)
        elif weights.scales is None and weights.bias is None:
            residual.addmm_(x, weights.values.T)
        else:
            return self._fallback.forward(x)
        return None

    def fused_mlp(
        self, down: LinearKernel, x: Tensor | None, residual: Tensor, norm: Norm, add_residual: bool
    ) -> Tensor | None:
        hidden = self._try_norm_forward(x, residual, norm, gated=True)
        # The FP8 fallback quantises the input of `down` inside its activation kernel.
        if hidden is None and self._weights.scales is not None:
            return self._fallback.fused_mlp(down, x, residual, norm, add_residual)
        if hidden is None:
            hidden = self._kernels.silu_mul(self._fallback.norm_forward(x, residual, norm))
        return down.forward_add_residual(hidden, residual) if add_residual else down.forward(hidden)

    def _try_norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm, gated: bool) -> Tensor | None:
        """Runs the norm and the GEMM, with SiLU-and-multiply as its epilogue if `gated`.

        Returns None, without launching anything, if this number of tokens belongs to the fallback.
        """
        weights = self._weights
        if len(residual) == 1 and self._gemv_tiling:
            # The GEMV computes the norm itself. It cannot also add `x`, because one thread block would
            # write the residual while the others read it.
            if x is not None:
                self._kernels.add_norm(x, residual, norm)
            return gemv.multiply(residual, weights, self._gemv_tiling, norm, gated)
        if not (tiling := self._tiling(len(residual), gated=gated)):
            return None
        inputs, scales = (
            (self._kernels.add_norm(x, residual, norm), None)
            if weights.scales is None
            else norm_quantise(x, residual, norm, weights.input_scale)
        )
        return hopper.multiply(inputs, scales, weights, tiling, self._dtype, gated)[0]

    def _gluon_gemm(self, x: Tensor, tiling: Tiling) -> Tensor:
        """Returns split-K partial sums: [splits, tokens, outputs]."""
        weights = self._weights
        inputs, scales = (x, None) if weights.scales is None else quantise_rows(x, weights.input_scale)
        return hopper.multiply(inputs, scales, weights, tiling, self._dtype)

    def _tiling(self, rows: int, split_k: bool = False, gated: bool = False) -> Tiling | None:
        """Returns the Gluon GEMM's tiling for this many tokens, or None if the fallback should run.

        cuBLAS is as fast on large batches. But it cannot fuse the activation, and it tiles for the whole
        GPU, which is wrong on an SM partition. The Gluon GEMM takes those two cases.
        """
        num_sms = self._kernels.num_sms
        if not HAS_GLUON_GEMM:
            return None
        if rows <= FEW_ROWS or num_sms < self._total_sms:
            return tiling_for(rows, self.matrix, split_k, num_sms)
        return large_m_tiling(rows, self.matrix, num_sms) if gated else None
