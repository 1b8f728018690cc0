"""The GPU kernels of deterministic mode give a token the same bits in every batch, and the right values.

Triton's interpreter has no tensor cores, so without a GPU only the values are checked.
"""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES, assert_close, random, row_errors, widened
from support.gpu.packed_cases import random_matrix
from twostroke.engine.kernels.interface import (
    FP8,
    AdapterStack,
    ExpertActivation,
    ExpertWeights,
    MoeSpec,
    Norm,
    PackedMatrix,
    Routing,
    ScaledMatrix,
)
from twostroke.engine.kernels.invariant.gpu import InvariantTritonKernels
from twostroke.engine.kernels.invariant.gpu_linear import warmup_rows
from twostroke.engine.kernels.launch import without_wgmma
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.sampling import seeding

BF16, FP16 = torch.bfloat16, torch.float16
TOKENS = 2100
BATCH_SIZES = (1, 7, 16, 29, 64, 90, 128, 150, 190, 256, 400, 700)
SCALED = ["fp8", "fp8 blocks", "int8", "fp8 weights", "fp8 block weights", "int8 weights"]
PACKED = ["int4 with zero points", "mxfp4"]
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def invariant_kernels(dtype, tuned=True):
    """Without `tuned`, a Hopper GPU runs the kernels that other GPUs get."""
    kernels = InvariantTritonKernels(DEVICE, dtype)
    kernels._tuned &= tuned
    return kernels


