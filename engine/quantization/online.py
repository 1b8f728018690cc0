"""`--quantization fp8`, which quantises a 16- or 32-bit checkpoint while it loads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import FP8, ScaledMatrix
from ..kernels.reference.scaled import to_fp8
from ..layers.parameter import ShardRange, TensorSource
from .base import QuantConfig
from .formats.base import AnyFormat, Empty, ModuleShard, WeightFormat
from .formats.scaled import ScaledFormat
from .matrices import row_chunks


@dataclass(frozen=True)
class OnlineFormat(WeightFormat[ScaledMatrix]):
    """Quantises an unquantised matrix to the format `result`, which has per-channel scales."""

    result: ScaledFormat

    def allocate(self, empty: Empty, num_rows: int, columns: ShardRange) -> ScaledMatrix:
        return self.result.allocate(empty, num_rows, columns)

    def load(self, source: TensorSource, shard: ModuleShard, target: ScaledMatrix) -> None:
        """Each scale comes from the whole row, so that the weights do not depend on the TP size."""
        module, rows, columns, dtype = shard
        whole_rows = target.scales.new_empty((len(rows.kept), columns.length), dtype=dtype)
        source.fill(f"{module}.weight", whole_rows, (rows, ShardRange.whole(columns.length)))
        self.quantise(whole_rows, columns, target)

    def quantise(self, whole_rows: Tensor, columns: ShardRange, target: ScaledMatrix) -> None:
        for chunk in row_chunks(whole_rows):
            weights = whole_rows[chunk]
            if self.result.dtype == FP8:
                scales = least_error_scales(weights)
                target.values[chunk] = to_fp8(weights[:, columns.slice], scales)
            else:
                scales = weights.abs().amax(1, keepdim=True).float().clamp(min=2.0**-100) / 127
                target.values[chunk] = (weights[:, columns.slice] / scales).round()
            target.scales[:, chunk] = scales.T


class OnlineFp8Config(QuantConfig):
    """Quantises linear layers and experts to FP8, with per-channel scales and dynamic activation scales.

    The LM head becomes INT8 with unquantised activations. Its error goes straight into the logits, and is far
    smaller this way than with FP8 W8A8.
    """

    @property
    def name(self) -> str:
        return "fp8"

    def format_of(self, source: TensorSource, module: str, is_lm_head: bool = False) -> AnyFormat:
        return _INT8_LM_HEAD if is_lm_head else _FP8


_FP8 = OnlineFormat(ScaledFormat(None, "dynamic"))
_INT8_LM_HEAD = OnlineFormat(ScaledFormat(None, "unrounded", dtype=torch.int8))
ONLINE_FP8 = OnlineFp8Config()


def int8_copy(weight: Tensor) -> ScaledMatrix:
    """Returns a loaded LM head's matrix in the format that `--quantization fp8` would give it."""
    columns = ShardRange.whole(weight.shape[1])

    def empty(shape: tuple[int, ...], dtype: torch.dtype = weight.dtype) -> Tensor:
        return weight.new_empty(shape, dtype=dtype)

    matrix = _INT8_LM_HEAD.allocate(empty, len(weight), columns)
    _INT8_LM_HEAD.quantise(weight, columns, matrix)
    return matrix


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
