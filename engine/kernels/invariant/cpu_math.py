"""Sums and transcendental functions for the CPU, whose bits follow from their inputs alone.

The CPU kernels of deterministic mode are built on them. A BLAS library picks its order of summation by the
shapes, the threads and the CPU. PyTorch computes a function such as `sigmoid` with one formula in whole SIMD
vectors, and with another in a tensor's last few elements. This module depends on neither choice:

- A sum is exact, so its order does not matter. Each row is first rounded to a multiple of one power of two,
  which is coarse enough for every partial sum to fit float64's 53 bits. This is the Ozaki scheme.
- A function is a fixed sequence of float64 additions, multiplications and divisions. Each of them is a
  separate PyTorch operation, so no compiler can fuse two of them.

The results are as accurate as PyTorch's own in float32.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference.arithmetic import Arithmetic

_FLOAT64_BITS = 53
_EXPONENT_MASK, _EXPONENT_BIAS = 0x7FF << 52, 1023
_MAX_EXP_INPUT = 700.0  # the exponential of this, and its reciprocal, are normal float64 numbers
_LN_2, _GELU_FACTOR = 0.6931471805599453, 2 * math.sqrt(2 / math.pi)
# A quarter turn in two parts. The first has 26 bits, so that its product with a count of turns is exact.
_QUARTER_TURN = 1.5707963109016418, 1.5893254773528196e-08
_CACHED_VALUES = 2**16  # a long sequence of operations runs on pieces of this size, which stay in the cache


def row_bounds(x: Tensor) -> Tensor:
    """Returns, for each row of float64 `x`, the lowest power of two above all of its magnitudes, [..., 1]."""
    largest = x.abs().amax(-1, keepdim=True).clamp_(min=2.0**-200)
    return largest.view(torch.int64).bitwise_and_(_EXPONENT_MASK).view(torch.float64).mul_(2)


def round_to_bits(x: Tensor, bounds: Tensor, bits: int) -> Tensor:
    """Rounds float64 `x` to multiples of `bounds / 2**bits`, by adding a large number and subtracting it."""
    large = bounds * (1.5 * 2.0 ** (_FLOAT64_BITS - 1 - bits))
    return (x + large).sub_(large)


def significant_bits(dtype: torch.dtype) -> int:
    """Returns how many bits below a row's bound a GEMM's operands keep.

    Even a value that is 256 times smaller than its row's largest keeps all of its bits in bfloat16.
    """
    return 26 if dtype == torch.float32 else 19


def round_rows(x: Tensor, bits: int) -> Tensor:
    """Returns `x` in float64, with each row rounded to `bits` bits below its bound."""
    wide = x.double()
    return round_to_bits(wide, row_bounds(wide), bits)


class SlicedRows:
    """The left operand of an exact GEMM, [..., rows, k], cut into slices with few bits each.

    The right operand's rows must have `weight_bits` bits, as `round_rows` leaves them. The slices together
    have at least `bits` bits. They depend on `max_k`, a limit for k, so zeros at the end of k change nothing.
    """

    def __init__(self, x: Tensor, bits: int, weight_bits: int, max_k: int) -> None:
        slice_bits = _FLOAT64_BITS - weight_bits - max_k.bit_length()
        rest = x.double()
        bounds = row_bounds(rest)
        slices = [round_to_bits(rest, bounds, slice_bits)]
        for kept in range(slice_bits, bits, slice_bits):
            rest = rest - slices[-1]
            slices.append(round_to_bits(rest, bounds, kept + slice_bits))
        self._count, self._slices = len(slices), torch.cat(slices, -2)

    def linear(self, weight: Tensor) -> Tensor:
        """Multiplies by float64 [..., n, k], and returns float64 [..., rows, n]."""
        products = torch.unflatten(self._slices @ weight.mT, -2, (self._count, -1)).unbind(-3)
        # The sum starts from +0, because the sign of a product that is zero may depend on the order.
        total = products[0] + 0.0
        for product in products[1:]:
            total += product
        return total


def exact_sum(x: Tensor, max_length: int) -> Tensor:
    """Sums the last dimension to float64 [..., 1]. As in `SlicedRows`, `max_length` bounds that dimension."""
    return round_rows(x, _FLOAT64_BITS - 2 - max_length.bit_length()).sum(-1, keepdim=True)


def exp(x: Tensor) -> Tensor:
    """Returns the exponential of float64 `x`, with a relative error under 1e-8. It is never 0 or infinite."""
    x = x.clamp(-_MAX_EXP_INPUT, _MAX_EXP_INPUT)
    doublings = (x * (1 / _LN_2)).round_()
    rest = x.sub_(doublings * _LN_2)
    square = rest * rest
    even, odd = (square * 12).add_(120), square.add_(60).mul_(rest)  # of the Padé approximant of order 3
    power = doublings.add_(_EXPONENT_BIAS).long().bitwise_left_shift_(52).view(torch.float64)
    return (even + odd).div_(even.sub_(odd)).mul_(power)


def log(x: Tensor) -> Tensor:
    """Returns the natural logarithm of float64 `x`, which is not negative, to a relative error under 1e-8."""
    exponent = torch.frexp(x * math.sqrt(2)).exponent.long() - 1
    mantissa = x / (exponent + _EXPONENT_BIAS).bitwise_left_shift_(52).view(torch.float64)  # 0.71 to 1.42
    ratio = (mantissa - 1).div_(mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)]).mul_(ratio)
    return series.add_(exponent.double().mul_(_LN_2)).masked_fill_(x == 0, -torch.inf)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Returns `cap * tanh(x / cap)` for float64 `x`."""
    grown = exp(x * (2 / cap))
    return (grown - 1).div_(grown + 1).mul_(cap)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total.add_(coefficient).mul_(x)
    return total.add_(coefficients[0])


