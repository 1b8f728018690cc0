"""Random weights in a quantised format, for `--load-format dummy` with a quantised model's config.json."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import FP8, PackedMatrix, ScaledMatrix
from ...kernels.reference.scaled import to_fp8
from ...layers.parameter import DUMMY_WEIGHT_STD, ShardRange, TensorSource
from ..matrices import Matrix, pack_nibbles, row_chunks
from .base import Empty, ModuleShard, StoredFormat, WeightFormat
from .scaled import ScaledFormat

# For each type of code, the scale that covers the useful range of a normal distribution with a spread of 1.
_UNIT_SCALES = {"fp8": 4 / 448, "int8": 4 / 127, "int4": 2.7 / 8, "fp4": 3 / 6}
_SCALE_SPREAD = 0.1  # the relative standard deviation of the scales
_NVFP4_GROUP_SCALE = 128.0  # the typical FP8 scale of a group; the global scale supplies the rest
_E8M0_BIAS = 127
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between the magnitudes of consecutive codes
_STATIC_INPUT_SCALE = 0.125  # FP8 activations then saturate at 56


@dataclass(frozen=True)
class DummyFormat(WeightFormat[Matrix]):
    """Rounds the unquantised dummy weights to the nearest values of the `stored` format.

    The scales and zero points are random too. They are drawn for the whole matrix and then sliced, as stored
    ones are, so the weights are the same at every TP size.
    """

    stored: StoredFormat[Any]

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> Matrix:
        matrix: Matrix = self.stored.allocate(empty, num_rows, columns)
        if isinstance(matrix, ScaledMatrix) and self.stored.has_static_input_scale:
            return matrix._replace(input_scale=_STATIC_INPUT_SCALE)
        return matrix

    def load(self, source: TensorSource, shard: ModuleShard, target: Matrix) -> None:
        assert not isinstance(target, Tensor)
        size = len(shard.rows.kept), len(shard.columns.kept)
        weights = target.scales.new_empty(size, dtype=torch.bfloat16)
        source.fill(f"{shard.module}.weight", weights, (shard.rows, shard.columns))
        jitter = self._draw(source, "weight_scale", shard, weights.device) * _SCALE_SPREAD
        scales = jitter.exp_() * DUMMY_WEIGHT_STD
        groups = torch.arange(size[1], device=weights.device) // target.group
        if isinstance(target, ScaledMatrix):
            _round_scaled(weights, scales, groups, target)
            return
        if target.column_groups is not None:  # every module gets the same order, so that they can be fused
            order = torch.randperm(shard.columns.length, generator=torch.Generator().manual_seed(0))
            groups = target.column_groups.copy_(order[shard.columns.slice] // target.group)
        if target.zero_points is not None:
            offsets = self._draw(source, "weight_zero_point", shard, weights.device).mul_(0.7).clamp_(-2, 2)
            target.zero_points.copy_(offsets.round_() + _middle_code(target))
        _round_packed(weights, _store_scales(scales * _UNIT_SCALES[target.kind], target), groups, target)

    def load_dequantized(self, source: TensorSource, shard: ModuleShard, target: Tensor) -> None:
        source.fill(f"{shard.module}.weight", target, (shard.rows, shard.columns))

    def _draw(self, source: TensorSource, name: str, shard: ModuleShard, device: torch.device) -> Tensor:
        """Returns a standard normal value for this rank's [groups, rows]. A block's rows share one."""
        whole = torch.empty(shard.rows.length, self.stored.num_groups(shard.columns), device=device)
        source.fill(f"{shard.module}.{name}", whole, [ShardRange.whole(length) for length in whole.shape])
        if isinstance(self.stored, ScaledFormat):
            height = self.stored.block_rows
            whole = whole[::height].repeat_interleave(height, 0)[: len(whole)]
        return self.stored.select_groups(whole, shard, device) / DUMMY_WEIGHT_STD


def _middle_code(matrix: PackedMatrix) -> int:
    return 8 if matrix.kind == "int4" else 128


def _round_scaled(weights: Tensor, scales: Tensor, groups: Tensor, target: ScaledMatrix) -> None:
    is_fp8 = target.values.dtype == FP8
    target.scales.copy_(scales * _UNIT_SCALES["fp8" if is_fp8 else "int8"])
    for chunk in row_chunks(weights):
        rows, divisors = weights[chunk], target.scales.T[chunk][:, groups]
        target.values[chunk] = (
            to_fp8(rows, divisors) if is_fp8 else (rows / divisors).round_().clamp_(-127, 127)
        )


def _store_scales(scales: Tensor, target: PackedMatrix) -> Tensor:
    """Rounds [groups, rows] to the type of the target's scales, and returns what they then stand for."""
    if target.scales.dtype == torch.uint8:
        exponents = scales.log2().round_()
        target.scales.copy_(exponents + _E8M0_BIAS)
        return exponents.exp2_()
    global_scale = 1.0
    if target.output_scales is not None:
        global_scale = DUMMY_WEIGHT_STD * _UNIT_SCALES["fp4"] / _NVFP4_GROUP_SCALE
        target.output_scales.fill_(global_scale)
    return target.scales.copy_(scales / global_scale).float() * global_scale


def _round_packed(weights: Tensor, scales: Tensor, groups: Tensor, target: PackedMatrix) -> None:
    for chunk in row_chunks(weights):
        values, middle = weights[chunk] / scales.T[chunk][:, groups], _middle_code(target)
        if target.kind == "fp4":
            magnitudes = torch.bucketize(values.abs(), values.new_tensor(_E2M1_MIDPOINTS), out_int32=True)
            codes = magnitudes.to(torch.uint8).add_(values < 0, alpha=8)
        else:
            values += middle if target.zero_points is None else target.zero_points.T[chunk][:, groups]
            codes = values.round_().clamp_(0, 2 * middle - 1).to(torch.uint8)
        target.codes[chunk] = codes if target.kind == "int8" else pack_nibbles(codes)
