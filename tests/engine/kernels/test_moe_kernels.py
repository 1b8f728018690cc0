"""Tests the MoE kernels against their reference kernels."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES, assert_close, random, row_errors, widened
from twostroke.engine.kernels.interface import (
    FP8,
    ExpertActivation,
    ExpertWeights,
    MoeSpec,
    Norm,
    Routing,
    ScaledMatrix,
    SharedExperts,
    TorchLinear,
)
from twostroke.engine.kernels.moe import routing as routing_kernels
from twostroke.engine.kernels.moe.grouped_gemm import tiling_for
from twostroke.engine.kernels.moe.layer import TritonMoe
from twostroke.engine.kernels.moe.top_k import TopKConstants
from twostroke.engine.kernels.reference import moe as reference
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

ROUTINGS = {
    "softmax": Routing(8, 2),
    "normalised": Routing(40, 3, renormalize=True),
    "groups by their best": Routing(12, 3, False, False, 16.0, 4, 2),
    "groups by two, with a bias": Routing(12, 4, True, True, 2.5, 3, 2),
}
SMALL = {"hidden": 24, "width": 8}  # the GEMVs have many programs, and the interpreter runs them one by one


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
    x, shared = widened(x, shared)
    experts = experts._make(each.float() if torch.is_tensor(each) else each for each in experts)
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
@pytest.mark.parametrize(
    ("tokens", "tuned"), [(20, False), *(pytest.param(n, True, marks=pytest.mark.gpu) for n in (20, 40, 70))]
)
def test_one_ranks_experts_with_several_tiles_and_a_shared_expert(dtype, tokens, tuned):
    x, spec, experts = expert_case(Routing(6, 2), tokens, dtype, own=range(2, 5))
    check(x, favouring(spec, [3]), experts, random(*x.shape, dtype=dtype), tuned)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [("gelu",), ("clamped_swiglu", 1.702, 0.7)], ids=lambda each: each[0])
@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_with_biases_scales_and_another_activation(dtype, activation, tokens):
    x, spec, experts = expert_case(Routing(6, 2, renormalize=True), tokens, dtype, own=range(2, 5), **SMALL)
    spec = favouring(spec, [4]) if tokens == 1 else spec
    experts = experts._replace(gate_up_bias=random(3, 16, dtype=dtype), down_bias=random(3, 24, dtype=dtype))
    check(
        x,
        spec._replace(activation=ExpertActivation(*activation), expert_scales=random(6)),
        experts,
        tuned=True,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "tuned"),
    [(1, False), (7, False), *(pytest.param(n, True, marks=pytest.mark.gpu) for n in (1, 90, 601))],
)
def test_experts_that_one_rank_has_chosen_run_on_another(dtype, tokens, tuned):
    routing, sizes = ROUTINGS["groups by two, with a bias"], {"hidden": 256, "width": 128} if tuned else SMALL
    x, spec, experts = expert_case(routing, tokens, dtype, own=range(3, 9), **sizes)
    kernels = TritonKernels(DEVICE, dtype)
    chosen = TritonMoe(kernels, spec, experts._replace(first=0), tuned).choose_experts(x)
    expected = TorchKernels().moe(spec, experts).choose_experts(x)
    agrees = (chosen.experts == expected.experts).all(1)
    assert (~agrees).sum() <= tokens // 500  # Among so many tokens, rounding may decide a near tie.
    torch.testing.assert_close(chosen.weights[agrees], expected.weights[agrees], atol=1e-4, rtol=1e-4)
    output = TritonMoe(kernels, spec, experts, tuned).forward_chosen(x, chosen)
    assert_close(output[agrees], expected_output(x, spec, experts)[agrees])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_experts", [5, 0], ids=["first rank", "another rank"])
def test_zero_experts_return_their_input_on_one_rank(dtype, zero_experts):
    x, spec, experts = expert_case(Routing(11, 3, scale=6.0), 5, dtype, own=range(3, 6), **SMALL)
    spec = spec._replace(correction_bias=random(11) / 50, zero_experts=zero_experts)
    check(x, spec, experts)
    check(x[:1], favouring(spec, [4, 9]), experts, x[1:2], tuned=True)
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("router_dtype", [None, torch.float32], ids=["router as the model", "float32 router"])
@pytest.mark.parametrize("few_tokens", [0, 512], ids=["blocks of tokens", "split-K"])
def test_the_router_lists_every_pair_under_its_expert(monkeypatch, dtype, router_dtype, few_tokens):
    monkeypatch.setattr(routing_kernels, "FEW_TOKENS", few_tokens)
    x, spec, _ = expert_case(Routing(20, 3, True, True, 2.5, 4, 2), 11, dtype, hidden=264, width=8)
    spec = spec._replace(router_weight=(random(20, 264) / 16).to(router_dtype or dtype))
    constants = TopKConstants.of(spec, 4, 13)
    tiling = routing_kernels.router_tiling(len(x), spec.router_weight, constants)
    lists, weights = routing_kernels.route(x, spec, constants, tiling)
    chosen, expected = reference.route(x.float() @ spec.router_weight.float().T, spec)
    assert_close(weights.pairs, expected * ((chosen >= 4) & (chosen < 17)))
    for expert, (count, pairs) in enumerate(zip(lists.counts, lists.pairs, strict=True), 4):
        assert sorted(pairs[:count].tolist()) == (chosen.flatten() == expert).nonzero()[:, 0].tolist()


def shared_experts(kernels, dtype, hidden, width, is_gated, is_plain):
    matrices = (random(2 * width, hidden) / hidden**0.5).to(dtype), (random(hidden, width) / width).to(dtype)
    gate_weight = (random(1, hidden) / hidden**0.5).to(dtype) if is_gated else None
    gemms = [TorchLinear(kernels, matrix, None) for matrix in matrices]
    return SharedExperts(*gemms, gate_weight, matrices if is_plain else None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "shared_width", "is_gated", "is_plain", "has_update", "add_residual"),
    [
        (1, 24, 8, 16, True, True, False, True),
        (1, 24, 8, 8, False, True, True, False),
        (1, 24, 8, 8, True, False, False, True),
        (3, 24, 8, 8, True, True, True, True),
        pytest.param(1, 2880, 1408, 2816, False, True, False, True, marks=pytest.mark.gpu),
        pytest.param(1, 7168, 264, 264, True, True, True, False, marks=pytest.mark.gpu),
        pytest.param(1, 896, 7176, 24, True, True, False, True, marks=pytest.mark.gpu),
        pytest.param(700, 896, 264, 24, True, True, True, True, marks=pytest.mark.gpu),
    ],
)
def test_the_layer_with_its_norm_shared_experts_and_residual(
    dtype, tokens, hidden, width, shared_width, is_gated, is_plain, has_update, add_residual
):
    residual, spec, experts = expert_case(Routing(5, 3), tokens, dtype, range(1, 5), hidden, width)
    spec, kernels = favouring(spec, [0, 2, 4]), TritonKernels(DEVICE, dtype)
    update = random(tokens, hidden, dtype=dtype) if has_update else None
    norm = Norm(1 + random(hidden, dtype=dtype) / 8, 1e-6)
    shared = shared_experts(kernels, dtype, hidden, shared_width, is_gated, is_plain)
    expected_residual = residual.clone()
    normed = kernels.add_norm(update, expected_residual, norm)
    expected = expected_output(normed, spec, experts, shared.forward(kernels, normed))

    output = TritonMoe(kernels, spec, experts, True).norm_forward(
        update, residual, norm, shared, add_residual
    )
    if add_residual:
        assert output is None
        assert_close(residual, expected_residual + expected)
    else:
        assert_close(output, expected)
        assert torch.equal(residual, expected_residual)


def scaled_stack(like, stored, group, quantizes_inputs, input_scale):
    """Returns random 8-bit experts with the shape and the magnitude of `like`."""
    experts, outputs, inputs = like.shape
    values = (random(*like.shape) * 30).clamp(-127, 127).to(stored)
    scales = (1 + random(experts, -(-inputs // (group or inputs)), outputs).abs()) * like.float().std() / 50
    return ScaledMatrix(values, scales, group or inputs, quantizes_inputs, input_scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("stored", "group", "quantizes_inputs", "input_scale"),
    [
        (FP8, 16, True, None),
        (FP8, None, True, 0.013),
        (torch.int8, None, True, None),
        (torch.int8, 16, False, None),
        pytest.param(FP8, 128, True, None, marks=pytest.mark.gpu),
        pytest.param(FP8, 128, False, None, marks=pytest.mark.gpu),
        pytest.param(FP8, None, True, None, marks=pytest.mark.gpu),
        pytest.param(torch.int8, 64, True, 0.03, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("tokens", [1, 3, *(pytest.param(n, marks=pytest.mark.gpu) for n in (25, 150))])
def test_fp8_and_int8_experts(monkeypatch, dtype, stored, group, quantizes_inputs, input_scale, tokens):
    sizes = {"hidden": 416, "width": 176} if DEVICE.type == "cuda" else SMALL
    x, spec, experts = expert_case(Routing(4, 2), tokens, dtype, range(1, 4), **sizes)
    gate_up, down = (
        scaled_stack(each, stored, group, quantizes_inputs, input_scale) for each in experts[1:3]
    )
    experts = experts._replace(gate_up=gate_up, down=down)
    output = TritonMoe(TritonKernels(DEVICE, dtype), spec, experts, True).forward(x)
    # The expected output is computed in float32, but its activations are quantised from the model's dtype.
    activate = reference._activate
    monkeypatch.setattr(reference, "_activate", lambda *arguments: activate(*arguments).to(dtype).float())
    errors = row_errors(output, expected_output(x, spec, experts))
    if DEVICE.type == "cuda" and quantizes_inputs:
        # A last bit of the first GEMM's output can move an activation to the next 8-bit step, which is up to
        # an eighth away. Skipping the quantisation would give a mean error of about 0.05.
        assert errors.mean() < 0.025 and errors.max() < 0.125
    else:
        assert errors.max() < (1e-5 if dtype == torch.float32 else 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9])
def test_float16_gives_the_same_bits_in_every_replay_of_a_cuda_graph(tokens):
    x, spec, experts = expert_case(Routing(40, 3, renormalize=True), tokens, torch.float16, None, 520, 136)
    moe, graph = TritonKernels(DEVICE, x.dtype).moe(spec, experts), torch.cuda.CUDAGraph()
    moe.forward(x)
    with torch.cuda.graph(graph):
        output = moe.forward(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(output, moe.forward(x))
    assert_close(output, expected_output(x, spec, experts))


@pytest.mark.parametrize("routing", [Routing(8, 2), Routing(128, 8), Routing(512, 10)])
@pytest.mark.parametrize("longest", [700, 8192])
def test_the_warm_up_compiles_every_tiling(routing, longest):
    kernels = TritonKernels(DEVICE, torch.float32)
    kernels.moe(*expert_case(routing, 1, torch.float32, range(1), **SMALL)[1:])

    def compiled_for(sizes):
        share = routing.top_k / routing.num_experts
        gemms = {tiling_for(tokens * share, 2, True) for tokens in sizes}
        return gemms | {tokens <= routing_kernels.FEW_TOKENS for tokens in sizes}

    warm = compiled_for([length + 1 for length in kernels.warmup_lengths(longest)])
    assert compiled_for(range(2, longest + 1)) <= warm
