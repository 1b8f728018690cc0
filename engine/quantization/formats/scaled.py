"""FP8 (E4M3) and INT8 weights with tensor, channel or block scales, which load into a `ScaledMatrix`."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ....common.errors import SetupError
from ...kernels.interface import FP8, ScaledMatrix
from ...layers.parameter import ShardRange, TensorSource
from .base import Empty, ModuleShard, StoredFormat

# "dynamic" and "static" are W8A8, with a scale for each token or from the checkpoint. "unrounded" is W8A16.
# The fingerprint contains these words.
Activations = Literal["dynamic", "static", "unrounded"]


@dataclass(frozen=True)
class ScaledFormat(StoredFormat[ScaledMatrix]):
    """`weight` has one byte for each weight, and the shape of `weight_scale` says what a scale covers.

    Every row gets its own copy of its scales, so modules can be fused and sharded without being requantised.
    """

    activations: Activations
    block_rows: int = 1  # the number of rows that share the scales of a block, whose width is `group`
    dtype: torch.dtype = FP8

    @property
    def description(self) -> str:
        blocks = f", {self.block_rows}x{self.group} blocks" if self.group else ""
        return f"{'fp8' if self.dtype == FP8 else 'int8'} as stored ({self.activations} activations{blocks})"

    @property
    def weight_dtype(self) -> str:
        return "F8_E4M3" if self.dtype == FP8 else "I8"

    @property
    def has_static_input_scale(self) -> bool:
        return self.activations == "static"

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> ScaledMatrix:
        values = empty((num_rows, len(columns.kept)), dtype=self.dtype)
        scales = empty((len(self.local_groups(columns)), num_rows), dtype=torch.float32)
        return ScaledMatrix(values, scales, self.local_group(columns), self.activations != "unrounded", None)

    def load(self, source: TensorSource, shard: ModuleShard, target: ScaledMatrix) -> None:
        module, rows, columns, _ = shard
        stored = source.view(f"{module}.weight", (rows.length, columns.length), self.dtype)
        target.values.copy_(stored[rows.slice][:, columns.slice])
        if source.dtype_of(name := f"{module}.weight_zero_point") and source.read(name).float().any():
            raise SetupError(
                f"{name!r} is not zero, but the checkpoint's configuration states symmetric weights"
            )
        target.scales.copy_(self._read_scales(source, shard, target.scales.device))

    def _read_scales(self, source: TensorSource, shard: ModuleShard, device: torch.device) -> Tensor:
        """Expands per-tensor, per-channel or block scales to [groups, rows] for this rank's slice."""
        name, rows, columns = f"{shard.module}.weight_scale", shard.rows, shard.columns
        found = source.read_scales(name, f"{name}_inv")  # despite its name, the second is a factor too
        if found is None:
            raise SetupError(f"the checkpoint has no tensor {name!r} for its 8-bit matrix")
        name, stored = found
        blocks = [(self.block_rows, self.group)] if self.group else []
        for height, width in (*blocks, (rows.length, columns.length), (1, columns.length)):
            grid = -(-rows.length // height), -(-columns.length // width)
            if [n for n in stored.shape if n != 1] == [n for n in grid if n != 1]:
                by_block = stored.reshape(grid).to(device).expand(-1, self.num_groups(columns))
                by_row = by_block.repeat_interleave(height, 0)[: rows.length]
                return self.select_groups(by_row, shard, device)
        raise SetupError(
            f"{name!r} is {list(stored.shape)}, which is not a per-tensor, per-channel or block scale "
            f"for a matrix of {[rows.length, columns.length]}"
        )


def fp8_format(activations: Activations, block: tuple[int, int] | None = None) -> ScaledFormat:
    """Returns the FP8 format with blocks of these rows and columns, or with tensor or channel scales."""
    return ScaledFormat(block[1], activations, block[0]) if block else ScaledFormat(None, activations)
