"""The reference for FP8 and INT8 matrices.

It quantises activations as the GPU kernels do, and multiplies in the model's own dtype.
"""

import torch
from torch import Tensor

from ..interface import FP8, FP8_MAX, AllReduceMax, Kernels, LinearKernel, Norm, ScaledMatrix


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    """Divides by `scales` and rounds to the nearest FP8 value. It saturates, and NaN stays NaN."""
    return (x.float() * scales.reciprocal()).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def largest_magnitudes(x: Tensor) -> Tensor:
    """Returns each row's largest magnitude in float32, [rows, 1]. A NaN counts as infinity."""
    return x.abs().amax(1, keepdim=True).float().nan_to_num_(torch.inf, torch.inf)


def _quantise_rows_to_int8(x: Tensor, fixed_scale: float | None, largest: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises symmetrically as compressed-tensors does, whose dynamic scale is `largest` / 127.5.

    A value of -`largest` thus lies exactly on a tie. It always becomes -128, where float32 rounding would
    otherwise decide. INT8 has no NaN, so a row with one gets an infinite scale, and the GEMM returns NaN.
    """
    if fixed_scale is None:
        scales = largest.clamp(min=2.0**-100) * (1 / 127.5)
        steps = torch.where((x == -largest) & (x < 0), -128.0, x.float() * scales.reciprocal())
    else:
        scales = torch.where(largest.isinf(), largest, fixed_scale)
        steps = x.float() * scales.reciprocal()
    return steps.round_().clamp_(-128, 127).to(torch.int8), scales


def quantise_rows(
    x: Tensor,
    fixed_scale: float | None,
    normed: bool = False,
    dtype: torch.dtype = FP8,
    all_reduce_max: AllReduceMax | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises each row of [rows, width] to `dtype`, FP8 or INT8, and returns it with the scales, [rows, 1].

    The output of a norm is dominated by its largest value, so in FP8 a `normed` row gets the scale that makes
    that value exact. Any other row may be sharded across ranks. Its FP8 scale is a power of two, which
    changes no mantissa, so the shards round as the whole row would. INT8 shards need `all_reduce_max` for
    that.
    """
    if dtype == torch.int8:
        largest = largest_magnitudes(x)
        return _quantise_rows_to_int8(x, fixed_scale, all_reduce_max(largest) if all_reduce_max else largest)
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


class EmulatedScaledLinear(LinearKernel):
    """An FP8 or INT8 linear layer on the CPU, which dequantises its weights once.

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
        self._gemm = kernels.linear(weight, None)
        self._scales, self._bias = matrix.scales if unscaled else None, bias
        self._quantizes_inputs, self._input_scale = matrix.quantizes_inputs, matrix.input_scale
        self._input_dtype, self._all_reduce_max = matrix.values.dtype, matrix.all_reduce_max

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self.forward(self._kernels.add_norm(x, residual, norm), normed=True)

    def forward(self, x: Tensor, normed: bool = False) -> Tensor:
        if self._quantizes_inputs:
            values, scales = quantise_rows(
                x, self._input_scale, normed, self._input_dtype, self._all_reduce_max
            )
            x = (values.float() * scales).to(x.dtype)
        out = self._gemm.forward(x) if self._scales is None else self._gemm.forward(x) * self._scales
        return out if self._bias is None else out + self._bias
