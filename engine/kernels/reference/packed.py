"""The reference for weight-only quantisation. It defines the weights that a `PackedMatrix` stands for."""

import torch
from torch import Tensor

from ..interface import PackedMatrix

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; codes 8 to 15 are negative
_E8M0_BIAS = 127


def float_scales(scales: Tensor) -> Tensor:
    """Returns the scales of a `PackedMatrix` in float32."""
    return torch.exp2(scales.float() - _E8M0_BIAS) if scales.dtype == torch.uint8 else scales.float()


def unpacked(matrix: PackedMatrix) -> Tensor:
    """Returns the weights in float32, [outputs, inputs], or [experts, outputs, inputs] for a stack."""
    codes = matrix.codes
    if matrix.kind != "int8":
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
    groups = matrix.column_groups
    if groups is None:
        groups = torch.arange(codes.shape[-1], device=codes.device) // matrix.group
    index = groups.long().unsqueeze(-2).expand(codes.shape)

    def for_each_weight(by_group: Tensor) -> Tensor:
        return by_group.float().mT.gather(-1, index)

    if matrix.kind == "fp4":
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=codes.device)
        values = torch.cat((magnitudes, -magnitudes))[codes.int()]
    elif matrix.zero_points is None:
        values = codes.float() - (8 if matrix.kind == "int4" else 128)
    else:
        values = codes - for_each_weight(matrix.zero_points)
    weights = values * for_each_weight(float_scales(matrix.scales))
    return weights if matrix.output_scales is None else weights * matrix.output_scales.unsqueeze(-1)
