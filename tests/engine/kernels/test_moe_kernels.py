"""Tests the MoE kernels against their reference kernels."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES, assert_close, random, widened
from twostroke.engine.kernels.interface import ExpertActivation, ExpertWeights, MoeSpec, Routing
from twostroke.engine.kernels.moe.layer import TritonMoe
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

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
    router_weight = (random(routing.num_experts, hidden) / hidden**0.5).to(dtype)
    spec = MoeSpec(routing, router_weight, dtype, correction_bias=bias)
    return (
        random(tokens, hidden, dtype=dtype),
        spec,
        ExpertWeights(own.start, gate_up.to(dtype), down.to(dtype)),
    )


def expected_output(x, spec, experts, shared=None):
    x, experts, shared = widened(x, experts, shared)
    return TorchKernels().moe(spec._replace(dtype=torch.float32), experts).forward(x, shared)


def check(x, spec, experts, shared=None, tuned=False):
    output = TritonMoe(TritonKernels(DEVICE, x.dtype), spec, experts, tuned).forward(x, shared)
    assert_close(output, expected_output(x, spec, experts, shared))
    return output


def favouring(spec, experts):
    """Returns `spec` with a router that sends every token to these experts."""
    logit_bias = torch.zeros(spec.routing.num_experts, device=DEVICE)
    logit_bias[experts] = 9
    return spec._replace(logit_bias=logit_bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_fused_moe_with_each_kind_of_routing(dtype, routing):
    check(*expert_case(routing, 5, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "tuned"), [(1, True), (37, False), (70, True)])
def test_one_ranks_experts_with_several_tiles_and_a_shared_expert(dtype, tokens, tuned):
    x, spec, experts = expert_case(Routing(6, 2), tokens, dtype, own=range(2, 5))
    check(x, favouring(spec, [3]), experts, random(*x.shape, dtype=dtype), tuned)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [("gelu",), ("clamped_swiglu", 1.702, 0.7)], ids=lambda each: each[0])
def test_experts_with_biases_scales_and_another_activation(dtype, activation):
    x, spec, experts = expert_case(Routing(6, 2, renormalize=True), 5, dtype, own=range(2, 5))
    experts = experts._replace(gate_up_bias=random(3, 80, dtype=dtype), down_bias=random(3, 72, dtype=dtype))
    check(
        x,
        spec._replace(activation=ExpertActivation(*activation), expert_scales=random(6)),
        experts,
        tuned=True,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_experts", [5, 0], ids=["first rank", "another rank"])
def test_zero_experts_return_their_input_on_one_rank(dtype, zero_experts):
    x, spec, experts = expert_case(Routing(11, 3, scale=6.0), 5, dtype, own=range(3, 6))
    spec = spec._replace(correction_bias=random(11) / 50, zero_experts=zero_experts)
    check(x, spec, experts)
    output = check(x, favouring(spec._replace(correction_bias=None), [8, 9, 10]), experts)
    assert ((output / 6 - x * bool(zero_experts)).abs() <= x.abs() / 50).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("routing", "zero_experts"),
    [(Routing(384, 8, True, True, 2.827), 0), (Routing(768, 12, scale=6.0), 256)],
    ids=["Kimi K2", "LongCat-Flash"],
)
def test_routing_among_hundreds_of_experts(routing, zero_experts):
    x, spec, experts = expert_case(routing, 33, torch.bfloat16, own=range(routing.num_experts - zero_experts))
    check(x, spec._replace(zero_experts=zero_experts), experts, tuned=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["softmax", "groups by two, with a bias"])
def test_a_nan_token_stays_nan_and_affects_no_other_token(name):
    x, spec, experts = expert_case(ROUTINGS[name], 4, torch.float32)
    expected = expected_output(x, spec, experts)
    x[1], x[2] = torch.nan, torch.inf
    output = TritonKernels(DEVICE, x.dtype).moe(spec, experts).forward(x)
    assert output[1:3].isnan().all()
    assert_close(output[::3], expected[::3])
