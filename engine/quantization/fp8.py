"""FP8 (E4M3) weights for linear layers, and the scales of an FP8 KV cache.

`Fp8Config` serves a checkpoint that is already FP8. `OnlineFp8Config` quantises a 16- or 32-bit checkpoint
while it loads, for `--quantization fp8`. Routed experts, routers and MLA's `kv_b_proj` have no FP8 kernel,
so those of an FP8 checkpoint are dequantised while they load.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.interface import FP8, ScaledMatrix
from ..kernels.reference.scaled import dequantised, to_fp8
from ..layers.parameter import MatrixShard, Parameter, Parameters, ShardRange, WeightSource, copy_shard
from .base import LinearMethod, QuantConfig, WeightContext

# "dynamic" and "static" are W8A8, with a scale for each token or from the checkpoint. "unrounded" is W8A16.
# The fingerprint contains these words.
Activations = Literal["dynamic", "static", "unrounded"]
_SAFETENSORS_FP8 = "F8_E4M3"
_QUANTIZE_CHUNK_ROWS = 1024  # bounds the float32 scratch memory of online quantisation


@dataclass(frozen=True)
class Fp8Config(QuantConfig):
    """The format of an FP8 checkpoint. Each matrix's stored dtype says whether that matrix is quantised."""

    activations: Activations
    block: tuple[int, int] | None = None  # rows and columns; None means per-tensor or per-channel scales

    @property
    def name(self) -> str:
        blocks = f", {self.block[0]}x{self.block[1]} blocks" if self.block else ""
        return f"fp8 as stored ({self.activations} activations{blocks})"

    def linear_method(self, ctx: WeightContext, matrix: MatrixShard, is_lm_head: bool) -> LinearMethod:
        """Returns a layer's method.

        A fused layer stays in FP8 only if all of its modules are stored in FP8.
        """
        if all(ctx.checkpoint.dtype_of(f"{module}.weight") == _SAFETENSORS_FP8 for module in matrix.rows):
            return Fp8LinearMethod(ctx, matrix, self)
        return super().linear_method(ctx, matrix, is_lm_head)

    def load_dequantized(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        if checkpoint.dtype_of(name) != _SAFETENSORS_FP8:
            copy_shard(checkpoint, name, parameter)
            return
        values = torch.empty_like(parameter.data, dtype=FP8)
        checkpoint.fill(name, values, parameter.shards)
        scales = self.read_weight_scales(checkpoint, f"{name}_scale", *parameter.shards).to(values.device)
        matrix = ScaledMatrix(values, scales, self.group_size(parameter.shards[1]), False, None)
        parameter.data.copy_(dequantised(matrix))

    def group_size(self, columns: ShardRange) -> int:
        """Returns how many input columns share a scale. A shard that starts inside a block has fewer."""
        return math.gcd(self.block[1], columns.kept.start) if self.block else len(columns.kept)

    def read_weight_scales(
        self, checkpoint: WeightSource, name: str, rows: ShardRange, columns: ShardRange
    ) -> Tensor:
        """Expands per-tensor, per-channel or block scales to [column groups, rows] for this rank's slice.

        Since every row gets its own scales, modules can be fused and sharded without being requantised.
        """
        found = checkpoint.read_scales(name, f"{name}_inv")  # despite its name, the second is a factor too
        if found is None:
            raise SetupError(f"the checkpoint has no tensor {name!r} for its FP8 matrix")
        stored_name, stored = found
        for height, width in filter(None, (self.block, (rows.length, columns.length), (1, columns.length))):
            grid = -(-rows.length // height), -(-columns.length // width)
            if [n for n in stored.shape if n != 1] == [n for n in grid if n != 1]:
                grid_rows = torch.arange(rows.length)[rows.slice] // height
                groups = torch.arange(columns.kept.start, columns.kept.stop, self.group_size(columns))
                return stored.reshape(grid)[grid_rows[None, :], (groups // width)[:, None]]
        raise SetupError(
            f"{stored_name!r} is {list(stored.shape)}, which is not a per-tensor, per-channel or block scale "
            f"for a matrix of {[rows.length, columns.length]}"
        )


class OnlineFp8Config(QuantConfig):
    """Quantises every linear layer while it loads, with per-channel scales and dynamic activation scales."""

    @property
    def name(self) -> str:
        return "fp8"

    def linear_method(self, ctx: WeightContext, matrix: MatrixShard, is_lm_head: bool) -> LinearMethod:
        if is_lm_head:
            return OnlineInt8LinearMethod(ctx, matrix, Fp8Config("unrounded"))
        return OnlineFp8LinearMethod(ctx, matrix, Fp8Config("dynamic"))


ONLINE_FP8 = OnlineFp8Config()


class Fp8LinearMethod(LinearMethod):
    """Loads an FP8 matrix with its weight scales, and with its activation scale if that is static."""

    _value_dtype = FP8

    def __init__(self, ctx: WeightContext, matrix: MatrixShard, config: Fp8Config) -> None:
        super().__init__(ctx, matrix)
        self._config, self._group_size = config, config.group_size(matrix.columns)
        self._num_groups = -(-matrix.shape[1] // self._group_size)

    def create(self) -> Parameters:
        matrix = self._shard
        self.values = self._ctx.empty(*matrix.shape, dtype=self._value_dtype)
        self.scales = self._ctx.empty(self._num_groups, matrix.shape[0], dtype=torch.float32)
        self.input_scales = torch.zeros(len(matrix.rows))  # one for each module; 0 if it has none
        return matrix.weight_parameters(self.values, self.load) | self._scale_parameters()

    def load(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        copy_shard(checkpoint, name, parameter)

    def finish(self, bias: Tensor | None) -> None:
        # Fused modules share their input, and the largest of their scales saturates the least.
        input_scale = float(self.input_scales.max()) or None
        is_w8a8 = self._config.activations != "unrounded"
        matrix = ScaledMatrix(self.values, self.scales, self._group_size, is_w8a8, input_scale)
        self.kernel = self._ctx.kernels.scaled_linear(matrix, bias, self._ctx.dtype)
        if self.kernel.is_repacked:
            del self.values, self.scales

    def size_bytes(self) -> int:
        rows, columns = self._shard.shape
        return rows * (columns + self._num_groups * torch.float32.itemsize)

    def _scale_parameters(self) -> Parameters:
        parameters = {}
        for position, (module, scales) in enumerate(self._shard.split(self.scales, dim=1).items()):
            shards = self._shard.rows[module], self._shard.columns
            parameters[f"{module}.weight_scale"] = Parameter(scales, shards, self._load_weight_scales)
            if self._config.activations == "static":
                input_scale = self.input_scales[position : position + 1]
                parameters[f"{module}.input_scale"] = Parameter(input_scale, (), _load_input_scale)
        return parameters

    def _load_weight_scales(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        parameter.data.copy_(self._config.read_weight_scales(checkpoint, name, *parameter.shards))


class OnlineFp8LinearMethod(Fp8LinearMethod):
    """Quantises a 16- or 32-bit matrix to FP8 while it loads."""

    def load(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """Reads one weight tensor and quantises this rank's slice of it.

        Each scale comes from the whole row, so that the weights do not depend on the TP size.
        """
        rows, columns = parameter.shards
        whole_rows = self._ctx.empty(len(rows.kept), columns.length)
        checkpoint.fill(name, whole_rows, (rows, ShardRange.whole(columns.length)))
        scales = self._shard.split(self.scales[0, :, None])[name.removesuffix(".weight")]
        for start in range(0, len(whole_rows), _QUANTIZE_CHUNK_ROWS):
            chunk = slice(start, start + _QUANTIZE_CHUNK_ROWS)
            parameter.data[chunk], scales[chunk] = self._quantize(whole_rows[chunk], columns.slice)

    def _quantize(self, rows: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
        """Returns the values of the given columns, and the scales, [rows, 1]."""
        scales = least_error_scales(rows)
        return to_fp8(rows[:, columns], scales), scales

    def _scale_parameters(self) -> Parameters:
        return {}  # `load` computes the scales


class OnlineInt8LinearMethod(OnlineFp8LinearMethod):
    """Quantises the LM head to INT8, which the FP8 kernel also runs, with unquantised activations.

    The head's error goes straight into the logits, and is far smaller this way than with FP8 W8A8.
    """

    _value_dtype = torch.int8

    def _quantize(self, rows: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
        scales = rows.abs().amax(1, keepdim=True).float().clamp(min=2.0**-100) / 127
        return (rows[:, columns] / scales).round(), scales


def least_error_scales(rows: Tensor) -> Tensor:
    """Returns [rows, 1]: for each row, the FP8 scale with the least squared error among 128 candidates.

    The candidates span a factor of two. A weight's rounding error depends on its mantissa and doubles with
    its exponent, so one histogram of a row's bf16 mantissas scores all candidates at once. The sums are of
    integers that float64 holds exactly, so every device picks the same scale. To keep them exact, a weight
    that is more than 2**10 times smaller than the row's largest counts as if it were only that much smaller.
    """
    bits = rows.bfloat16().abs().view(torch.int16)
    exponents = bits >> 7
    top = exponents.amax(1, keepdim=True).clamp_(min=27)  # a row of zeros needs a scale too
    error_weights = 1 << 2 * (exponents - top + 10).clamp_(min=0).int()
    histogram = rows.new_zeros(len(rows), 128, dtype=torch.float64)
    histogram.scatter_add_(1, (bits & 127).long(), error_weights.double())
    mantissas = torch.arange(128.0, 256.0, device=rows.device)
    weights = 16 * mantissas[:, None]  # this factor makes their rounding errors integers
    errors = to_fp8(weights, mantissas).float() * mantissas - weights  # [weight, scale]
    best = (histogram @ errors.double().square()).argmin(1, keepdim=True)
    return ((top - 7).int() << 23 | best.int() << 16).view(torch.float32)  # the values stay within 256


def kv_scale_parameters(attention: str, scales: Tensor, kv_heads: ShardRange) -> Parameters:
    """Returns the parameters that fill `scales`, [key or value, local KV heads], for one attention module."""
    return {
        f"{attention}.{name}": Parameter(row, (kv_heads,), _load_kv_scale)
        for name, row in zip(("k_scale", "v_scale"), scales, strict=True)
    }


def _load_kv_scale(checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
    """Reads a K or V scale under any of its published names.

    The scale is 1 if the checkpoint was not calibrated.
    """
    (attention, _, scale), (kv_heads,) = name.rpartition("."), parameter.shards
    names = name, f"{attention}.{scale[0]}_proj.{scale}", f"{attention}.kv_scale"
    scales = _read_activation_scales(checkpoint, names, kv_heads.length, default=1.0)
    parameter.data.copy_(scales[kv_heads.slice])


def _load_input_scale(checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
    names = name, name.replace(".input_scale", ".activation_scale")
    parameter.data.copy_(_read_activation_scales(checkpoint, names, 1, default=0.0))


def _read_activation_scales(
    checkpoint: WeightSource, names: tuple[str, ...], count: int, default: float
) -> Tensor:
    """Returns `count` scales from the first of these tensors that exists. A single scale is repeated."""
    if (found := checkpoint.read_scales(*names)) is None:
        return torch.full((count,), default)
    name, scales = found
    if scales.numel() not in (1, count):
        raise SetupError(f"{name!r} holds {scales.numel()} scales, and should hold {count}")
    if not (scales > 0).all():
        raise SetupError(f"{name!r} must be positive, not {float(scales.min())}")
    return scales.flatten().expand(count)
