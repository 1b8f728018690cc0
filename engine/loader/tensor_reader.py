"""Reads one rank's tensors onto its device: in the model's type, or as FP8 with their scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.interface import FP8, Fp8Matrix
from ..kernels.reference.fp8 import dequantised, to_fp8
from ..models.sharding import Matrix, Sharding
from ..quantization.config import Fp8Scheme
from .checkpoint import HEAD, ShardRange, Weights

_ROWS_AT_ONCE = 1024  # that are widened to be quantised


@dataclass(frozen=True)
class TensorReader:
    weights: Weights
    dtype: torch.dtype
    device: torch.device
    scheme: Fp8Scheme | None
    on_tensor: Callable[[], None] = lambda: None  # called before each tensor is read

    def stacked(self, rows: dict[str, ShardRange], suffix: str, *columns: ShardRange) -> Tensor:
        """This rank's parts of the named tensors, one below the other."""
        whole, parts = self._empty(rows, columns, self.dtype)
        for (name, cut), part in zip(rows.items(), parts, strict=True):
            self.weights.fill(f"{name}.{suffix}", part, (cut, *columns))
        return whole

    def matrix(self, matrix: Matrix, is_head: bool) -> Tensor | Fp8Matrix:
        (rows, columns), scheme = matrix, self.scheme
        if scheme and scheme.at_load:
            return self._quantised(matrix, is_head)
        if not scheme or not any(map(self.weights.is_fp8, rows)):
            return self.stacked(rows, "weight", columns)
        if all(map(self.weights.is_fp8, rows)):
            return self._stored(matrix, scheme)
        return self.unquantised(matrix)

    def unquantised(self, matrix: Matrix) -> Tensor:
        """In the model's type, however its parts are stored."""
        own = replace(self, scheme=None) if self.scheme and self.scheme.at_load else self
        parts = (own.matrix(Matrix({name: cut}, matrix.columns), False) for name, cut in matrix.rows.items())
        return torch.cat([dequantised(p).to(self.dtype) if isinstance(p, Fp8Matrix) else p for p in parts])

    def kv_scales(self, attention: str, heads: ShardRange) -> Tensor:
        """[key or value, this rank's KV heads]. They are 1 unless the checkpoint was calibrated."""
        scales = torch.ones(2, heads.length)
        for row, n in zip(scales, "kv", strict=True):
            names = (f"{attention}.{name}" for name in (f"{n}_scale", f"{n}_proj.{n}_scale", "kv_scale"))
            if (found := self._input_scales(*names, counts=(1, heads.length))) is not None:
                row.copy_(found)
        return scales[:, heads.kept.start : heads.kept.stop].contiguous().to(self.device)

    def _empty(
        self, rows: dict[str, ShardRange], columns: tuple[ShardRange, ...], dtype: torch.dtype
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        self.on_tensor()
        heights, widths = ([len(cut.kept) for cut in cuts] for cuts in (rows.values(), columns))
        whole = torch.empty(sum(heights), *widths, dtype=dtype, device=self.device)
        return whole, torch.split(whole, heights)

    def _stored(self, matrix: Matrix, scheme: Fp8Scheme) -> Fp8Matrix:
        """Every row gets scales of its own, so parts are stacked and cut without being rounded again."""
        rows, columns = matrix
        values, parts = self._empty(rows, (columns,), FP8)
        group, scales = _group(columns, scheme), []
        for (name, cut), part in zip(rows.items(), parts, strict=True):
            self.weights.fill(f"{name}.weight", part, (cut, columns))
            scales.append(self._weight_scales(name, cut, columns, group, scheme.block))
        fixed = self._fixed_scale(rows) if scheme.inputs == "static" else None
        return Fp8Matrix(
            values, torch.cat(scales, 1).to(self.device), group, scheme.inputs != "unrounded", fixed
        )

    def _quantised(self, matrix: Matrix, is_head: bool) -> Fp8Matrix:
        """A row's scale is that of the whole row, so the weights are the same on any number of ranks.

        A head's error goes straight into the logits. As int8, with unrounded inputs, it has far less of it.
        """
        rows, columns = matrix
        values, _ = self._empty(rows, (columns,), torch.int8 if is_head else FP8)
        wide, scales = self.stacked(rows, "weight", ShardRange.whole(columns.length)), []
        for some, part in zip(*(torch.split(each, _ROWS_AT_ONCE) for each in (wide, values)), strict=True):
            own = some[:, columns.kept.start : columns.kept.stop]
            if is_head:
                scale = some.abs().amax(1, keepdim=True).float().clamp(min=2.0**-100) / 127
                part.copy_((own / scale).round())
            else:
                scale = least_error_scales(some)
                part.copy_(to_fp8(own, scale))
            scales.append(scale)
        return Fp8Matrix(values, torch.cat(scales).view(1, -1), len(columns.kept), not is_head, None)

    def _weight_scales(
        self, name: str, rows: ShardRange, columns: ShardRange, group: int, block: tuple[int, int] | None
    ) -> Tensor:
        # Despite its name, the second is multiplied by too.
        found = self.weights.scales(f"{name}.weight_scale", f"{name}.weight_scale_inv")
        if found is None:
            raise SetupError(f"the checkpoint has no tensor '{name}.weight_scale' for its FP8 matrix")
        label, stored = found
        for height, width in filter(None, (block, (rows.length, columns.length), (1, columns.length))):
            grid = -(-rows.length // height), -(-columns.length // width)
            if [n for n in stored.shape if n != 1] == [n for n in grid if n != 1]:
                own_rows = torch.arange(rows.kept.start, rows.kept.stop) // height
                own_columns = torch.arange(columns.kept.start, columns.kept.stop, group) // width
                return stored.reshape(grid)[own_rows[None, :], own_columns[:, None]]
        raise SetupError(
            f"{label!r} is {list(stored.shape)}, which is no scale for each tensor, row or stated block "
            f"of a matrix of {[rows.length, columns.length]}"
        )

    def _fixed_scale(self, rows: dict[str, ShardRange]) -> float | None:
        """Stacked parts share their input, and the largest of their scales saturates the least."""
        found = [self._input_scales(f"{name}.input_scale", f"{name}.activation_scale") for name in rows]
        return max((float(scale) for scale in found if scale is not None), default=None)

    def _input_scales(self, *names: str, counts: tuple[int, ...] = (1,)) -> Tensor | None:
        """Scales that values are divided by, under the first of these names that the checkpoint has."""
        if (found := self.weights.scales(*names)) is None:
            return None
        name, scales = found
        if scales.numel() not in counts:
            raise SetupError(f"{name!r} holds {scales.numel()} scales, and should hold {counts[-1]}")
        if not (scales > 0).all():
            raise SetupError(f"{name!r} must be positive, not {float(scales.min())}")
        return scales.flatten()


def least_error_scales(rows: Tensor) -> Tensor:
    """[rows, 1]: of 128 scales across an octave, the one that rounds each row with the least squared error.

    A weight's error depends on its mantissa, and doubles with its exponent. So a histogram of a row's bf16
    mantissas scores every scale at once. Its sums are of integers that float64 holds exactly, so every device
    chooses alike. For that, weights over ten octaves below the largest count as if they were only ten.
    """
    bits = rows.bfloat16().abs().view(torch.int16)
    exponents = bits >> 7
    top = exponents.amax(1, keepdim=True).clamp_(min=27)  # a row of zeros needs a scale too
    shares = 1 << 2 * (exponents - top + 10).clamp_(min=0).int()
    histogram = rows.new_zeros(len(rows), 128, dtype=torch.float64)
    histogram.scatter_add_(1, (bits & 127).long(), shares.double())
    mantissas = torch.arange(128.0, 256.0, device=rows.device)
    weights = 16 * mantissas[:, None]  # which makes their errors whole
    errors = to_fp8(weights, mantissas).float() * mantissas - weights  # [weight, scale]
    best = (histogram @ errors.double().square()).argmin(1, keepdim=True)
    return ((top - 7).int() << 23 | best.int() << 16).view(torch.float32)  # values stay within 256


def _group(columns: ShardRange, scheme: Fp8Scheme) -> int:
    """How many columns share a scale. A cut inside a block makes them fewer."""
    return math.gcd(scheme.block[1], columns.kept.start) if scheme.block else len(columns.kept)


def weight_bytes(
    sharding: Sharding, dtype: torch.dtype, scheme: Fp8Scheme | None, weights: Callable[[], Weights]
) -> int:
    """What a rank's matrices take. Only an FP8 checkpoint has to be fetched and opened for that."""
    config, head = sharding.config, Matrix({HEAD: sharding.vocabulary}, sharding.hidden)
    size_bytes = config.vocab_size * config.hidden_size * dtype.itemsize if sharding.has_embedding else 0
    if mixture := config.traits.mixture:  # every rank has the routers, in float32
        routers = sum(index in sharding.layers for index in mixture.layers)
        size_bytes += routers * mixture.routing.num_experts * config.hidden_size * 4
    for matrix, may_be_fp8 in (*([(head, True)] if sharding.has_head else []), *sharding.matrices()):
        height, width = matrix.shape
        if scheme and may_be_fp8 and (scheme.at_load or all(map(weights().is_fp8, matrix.rows))):
            size_bytes += height * (width + 4 * -(-width // _group(matrix.columns, scheme)))
        elif matrix is not head or not (config.tied_embeddings and sharding.has_embedding):
            size_bytes += height * width * dtype.itemsize
    return size_bytes
