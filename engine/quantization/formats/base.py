"""The interface of weight formats, the format of unquantised weights, and what formats with scales share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ....common.errors import SetupError
from ...layers.parameter import UNQUANTIZED_DTYPES, ShardRange, TensorSource, require_finite
from ..matrices import Matrix, dequantize_into

Empty = Callable[..., Tensor]  # allocates a tensor from its sizes and an optional `dtype`
_Matrix = TypeVar("_Matrix", bound=Matrix)


class ModuleShard(NamedTuple):
    """A rank's slice of the matrix of one module, such as `model.layers.0.self_attn.q_proj`."""

    module: str
    rows: ShardRange
    columns: ShardRange
    dtype: torch.dtype  # in which the rank would keep the matrix if it were not quantised


@dataclass(frozen=True)
class WeightFormat(ABC, Generic[_Matrix]):
    """How a checkpoint stores the matrix of one module. Modules with equal formats can share one GEMM."""

    weight_name: ClassVar[str] = "weight"  # of the tensor that holds the weights, after the module's name

    @property
    def has_static_input_scale(self) -> bool:
        return False

    @abstractmethod
    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> _Matrix:
        """Returns an uninitialised matrix in the kernels' layout, for a rank that keeps these columns."""

    @abstractmethod
    def load(self, source: TensorSource, shard: ModuleShard, target: _Matrix) -> None:
        """Fills `target`, which is a view of what `allocate` returned, from the tensors of one module."""

    def column_order(self, source: TensorSource, module: str) -> bytes:
        """Identifies the assignment of columns to groups, on which the modules of one GEMM must agree."""
        return b""

    def load_dequantized(self, source: TensorSource, shard: ModuleShard, target: Tensor) -> None:
        """Fills an unquantised matrix with the weights that one module's tensors stand for."""
        empty = partial(target.new_empty, dtype=torch.float32)
        matrix = self.allocate(empty, len(target), shard.columns)
        self.load(source, shard, matrix)
        dequantize_into(target, matrix)


@dataclass(frozen=True)
class UnquantizedFormat(WeightFormat[Tensor]):
    """Weights of 16 or 32 bits, which are kept in the model's dtype."""

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> Tensor:
        return empty((num_rows, len(columns.kept)))

    def load(self, source: TensorSource, shard: ModuleShard, target: Tensor) -> None:
        source.fill(f"{shard.module}.weight", target, (shard.rows, shard.columns))

    def load_dequantized(self, source: TensorSource, shard: ModuleShard, target: Tensor) -> None:
        self.load(source, shard, target)


UNQUANTIZED_FORMAT = UnquantizedFormat()


@dataclass(frozen=True)
class StoredFormat(WeightFormat[_Matrix]):
    """A quantised format of published checkpoints.

    A rank's first column may lie inside a group. Its groups then become smaller and repeat the stored scales,
    so that no weight is quantised again. With groups of 128, a rank that starts at column 448 gets groups
    of 64.
    """

    group: int | None  # the number of input columns that share a scale; None means a whole row

    @property
    @abstractmethod
    def description(self) -> str:
        """The words for this format in the log and in the fingerprint."""

    @property
    @abstractmethod
    def weight_dtype(self) -> str:
        """The safetensors dtype of the tensor that holds the weights."""

    def num_groups(self, columns: ShardRange) -> int:
        """Returns the number of groups in a whole row of the stored matrix."""
        return -(-columns.length // (self.group or columns.length))

    def local_group(self, columns: ShardRange) -> int:
        """Returns the number of input columns that share a scale on this rank."""
        return math.gcd(self.group, columns.kept.start) if self.group else len(columns.kept)

    def local_groups(self, columns: ShardRange) -> list[int]:
        """Returns the index of the stored group for each of this rank's groups."""
        starts = columns.kept[:: self.local_group(columns)]
        return [start // (self.group or columns.length) for start in starts]

    def select_groups(self, by_group: Tensor, shard: ModuleShard, device: torch.device) -> Tensor:
        """Maps a stored [rows, groups] tensor to this rank's [groups, rows], on the device."""
        groups = self.local_groups(shard.columns)
        first, last = groups[0], groups[-1]
        part = by_group[shard.rows.slice][:, first : last + 1].to(device).T
        if len(part) == len(groups):
            return part
        # torch cannot index FP8 tensors on every device, but it can index their bytes.
        indexable = part.view(torch.uint8) if part.itemsize == 1 else part
        return indexable[[group - first for group in groups]].view(part.dtype)

    def load_group_scales(self, name: str, by_group: Tensor, shard: ModuleShard, target: Tensor) -> None:
        """Copies this rank's part of the floating-point scales `by_group`, which are [rows, groups]."""
        target.copy_(self.select_groups(by_group, shard, target.device))
        require_finite(name, target)


AnyFormat = WeightFormat[Any]
FLOAT_DTYPES = tuple(UNQUANTIZED_DTYPES.values())


def require_whole_bytes(columns: ShardRange) -> None:
    """Refuses a slice of a 4-bit matrix that would start or end in the middle of a byte."""
    if columns.kept.start % 2 or len(columns.kept) % 2:
        raise SetupError(
            f"4-bit weights need an even number of inputs on every rank, and a layer with {columns.length} "
            f"inputs leaves this rank {len(columns.kept)}; use another --tp-size"
        )
