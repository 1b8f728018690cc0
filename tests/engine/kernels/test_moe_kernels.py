"""Tests the MoE kernels against their reference kernels."""

import pytest
import torch

from support.gpu.kernel_cases import DTYPES, assert_close, random, widened
from twostroke.engine.kernels import fused_moe
from twostroke.engine.kernels.interface import ExpertActivation, ExpertWeights, Routing
from twostroke.engine.kernels.reference.backend import TorchKernels

ROUTINGS = {
    "softmax": Routing(8, 2),
    "normalised": Routing(40, 3, renormalize=True),
    "groups by their best": Routing(12, 3, False, False, 16.0, 4, 2),
    "groups by two, with a bias": Routing(12, 4, True, True, 2.5, 3, 2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def expert_case(routing, tokens, dtype, own=None, hidden=72, width=40):
    own = own or range(routing.num_experts)
    bias = random(routing.num_experts) / 4 if routing.sigmoid else None
    gate_up, down = random(len(own), 2 * width, hidden) / hidden**0.5, random(len(own), hidden, width) / width
    layer = ExpertWeights(routing, bias, own.start, gate_up.to(dtype), down.to(dtype))
    return random(tokens, hidden, dtype=dtype), random(tokens, routing.num_experts), layer


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_fused_moe_with_each_kind_of_routing(dtype, routing):
    x, logits, layer = expert_case(routing, 5, dtype)
    assert_close(
        fused_moe.forward(x, logits, layer, None, False),
        TorchKernels.fused_moe(*widened(x, logits, layer, None)),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "tuned"), [(1, True), (37, False), (70, True)])
def test_one_ranks_experts_with_several_tiles_and_a_shared_expert(dtype, tokens, tuned):
    x, logits, layer = expert_case(Routing(6, 2), tokens, dtype, own=range(2, 5))
    logits[:, 3] += 9
    shared = random(*x.shape, dtype=dtype)
    expected = TorchKernels.fused_moe(*widened(x, logits, layer, shared))
    assert_close(fused_moe.forward(x, logits, layer, shared, tuned), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [("gelu",), ("clamped_swiglu", 1.702, 0.7)], ids=lambda each: each[0])
def test_experts_with_biases_scales_and_another_activation(dtype, activation):
    x, logits, layer = expert_case(Routing(6, 2, renormalize=True), 5, dtype, own=range(2, 5))
    biases = {"gate_up_bias": random(3, 80, dtype=dtype), "down_bias": random(3, 72, dtype=dtype)}
    layer = layer._replace(activation=ExpertActivation(*activation), scales=random(6), **biases)
    expected = TorchKernels.fused_moe(*widened(x, logits, layer, None))
    assert_close(fused_moe.forward(x, logits, layer, None, True), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_experts", [5, 0], ids=["first rank", "another rank"])
def test_zero_experts_return_their_input_on_one_rank(dtype, zero_experts):
    x, logits, layer = expert_case(Routing(11, 3, scale=6.0), 5, dtype, own=range(3, 6))
    logits[0, -3:] += 9
    layer = layer._replace(bias=random(11) / 50, zero_experts=zero_experts)
    output = fused_moe.forward(x, logits, layer, None, False)
    assert_close(output, TorchKernels.fused_moe(*widened(x, logits, layer, None)))
    assert_close(output[0], x[0] * (6 * logits[0].softmax(0)[-3:].sum() if zero_experts else 0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("routing", "zero_experts"),
    [(Routing(384, 8, True, True, 2.827), 0), (Routing(768, 12, scale=6.0), 256)],
    ids=["Kimi K2", "LongCat-Flash"],
)
def test_routing_among_hundreds_of_experts(routing, zero_experts):
    x, logits, layer = expert_case(routing, 33, torch.bfloat16, own=range(routing.num_experts - zero_experts))
    layer = layer._replace(zero_experts=zero_experts)
    expected = TorchKernels.fused_moe(*widened(x, logits, layer, None))
    assert_close(fused_moe.forward(x, logits, layer, None, True), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["softmax", "groups by two, with a bias"])
def test_a_nan_token_stays_nan_and_affects_no_other_token(name):
    x, logits, layer = expert_case(ROUTINGS[name], 4, torch.float32)
    expected = TorchKernels.fused_moe(x, logits, layer, None)
    x[1:3], logits[1], logits[2] = torch.nan, torch.nan, torch.inf
    output = fused_moe.forward(x, logits, layer, None, False)
    assert output[1:3].isnan().all()
    assert_close(output[::3], expected[::3])