def _cos_sin(angles: Tensor) -> Tensor:
    """Reduces float64 angles to an eighth of a turn around zero, where Taylor's series converge quickly."""
    turns = (angles * (2 / math.pi)).round_()
    rest = (angles - turns * _QUARTER_TURN[0]).sub_(turns * _QUARTER_TURN[1])
    square, quadrant = rest * rest, turns.long()
    cos = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    sin = _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]).mul_(rest)
    is_odd, sign = (quadrant & 1).bool(), 1 - (quadrant & 2)
    return torch.cat((torch.where(is_odd, -sin, cos) * sign, torch.where(is_odd, cos, sin) * sign), -1)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float64 to `dtype`. It goes through float32, as only some of PyTorch's own conversions do."""
    return x.float().to(dtype)


class ExactArithmetic(Arithmetic):
    """The `Arithmetic` of deterministic mode. Each method computes in float64, and rounds its result."""

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        bits = significant_bits(x.dtype)
        return narrowed(SlicedRows(x, bits, bits, x.shape[-1]).linear(round_rows(weight, bits)), x.dtype)

    def sum(self, x: Tensor) -> Tensor:
        return narrowed(exact_sum(x, x.shape[-1]), x.dtype)

    def mean(self, x: Tensor) -> Tensor:
        return narrowed(exact_sum(x, x.shape[-1]).mul_(1 / x.shape[-1]), x.dtype)

    def softmax(self, x: Tensor) -> Tensor:
        weights = exp(x.double() - x.amax(-1, keepdim=True))
        return narrowed(weights / exact_sum(weights, x.shape[-1]), x.dtype)

    def log_softmax(self, x: Tensor) -> Tensor:
        def of_rows(rows: Tensor) -> Tensor:
            shifted = rows.double() - rows.amax(-1, keepdim=True)
            return (shifted - log(exact_sum(exp(shifted), rows.shape[-1]))).float()

        return torch.cat([of_rows(rows) for rows in _in_pieces(x)])

    def exp(self, x: Tensor) -> Tensor:
        return narrowed(exp(x.double()), x.dtype)

    def log(self, x: Tensor) -> Tensor:
        return narrowed(log(x.double()), x.dtype)

    def log1p(self, x: Tensor) -> Tensor:
        return narrowed(log(x.double() + 1), x.dtype)

    def sigmoid(self, x: Tensor) -> Tensor:
        return narrowed(exp(-x.double()).add_(1).reciprocal_(), x.dtype)

    def silu(self, x: Tensor) -> Tensor:
        wide = x.double()
        return narrowed(wide / exp(-wide).add_(1), x.dtype)

    def gelu(self, x: Tensor) -> Tensor:
        wide = x.double()
        exponent = _polynomial(wide * wide, [-_GELU_FACTOR, -0.044715 * _GELU_FACTOR]).mul_(wide)
        return narrowed(wide / exp(exponent).add_(1), x.dtype)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        for rows in _in_pieces(x):
            rows.copy_(soft_cap(rows.double(), cap).float())
        return x

    def cos_sin(self, angles: Tensor) -> Tensor:
        return torch.cat([narrowed(_cos_sin(rows.double()), angles.dtype) for rows in _in_pieces(angles)])


def _in_pieces(x: Tensor) -> Sequence[Tensor]:
    """Splits [rows, width] into views of a few rows, which also bounds the memory of their float64 copies."""
    return torch.split(x, max(1, _CACHED_VALUES // x.shape[1]))


EXACT_ARITHMETIC = ExactArithmetic()
