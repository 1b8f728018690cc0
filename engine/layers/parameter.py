"""Named parameters: which slice of a checkpoint tensor a rank keeps, where it goes, and how it is loaded.

Every layer has a table of these, keyed by the tensor's name in the checkpoint. `Layer.load_weights` fills it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ...common.errors import SetupError

UNQUANTIZED_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
WEIGHT_NAMES = ("weight", "qweight", "weight_packed")  # what the formats call the weights of a module
DUMMY_WEIGHT_STD = 0.02


class ShardRange(NamedTuple):
    """The slice of one tensor dimension that a rank keeps."""

    length: int  # of the whole dimension
    kept: range

    @classmethod
    def whole(cls, length: int) -> Self:
        return cls(length, range(length))

    @classmethod
    def part(cls, length: int, index: int, parts: int) -> Self:
        """Returns slice `index` of a dimension that is split into `parts` nearly equal slices."""
        return cls(length, range(length * index // parts, length * (index + 1) // parts))

    @property
    def slice(self) -> slice:
        return slice(self.kept.start, self.kept.stop)

    @property
    def indices(self) -> Sequence[int]:
        return self.kept


class ScatteredRange(ShardRange):
    """A selection of several ranges of a dimension, in any order. `kept` gives only their total length."""

    _indices: list[int]

    @classmethod
    def of(cls, length: int, ranges: Sequence[Sequence[int]]) -> Self:
        selection = cls(length, range(sum(map(len, ranges))))
        selection._indices = list(chain(*ranges))
        return selection

    @property
    def slice(self) -> Any:
        """The list of the selected indices, which indexes a tensor as a slice does."""
        return self._indices

    @property
    def indices(self) -> Sequence[int]:
        return self._indices


class TensorSource(ABC):
    """Supplies tensors by their Hugging Face names, and checks them against what config.json implies."""

    has_stored_tensors = True  # if False, `fill` draws random values and `read` finds nothing

    @abstractmethod
    def dtype_of(self, name: str) -> str | None:
        """Returns a tensor's safetensors dtype, such as "BF16", or None if no such tensor is stored."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Returns a whole tensor as a view of its mapped file. A missing tensor is a `SetupError`."""

    def stored_name(self, name: str) -> str:
        """Returns the name by which an error should refer to a tensor."""
        return name

    def has_matrix(self, module: str) -> bool:
        """Whether the weights of this module are stored, in any format."""
        return any(self.dtype_of(f"{module}.{name}") for name in WEIGHT_NAMES)

    def view(self, name: str, shape: Sequence[int], *dtypes: torch.dtype) -> Tensor:
        """Returns a whole tensor, which must have this shape and one of these types."""
        tensor = self.read(name)
        if tensor.dtype not in dtypes:
            stored, *expected = (str(dtype).removeprefix("torch.") for dtype in (tensor.dtype, *dtypes))
            raise SetupError(
                f"{self.stored_name(name)!r} is stored as {stored}, and no stated quantisation can read "
                f"that; it should be {' or '.join(expected)}"
            )
        if list(tensor.shape) != list(shape):
            raise SetupError(
                f"{self.stored_name(name)!r} is {list(tensor.shape)}, and config.json implies {list(shape)}"
            )
        return tensor

    def fill(self, name: str, target: Tensor, shards: Sequence[ShardRange]) -> None:
        """Copies a slice of an unquantised tensor into `target`. `shards` has one range a dimension."""
        whole = self.view(name, [shard.length for shard in shards], *UNQUANTIZED_DTYPES.values())
        part = whole[tuple(shard.slice for shard in shards)]
        if part.dim() == 2 and part.stride(0) < part.stride(1):  # a GPU transposes far faster than the CPU
            part = part.T.to(target.device).T
        target.copy_(part)

    def read_scales(self, *names: str) -> tuple[str, Tensor] | None:
        """Returns the name of the first of these tensors that exists, and its values as CPU float32."""
        if (name := next(filter(self.dtype_of, names), None)) is None:
            return None
        require_finite(name, stored := self.read(name))
        return name, stored.to(torch.float32, copy=True)


class WeightSource(TensorSource):
    """The weights of a whole model. `loader/checkpoint.py` has the two implementations."""

    @abstractmethod
    def tied_module(self, embedding: str, lm_head: str) -> str | None:
        """Returns the one of two modules whose matrix serves as both, or None if their matrices differ."""

    @abstractmethod
    def digest(self) -> str:
        """Returns a digest of the weights, which workers compare as part of their fingerprints."""


def require_finite(name: str, scales: Tensor) -> None:
    if not (scales.is_floating_point() and scales.float().isfinite().all()):
        raise SetupError(f"{name!r} must hold finite floating-point numbers")


def copy_shard(checkpoint: WeightSource, name: str, parameter: "Parameter") -> None:
    """The default weight loader, which copies this rank's slice as it is."""
    checkpoint.fill(name, parameter.data, parameter.shards)


WeightLoader = Callable[[WeightSource, str, "Parameter"], None]
Transform = Callable[[Tensor], object]


class Parameter(NamedTuple):
    """The destination of one checkpoint tensor on one rank. Loading writes `data` in place."""

    data: Tensor  # often a view, such as the k_proj rows of the fused QKV matrix
    shards: tuple[ShardRange, ...]  # this rank's slice of each dimension of the checkpoint tensor
    loader: WeightLoader = copy_shard
    transform: Transform | None = None  # changes `data` in place after the loader has run

    def load(self, checkpoint: WeightSource, name: str) -> None:
        self.loader(checkpoint, name, self)
        if self.transform:
            self.transform(self.data)


Parameters = dict[str, Parameter]  # by the tensor's name in the checkpoint


class MatrixShard(NamedTuple):
    """A rank's slice of a linear layer's matrix. A fused layer stacks the rows of several modules."""

    rows: dict[str, ShardRange]  # by module name, such as `model.layers.0.self_attn.q_proj`
    columns: ShardRange

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(shard.kept) for shard in self.rows.values()), len(self.columns.kept)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def split(self, fused: Tensor, dim: int = 0) -> dict[str, Tensor]:
        """Returns each module's view of a tensor whose dimension `dim` runs over the stacked rows."""
        views = torch.split(fused, [len(shard.kept) for shard in self.rows.values()], dim)
        return dict(zip(self.rows, views, strict=True))

    def weight_parameters(
        self, fused: Tensor, loader: WeightLoader, transform: Transform | None = None
    ) -> Parameters:
        """Returns the parameters that load each module's weight into its rows of `fused`."""
        return {
            f"{module}.weight": Parameter(view, (self.rows[module], self.columns), loader, transform)
            for module, view in self.split(fused).items()
        }


class ExpertShard(NamedTuple):
    """A rank's slice of the routed experts of one MoE layer."""

    prefix: str  # the gate projection of expert 3 is the module `{prefix}.3.{names[0]}`
    names: tuple[str, str, str]  # of the gate, up and down projections
    experts: ShardRange
    intermediate: ShardRange
    hidden: ShardRange
    is_interleaved: bool = False  # whether the checkpoint has gpt-oss's layout; see `StackedExperts`