def weights_of(kind, n, k, dtype, experts=()):
    if kind == "plain":
        return (random(*experts, n, k) / k**0.5).to(dtype)
    if kind in PACKED:
        return random_matrix(kind, n, k, dtype, 64, experts)
    group = 128 if "block" in kind else k
    values = (random(*experts, n, k) * 40).clamp(-127, 127).to(torch.int8 if "int8" in kind else FP8)
    scales = (1 + random(*experts, -(-k // group), n).abs()) / (70 * k**0.5)
    return ScaledMatrix(values, scales, group, "weights" not in kind, None)


def bind(kernels, matrix, bias, dtype):
    if isinstance(matrix, ScaledMatrix):
        return kernels.scaled_linear(matrix, bias, dtype)
    if isinstance(matrix, PackedMatrix):
        return kernels.packed_linear(matrix, bias, dtype)
    return kernels.linear(matrix.to(dtype), bias)


def assert_batch_invariant(kernels, run, *inputs, sizes=BATCH_SIZES):
    """Runs all rows of `inputs` at once, and then in batches of each size, on all SMs and on a partition.

    Rounding to 16 bits hides most differences of a float32 sum, so each size is tried on many rows.
    """
    whole, all_sms, differing = run(*inputs), kernels.num_sms, {}
    for size in sizes:
        for index, first in enumerate(range(3, min(len(whole) - size, 100 * size), size)):
            kernels.num_sms = 40 if index == 1 else all_sms
            rows = slice(first, first + size)
            if count := int((run(*(each[rows].clone() for each in inputs)) != whole[rows]).sum()):
                differing[size] = differing.get(size, 0) + count
    kernels.num_sms = all_sms
    assert not differing
    return whole


def check_mlp(kind, dtype, tuned, hidden, width, sizes=BATCH_SIZES):
    """Checks a norm, a gate-up GEMM with its activation, and a down GEMM. Both GEMMs have a bias."""
    kernels, norm = invariant_kernels(dtype, tuned), Norm(1 + random(hidden, dtype=dtype) / 8, 1e-6)
    shapes = (2 * width, hidden), (hidden, width)
    layers = [(weights_of(kind, n, k, dtype), random(n, dtype=dtype) / 4) for n, k in shapes]
    gate_up, down = (bind(kernels, matrix, bias, dtype) for matrix, bias in layers)
    x, residual = random(2, TOKENS, hidden, dtype=dtype)

    def run(x, residual):
        update = gate_up.fused_mlp(down, x, residual.clone(), norm, True, "gelu")
        return update.view(-1, *residual.shape).transpose(0, 1)  # [tokens, K splits, hidden]

    output = assert_batch_invariant(kernels, run, x, residual, sizes=sizes).float().sum(1)
    wide_gate_up, wide_down = (bind(TorchKernels(), m, bias.float(), torch.float32) for m, bias in layers)
    expected = wide_gate_up.fused_mlp(wide_down, *widened(x, residual, norm), True, "gelu")
    assert row_errors(output, expected).max() < (8e-2 if kind in SCALED[:3] else 2e-2)


@gpu
@pytest.mark.parametrize("kind", ["plain", *SCALED, *PACKED])
def test_an_mlp_on_the_tuned_kernels(kind):
    check_mlp(kind, BF16, True, 896, 4608)  # 896 is an odd number of blocks of scales, and 4,608 is split


@gpu
@pytest.mark.parametrize("kind", ["plain", PACKED[0]])
def test_an_mlp_in_float16(kind):
    check_mlp(kind, FP16, True, 2880, 1344)


@gpu
@pytest.mark.parametrize("kind", ["plain", *SCALED[:4], PACKED[0]])
def test_an_mlp_on_the_general_kernels(kind):
    check_mlp(kind, FP16, False, 896, 4608, (1, 16, 50, 400))


@gpu
@pytest.mark.parametrize("kind", ["plain", *SCALED[:4]])
def test_an_mlp_with_the_mma_instructions_of_older_gpus(kind):
    """No other test has these sizes, so Triton compiles the kernels anew."""
    with without_wgmma():
        check_mlp(kind, FP16, False, 640, 1408, (1, 50))


@gpu
@pytest.mark.parametrize("kind", ["plain", "fp8", PACKED[0]])
def test_an_mlp_in_float32(kind):
    check_mlp(kind, torch.float32, False, 256, 320, (1, 50))


@gpu
@pytest.mark.parametrize("kind", ["plain", "fp8"])
def test_a_matrix_that_the_gluon_gemm_cannot_take(kind):
    kernels = invariant_kernels(FP16)
    linear = bind(kernels, weights_of(kind, 40, 2000, FP16), random(40, dtype=FP16), FP16)
    assert_batch_invariant(kernels, linear.forward, random(TOKENS, 2000, dtype=FP16), sizes=(1, 29, 64, 128))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_general_gemm_matches_torch_on_ragged_sizes(dtype):
    x, weight, bias = random(19, 75, dtype=dtype), weights_of("plain", 70, 75, dtype), random(70, dtype=dtype)
    kernels = invariant_kernels(dtype)
    assert_close(kernels.linear(weight, bias).forward(x), x.float() @ weight.float().T + bias)
    assert_close(kernels.small_linear(x, weight[:1]), x.float() @ weight[:1].float().T)


@pytest.mark.parametrize(
    ("n", "k", "splits"), [(896, 4864, 1), (1536, 18_432, 4), (4096, 12_288, 2), (57_344, 8192, 1)]
)
def test_k_is_split_at_the_same_points_for_any_batch_and_the_warm_up_reaches_each_variant(n, k, splits):
    kernels = invariant_kernels(BF16)
    kernels._tuned, kernels.num_sms = True, 132
    linear = kernels.linear(torch.empty(n, k, dtype=BF16, device="meta"), None)
    assert linear.residual_splits == splits
    for count in {1, splits}:
        tilings = [linear.tiling(rows, count) for rows in range(1, 1101)]
        assert {tiling.splits for tiling in tilings} == {count}
        assert count == 1 or all(linear.matrix.lines % (count * each.variant.lines) == 0 for each in tilings)
        warmed = {linear.tiling(rows, count).variant for rows in warmup_rows([linear], 1100)}
        assert warmed == {tiling.variant for tiling in tilings}


@gpu
@pytest.mark.parametrize("width", [896, 5120, 12_288])
def test_a_norm_gives_the_same_bits_if_an_earlier_pipeline_stage_added_the_residual(width):
    kernels, norm = invariant_kernels(FP16), Norm(1 + random(width) / 8, 1e-6)
    linear = bind(kernels, weights_of("fp8", 64, width, FP16), None, FP16)
    x, residual = random(2, TOKENS, width, dtype=FP16)
    for run in (kernels.add_norm, linear.norm_forward):
        assert torch.equal(run(x, residual.clone(), norm), run(None, x + residual, norm))


ROUTERS = {
    "softmax": (Routing(32, 4, renormalize=True), FP16, ExpertActivation("gelu")),
    "sigmoid": (Routing(32, 4, True, True, 2.5, 4, 2), torch.float32, ExpertActivation("silu")),
}


@gpu
@pytest.mark.parametrize(
    ("kind", "router", "tuned"),
    [
        *((kind, "softmax", True) for kind in ["plain", *SCALED[:4], *PACKED]),
        ("plain", "sigmoid", True),
        *((kind, "softmax", False) for kind in ("plain", "fp8 blocks", PACKED[0])),
    ],
)
def test_an_moe_layer(kind, router, tuned):
    (routing, router_dtype, activation), hidden, width = ROUTERS[router], 896, 384
    correction = random(32) / 4 if routing.sigmoid else None
    router_weight = weights_of("plain", 32, hidden, router_dtype)
    spec = MoeSpec(routing, router_weight, FP16, activation, correction_bias=correction)
    shapes, kernels = ((2 * width, hidden), (hidden, width)), invariant_kernels(FP16, tuned)
    matrices = [weights_of(kind, n, k, FP16, (32,)) for n, k in shapes]
    layer = kernels.moe(spec, ExpertWeights(0, *matrices, *(random(32, n, dtype=FP16) for n, _ in shapes)))
    x, shared = random(2, TOKENS, hidden, dtype=FP16)
    assert_batch_invariant(kernels, layer.forward, x, shared, sizes=(1, 29, 64, 128, 256, 700))


@gpu
def test_lora():
    kernels, (x, before) = invariant_kernels(FP16), random(2, TOKENS, 896, dtype=FP16)
    stack = AdapterStack(
        random(3, 2, 32, 896, dtype=FP16) / 30, random(3, 896, 32, dtype=FP16), (0, 640, 896)
    )

    def run(before, x, ids):
        return kernels.add_adapters(before.clone(), x, stack, kernels.group_by_adapter(ids, 3))

    ids = torch.randint(-1, 3, (TOKENS,), dtype=torch.int32, device=DEVICE)
    assert_batch_invariant(kernels, run, before, x, ids, sizes=(1, 29, 700))


@pytest.mark.parametrize("dtype", DTYPES)
def test_logprobs_match_torch_and_keep_a_nan_in_its_row(dtype):
    logits = random(3, 8200, dtype=dtype) * 4
    logits[1, 8195] = torch.nan
    logprobs = invariant_kernels(dtype).log_softmax(logits)
    torch.testing.assert_close(logprobs, logits.float().log_softmax(-1), equal_nan=True)


@gpu
@pytest.mark.parametrize("vocab_size", [50_257, 151_936])
def test_logprobs_and_the_soft_cap_do_not_follow_the_alignment_of_a_row(vocab_size):
    kernels = invariant_kernels(BF16)

    def run(logits):
        return kernels.log_softmax(kernels.soft_cap(logits.clone(), 30.0))

    assert_batch_invariant(kernels, run, random(70, vocab_size, dtype=BF16) * 3, sizes=(1, 7, 64))


@pytest.mark.parametrize(
    ("rows", "vocab_size"), [(2, 300), pytest.param(2000, 151_936, marks=gpu)], ids=["small", "large"]
)
def test_top_p_draws_the_same_token_from_bf16_logits_as_from_their_float32_copy(rows, vocab_size):
    logits, kernels = random(4, vocab_size, dtype=BF16), invariant_kernels(BF16)
    draws = torch.randint(2**31 - 1, (rows, seeding.DRAW_COLUMNS), dtype=torch.int32, device=DEVICE)
    draws[:, [seeding.ROW, seeding.TOP_K, seeding.MIN_P]] = 0
    draws[:, seeding.LOGITS_ROW] %= len(logits)
    draws.view(torch.float32)[:, [seeding.TEMPERATURE, seeding.TOP_P]] = (
        0.3 + torch.rand(rows, 2).to(DEVICE) / 2
    )
    last_sampled = draws.new_zeros(1)
    tokens = kernels.sample(logits, draws, last_sampled, True, True)
    assert torch.equal(tokens, kernels.sample(logits.float(), draws, last_sampled, True, False))
    expected = TorchKernels().sample(logits, draws[:20], last_sampled, True, True)
    assert torch.equal(tokens[:20], expected)
