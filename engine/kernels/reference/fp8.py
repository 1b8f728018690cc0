"""The reference for FP8. It quantises as the GPU kernels do, and multiplies in the model's own dtype."""

import torch
from torch import Tensor

from ..gemm.cpu import cpu_linear
from ..interface import FP8, FP8_MAX, Kernels, LinearKernel, Norm, ScaledMatrix


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    """Divides by `scales` and rounds to the nearest FP8 value. It saturates, and NaN stays NaN."""
    return (x.float() * scales.reciprocal()).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def quantise_rows(x: Tensor, fixed_scale: float | None, normed: bool = False) -> tuple[Tensor, Tensor]:
    """Quantises each row of [rows, width] to FP8, and returns it with the scales, [rows, 1].

    The output of a norm is dominated by its largest value, so a `normed` row gets the scale that makes that
    value exact. Any other row may be sharded across ranks. Its scale is a power of two, which changes no
    mantissa, so the shards round as the whole row would.
    """
    if fixed_scale is not None:
        scales = x.new_full((len(x), 1), fixed_scale, dtype=torch.float32)
        return to_fp8(x, scales), scales
    largest = x.abs().amax(1, keepdim=True).float().clamp_(min=2.0**-100)
    leading = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
    scales = largest * (1 / FP8_MAX) if normed else leading / 128
    return to_fp8(x, scales), scales


def dequantised(matrix: ScaledMatrix) -> Tensor:
    """Returns the weights in float32, [outputs, inputs]."""
    scales = matrix.scales.T.repeat_interleave(matrix.group, 1)
    return matrix.values.float() * scales[:, : matrix.values.shape[1]]


class EmulatedFp8Linear(LinearKernel):
    """An FP8 linear layer on the CPU, which dequantises its weights once.

    Where it can, it applies the scales after the GEMM, because the unscaled values fit float16 storage
    exactly.
    """

    is_repacked = True

    def __init__(
        self, kernels: Kernels, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels)
        unscaled = len(matrix.scales) == 1 and dtype == torch.float32
        weight = (matrix.values if unscaled else dequantised(matrix)).to(dtype)
        self._gemm = cpu_linear(kernels, weight, None, False)
        self._scales, self._bias = matrix.scales if unscaled else None, bias
        self._quantizes_inputs, self._input_scale = matrix.quantizes_inputs, matrix.input_scale

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self.forward(self._kernels.add_norm(x, residual, norm), normed=True)

    def forward(self, x: Tensor, normed: bool = False) -> Tensor:
        if self._quantizes_inputs:
            values, scales = quantise_rows(x, self._input_scale, normed)
            x = (values.float() * scales).to(x.dtype)
        out = self._gemm.forward(x) if self._scales is None else self._gemm.forward(x) * self._scales
        return out if self._bias is None else out + self._bias
