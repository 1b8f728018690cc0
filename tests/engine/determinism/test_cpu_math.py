"""Exact arithmetic is accurate, and depends neither on the order of a sum nor on the place of a value."""

import pytest
import torch

from twostroke.engine.kernels.invariant.cpu_attention import exact_attention
from twostroke.engine.kernels.invariant.cpu_math import EXACT_ARITHMETIC, SlicedRows, round_rows
from twostroke.engine.kernels.reference.arithmetic import TORCH_ARITHMETIC


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spread(*shape):
    """Returns float32 values of either sign, with magnitudes over six orders."""
    return torch.randn(shape) * 10 ** (torch.rand(shape) * 6 - 4)


FUNCTIONS = {
    "exp": lambda math, x: math.exp(x.clamp(-80, 80)),
    "log": lambda math, x: math.log(x.abs()),
    "log1p": lambda math, x: math.log1p(-x.abs().clamp(2**-30, 0.75)),
    "sigmoid": lambda math, x: math.sigmoid(x),
    "silu": lambda math, x: math.silu(x),
    "gelu": lambda math, x: math.gelu(x),
    "soft_cap": lambda math, x: math.soft_cap(x.clone(), 30.0),
    "cos_sin": lambda math, x: math.cos_sin(x * 4096),
    "mean": lambda math, x: math.mean(x.abs()),
    "softmax": lambda math, x: math.softmax(x),
    "log_softmax": lambda math, x: math.log_softmax(x),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_is_as_accurate_as_float32_and_gives_a_row_the_same_bits_alone(function):
    x = spread(40, 77)
    x[0, 0] = 0
    result, expected = function(EXACT_ARITHMETIC, x), function(TORCH_ARITHMETIC, x.double())
    torch.testing.assert_close(result.double(), expected.double(), rtol=3e-7, atol=3e-7)
    assert torch.equal(torch.cat([function(EXACT_ARITHMETIC, row) for row in x.split(1)]), result)


@pytest.mark.parametrize("bits", [19, 26])
@pytest.mark.parametrize("k", [63, 28_672])
def test_a_gemm_gives_the_same_float64_bits_in_any_order_of_summation(bits, k):
    """The second row's products are all near their bound and of one sign, which is the largest sum."""
    x, weight, order = spread(3, k), spread(5, k), torch.randperm(k)
    x[1], weight[1] = 2 - torch.rand(2, k) / 1000

    def product(x, weight):
        return SlicedRows(x, bits, bits, k).linear(round_rows(weight, bits))

    assert torch.equal(product(x, weight), product(x[:, order], weight[:, order]))
    scale = x.abs().amax(1, keepdim=True) * weight.abs().amax(1) * k**0.5
    assert ((product(x, weight) - x.double() @ weight.double().T).abs() <= scale * 2.0 ** (2 - bits)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(bad):
    x, weight = spread(3, 50), spread(4, 50)
    x[1, 7] = bad
    assert EXACT_ARITHMETIC.linear(x, weight).isfinite().tolist() == [[row != 1] * 4 for row in range(3)]


def test_attention_is_accurate_and_ignores_keys_that_a_query_does_not_see():
    queries, keys, values = torch.randn(3, 2, 300, 24)
    values[:, 200:] *= 1e6
    visible = torch.ones(300, 300, dtype=torch.bool).tril()
    result = exact_attention(queries, keys, values, visible, 0.2)[:, :200]
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, scale=0.2)
    torch.testing.assert_close(result, expected[:, :200])
    for end in (1, 17, 200):
        own = queries[:, end - 1 : end], keys[:, :end], values[:, :end], visible[end - 1, :end]
        assert torch.equal(exact_attention(*own, 0.2), result[:, end - 1 : end])
