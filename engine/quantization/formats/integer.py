"""Weight-only integer formats: AWQ, GPTQ and those of compressed-tensors. They load into a `PackedMatrix`.

All of them define a weight as `(code - zero point) * scale`. They differ in their tensors' names, and in the
dimension along which they pack codes into int32 words.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ....common.errors import SetupError
from ...kernels.interface import PackedMatrix
from ...layers.parameter import ShardRange, TensorSource
from ..matrices import as_bytes, pack_nibbles, unpack_words
from .base import FLOAT_DTYPES, Empty, ModuleShard, StoredFormat, require_whole_bytes

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs
_ONE_IN_EVERY_FIELD = {4: 0x11111111, 8: 0x01010101}  # by the number of bits in a field of an int32 word


@dataclass(frozen=True)
class IntegerFormat(StoredFormat[PackedMatrix]):
    """What the integer formats share. A subclass reads the codes, the scales and the zero points.

    With activation order, a `g_idx` tensor gives each column's group. A rank's columns then come from all
    groups, so the rank keeps the scales of all of them.
    """

    bits: int
    is_symmetric: bool  # whether every zero point is the middle code, so that none is kept
    has_act_order: bool = False

    g_idx_name: ClassVar[str] = "g_idx"
    zero_points_name: ClassVar[str] = "qzeros"

    @property
    def description(self) -> str:
        traits = [f"groups of {self.group}" if self.group else "channel scales"]
        traits += ["symmetric" if self.is_symmetric else "zero points"]
        traits += ["activation order"] if self.has_act_order else []
        return f"int{self.bits} ({', '.join(traits)})"

    @property
    def weight_dtype(self) -> str:
        return "I32"

    def local_group(self, columns: ShardRange) -> int:
        return self.group if self.group and self.has_act_order else super().local_group(columns)

    def local_groups(self, columns: ShardRange) -> list[int]:
        return list(range(self.num_groups(columns))) if self.has_act_order else super().local_groups(columns)

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> PackedMatrix:
        if self.bits == 4:
            require_whole_bytes(columns)
        by_group, width = (len(self.local_groups(columns)), num_rows), len(columns.kept)
        return PackedMatrix(
            "int4" if self.bits == 4 else "int8",
            empty((num_rows, width * self.bits // 8), dtype=torch.uint8),
            empty(by_group),
            self.local_group(columns),
            zero_points=None if self.is_symmetric else empty(by_group, dtype=torch.uint8),
            column_groups=empty((width,), dtype=torch.int32) if self.has_act_order else None,
        )

    def load(self, source: TensorSource, shard: ModuleShard, target: PackedMatrix) -> None:
        device = target.codes.device
        target.codes.copy_(self._read_codes(source, shard, device))
        self.load_group_scales(*self._view_scales(source, shard), shard, target.scales)
        name = f"{shard.module}.{self.zero_points_name}"
        if target.zero_points is not None or source.dtype_of(name):
            zero_points = self.select_groups(self._read_zero_points(source, name, shard), shard, device)
            if target.zero_points is not None:
                target.zero_points.copy_(zero_points)
            elif not self._are_symmetric(zero_points):
                raise SetupError(
                    f"{name!r} holds zero points other than {1 << self.bits - 1}, but the checkpoint's "
                    "configuration says that its weights are symmetric"
                )
        self._load_column_groups(source, shard, target.column_groups)

    def column_order(self, source: TensorSource, module: str) -> bytes:
        name = f"{module}.{self.g_idx_name}"
        if not (self.has_act_order and source.dtype_of(name)):
            return b""
        return source.read(name).long().numpy().tobytes()

    @abstractmethod
    def _read_codes(self, source: TensorSource, shard: ModuleShard, device: torch.device) -> Tensor:
        """Returns this rank's `PackedMatrix.codes`."""

    @abstractmethod
    def _view_scales(self, source: TensorSource, shard: ModuleShard) -> tuple[str, Tensor]:
        """Returns the name of the scales' tensor, and all of the scales as [rows, groups]."""

    @abstractmethod
    def _read_zero_points(self, source: TensorSource, name: str, shard: ModuleShard) -> Tensor:
        """Returns all of the zero points, as uint8 [rows, groups]."""

    def _are_symmetric(self, zero_points: Tensor) -> bool:
        return bool((zero_points == 1 << self.bits - 1).all())

    def _num_words(self, num_codes: int) -> int:
        return -(-num_codes * self.bits // 32)

    def _select_codes(self, words: Tensor, shard: ModuleShard, device: torch.device) -> Tensor:
        """Returns this rank's bytes of [rows, words], where a word holds consecutive inputs of one row."""
        columns = shard.columns.kept
        start, stop = columns.start * self.bits // 8, columns.stop * self.bits // 8  # in bytes
        part = words[shard.rows.slice][:, start // 4 : -(-stop // 4)]
        return as_bytes(part.to(device))[:, start % 4 :][:, : stop - start]

    def _load_column_groups(self, source: TensorSource, shard: ModuleShard, target: Tensor | None) -> None:
        """Loads `g_idx`. Without activation order, it only checks that the groups are consecutive."""
        name, columns = f"{shard.module}.{self.g_idx_name}", shard.columns
        if target is None and not source.dtype_of(name):
            return
        g_idx = source.view(name, (columns.length,), torch.int32, torch.int64)
        count = self.num_groups(columns)
        if len(outside := g_idx[(g_idx < 0) | (g_idx >= count)]):
            raise SetupError(f"{name!r} names group {int(outside[0])}, and the matrix has {count} groups")
        if target is not None:
            target.copy_(g_idx[columns.slice])
        elif (g_idx != torch.arange(columns.length) // (self.group or columns.length)).any():
            raise SetupError(
                f"{name!r} reorders the groups, but the checkpoint's configuration states no activation order"
            )


@dataclass(frozen=True)
class GptqFormat(IntegerFormat):
    """`qweight` is [words of inputs, outputs], `scales` is [groups, outputs], and `qzeros` packs outputs."""

    is_v1: bool = True  # whether 1 was subtracted from every zero point

    weight_name = "qweight"

    @property
    def description(self) -> str:
        return f"{'gptq' if self.is_v1 else 'gptq_v2'} {super().description}"

    def _read_codes(self, source: TensorSource, shard: ModuleShard, device: torch.device) -> Tensor:
        shape = self._num_words(shard.columns.length), shard.rows.length
        return self._select_codes(source.view(f"{shard.module}.qweight", shape, torch.int32).T, shard, device)

    def _view_scales(self, source: TensorSource, shard: ModuleShard) -> tuple[str, Tensor]:
        name, shape = f"{shard.module}.scales", (self.num_groups(shard.columns), shard.rows.length)
        return name, source.view(name, shape, *FLOAT_DTYPES).T

    def _read_zero_points(self, source: TensorSource, name: str, shard: ModuleShard) -> Tensor:
        shape = self.num_groups(shard.columns), self._num_words(shard.rows.length)
        words = source.view(name, shape, torch.int32)
        if self.is_v1:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next
            words = words + _ONE_IN_EVERY_FIELD[self.bits]
        return self._unpack_outputs(words).T[: shard.rows.length]

    def _are_symmetric(self, zero_points: Tensor) -> bool:
        """Also accepts the middle code in the other version's convention.

        vLLM never reads a symmetric checkpoint's zero points, so a publisher may not notice that mistake.
        """
        other_version = zero_points - 1 if self.is_v1 else zero_points + 1
        return super()._are_symmetric(zero_points) or super()._are_symmetric(other_version)

    def _unpack_outputs(self, words: Tensor) -> Tensor:
        return unpack_words(words, self.bits)


@dataclass(frozen=True)
class AwqFormat(GptqFormat):
    """AWQ's "gemm" layout. It is GPTQ's, except that `qweight` packs outputs too, in a permuted order."""

    is_v1: bool = False

    @property
    def description(self) -> str:
        return f"awq {super(GptqFormat, self).description}"

    def _read_codes(self, source: TensorSource, shard: ModuleShard, device: torch.device) -> Tensor:
        module, rows, columns, _ = shard
        shape = columns.length, self._num_words(rows.length)
        words = source.view(f"{module}.qweight", shape, torch.int32)[columns.slice]
        kept = rows.slice
        if isinstance(kept, slice):  # only the words that hold these outputs need unpacking
            words = words[:, kept.start // 8 : self._num_words(kept.stop)]
            kept = slice(kept.start % 8, kept.start % 8 + len(rows.kept))
        return pack_nibbles(self._unpack_outputs(words.to(device)).T[kept])

    def _unpack_outputs(self, words: Tensor) -> Tensor:
        return torch.unflatten(unpack_words(words, 4), -1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2)


@dataclass(frozen=True)
class PackQuantizedFormat(IntegerFormat):
    """compressed-tensors' "pack-quantized": `weight_packed` is [outputs, words of inputs].

    `weight_scale` is [outputs, groups], or a single scale, and `weight_zero_point` packs outputs.
    """

    weight_name = "weight_packed"
    g_idx_name = "weight_g_idx"
    zero_points_name = "weight_zero_point"

    def _read_codes(self, source: TensorSource, shard: ModuleShard, device: torch.device) -> Tensor:
        shape = shard.rows.length, self._num_words(shard.columns.length)
        words = source.view(f"{shard.module}.weight_packed", shape, torch.int32)
        return self._select_codes(words, shard, device)

    def _view_scales(self, source: TensorSource, shard: ModuleShard) -> tuple[str, Tensor]:
        name = f"{shard.module}.weight_scale"
        return name, self._view_by_group(source, name, shard, *FLOAT_DTYPES)

    def _read_zero_points(self, source: TensorSource, name: str, shard: ModuleShard) -> Tensor:
        if source.dtype_of(name) == "I8":  # older releases, and per-tensor zero points, are not packed
            return self._to_codes(self._view_by_group(source, name, shard, torch.int8), name)
        shape = self._num_words(shard.rows.length), self.num_groups(shard.columns)
        return unpack_words(source.view(name, shape, torch.int32).T, self.bits).T[: shard.rows.length]

    def _view_by_group(
        self, source: TensorSource, name: str, shard: ModuleShard, *dtypes: torch.dtype
    ) -> Tensor:
        """Returns a tensor as [rows, groups]. A format without groups may store a single value."""
        shape = shard.rows.length, self.num_groups(shard.columns)
        if not self.group and (stored := source.read(name)).numel() == 1:
            return source.view(name, stored.shape, *dtypes).reshape(1, 1).expand(shape)
        return source.view(name, shape, *dtypes)

    def _to_codes(self, signed: Tensor, name: str) -> Tensor:
        """Adds the middle code to int8 values."""
        codes = signed.view(torch.uint8) + (1 << self.bits - 1)
        if self.bits == 4 and (codes > 15).any():
            raise SetupError(f"{name!r} holds values that do not fit in 4 bits")
        return codes


@dataclass(frozen=True)
class IntQuantizedFormat(PackQuantizedFormat):
    """compressed-tensors' "int-quantized" without INT8 activations: `weight` has an int8 for each weight."""

    weight_name = "weight"

    @property
    def weight_dtype(self) -> str:
        return "I8"

    def _read_codes(self, source: TensorSource, shard: ModuleShard, device: torch.device) -> Tensor:
        name, rows, columns = f"{shard.module}.weight", shard.rows, shard.columns
        signed = source.view(name, (rows.length, columns.length), torch.int8)[rows.slice][:, columns.slice]
        codes = self._to_codes(signed.to(device), name)
        return pack_nibbles(codes) if self.bits == 4 else codes
