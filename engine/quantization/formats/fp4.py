"""The FP4 (E2M1) formats, MXFP4 and NVFP4. They load into a `PackedMatrix`, and so run as W4A16."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ....common.errors import SetupError
from ...kernels.interface import FP8, PackedMatrix
from ...layers.parameter import ShardRange, TensorSource
from .base import Empty, ModuleShard, StoredFormat, require_whole_bytes

_E8M0_NAN = 255


@dataclass(frozen=True)
class Fp4Format(StoredFormat[PackedMatrix]):
    """The weights are uint8 [outputs, inputs / 2], and `weight_scale` is [outputs, groups]."""

    weight_name = "weight_packed"
    scale_dtype: ClassVar[torch.dtype]

    @property
    def weight_dtype(self) -> str:
        return "U8"

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> PackedMatrix:
        require_whole_bytes(columns)
        codes = empty((num_rows, len(columns.kept) // 2), dtype=torch.uint8)
        scales = empty((len(self.local_groups(columns)), num_rows), dtype=self.scale_dtype)
        return PackedMatrix("fp4", codes, scales, self.local_group(columns))

    def _load_codes(self, source: TensorSource, shard: ModuleShard, target: Tensor) -> None:
        module, rows, columns, _ = shard
        codes = source.view(f"{module}.{self.weight_name}", (rows.length, columns.length // 2), torch.uint8)
        target.copy_(codes[rows.slice][:, columns.kept.start // 2 : columns.kept.stop // 2])

    def _view_scales(self, source: TensorSource, shard: ModuleShard) -> tuple[str, Tensor]:
        name, shape = f"{shard.module}.weight_scale", (shard.rows.length, self.num_groups(shard.columns))
        return source.stored_name(name), source.view(name, shape, self.scale_dtype)


@dataclass(frozen=True)
class Mxfp4Format(Fp4Format):
    """MXFP4 has a power of two (E8M0) as the scale of each group of 32 inputs."""

    group: int | None = 32

    scale_dtype = torch.uint8

    @property
    def description(self) -> str:
        return "mxfp4"

    def load(self, source: TensorSource, shard: ModuleShard, target: PackedMatrix) -> None:
        self._load_codes(source, shard, target.codes)
        name, exponents = self._view_scales(source, shard)
        target.scales.copy_(self.select_groups(exponents, shard, target.scales.device))
        if (target.scales == _E8M0_NAN).any():
            raise SetupError(f"{name!r} holds the exponent {_E8M0_NAN}, which stands for NaN")


@dataclass(frozen=True)
class Nvfp4Format(Fp4Format):
    """NVFP4 has an FP8 scale for each group of 16 inputs, and a float32 scale for the whole module.

    This class reads compressed-tensors' layout, in which the weights are divided by that global scale.
    """

    group: int | None = 16

    scale_dtype = FP8

    @property
    def description(self) -> str:
        return "nvfp4"

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> PackedMatrix:
        output_scales = empty((num_rows,), dtype=torch.float32)
        return super().allocate(empty, num_rows, columns)._replace(output_scales=output_scales)

    def load(self, source: TensorSource, shard: ModuleShard, target: PackedMatrix) -> None:
        assert target.output_scales is not None
        self._load_codes(source, shard, target.codes)
        self.load_group_scales(*self._view_scales(source, shard), shard, target.scales)
        target.output_scales.fill_(self._read_global_scale(source, shard.module))

    def _read_global_scale(self, source: TensorSource, module: str) -> float:
        name = f"{module}.weight_global_scale"
        if (divisor := _read_scalar(source, name)) <= 0:
            raise SetupError(f"{name!r} must be positive, not {divisor}")
        return 1 / divisor


@dataclass(frozen=True)
class ModelOptNvfp4Format(Nvfp4Format):
    """NVFP4 in ModelOpt's layout, in which the weights are multiplied by the global scale."""

    weight_name = "weight"

    def _read_global_scale(self, source: TensorSource, module: str) -> float:
        if source.dtype_of(smoothing := f"{module}.pre_quant_scale"):
            raise SetupError(
                f"{smoothing!r} rescales a layer's input (NVFP4 with AWQ), which is not supported"
            )
        return _read_scalar(source, f"{module}.weight_scale_2")


def _read_scalar(source: TensorSource, name: str) -> float:
    if (found := source.read_scales(name)) is None:
        raise SetupError(f"the checkpoint has no tensor {name!r} for its NVFP4 matrix")
    if (count := found[1].numel()) != 1:
        raise SetupError(f"{name!r} holds {count} scales, and should hold 1")
    return float(found[1])
