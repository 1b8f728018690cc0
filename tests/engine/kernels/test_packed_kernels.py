"""Tests the GEMMs for weight-only quantised matrices against the matrices' dequantised weights."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, assert_close, random
from support.gpu.packed_cases import random_matrix
from twostroke.engine.kernels.interface import (
    ExpertActivation,
    ExpertWeights,
    MoeSpec,
    Norm,
    Routing,
)
from twostroke.engine.kernels.packed import scratch, tiling
from twostroke.engine.kernels.packed.repack import repack
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.reference.packed import unpacked
from twostroke.engine.kernels.triton_backend import TritonKernels

FORMATS = ["int4", "int4 with zero points", "int8", "int8 with zero points", "mxfp4", "nvfp4"]
GPU_DTYPES = [pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16)]
DTYPES = [torch.float32, *GPU_DTYPES]
CLAMPED = ExpertActivation("clamped_swiglu", 1.702, 1.5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_linear(matrix, dtype, *row_counts):
    weights = unpacked(matrix)
    bias = random(len(weights), dtype=dtype)
    linear = TritonKernels(DEVICE, dtype).packed_linear(matrix, bias, dtype)
    for rows in row_counts:
        x = random(rows, weights.shape[1], dtype=dtype)
        assert_close(linear.forward(x), x.float() @ weights.T + bias)
    return linear


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_matches_its_dequantised_weights(name, dtype):
    check_linear(random_matrix(name, 80, 208, dtype), dtype, 3)


@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_right_to_the_precision_of_the_dtype(name, dtype):
    matrix, bias = random_matrix(name, 80, 208, dtype), torch.zeros(80, dtype=dtype, device=DEVICE)
    linear, expected = TritonKernels(DEVICE, dtype).packed_linear(matrix, bias, dtype), unpacked(matrix).T
    weights = torch.cat([linear.forward(x) for x in torch.eye(208, dtype=dtype, device=DEVICE).split(8)])
    assert ((weights - expected).abs() <= torch.finfo(dtype).eps * expected.abs().amax(0)).all()


def test_repacking_makes_the_offset_of_most_int4_zero_points_exact():
    matrix = random_matrix("int4 with zero points", 64, 512, torch.bfloat16)
    repacked = repack(matrix, torch.bfloat16)
    scales = repacked.scales / 16  # the largest scales are too large to multiply
    errors = ((scales * repacked.zero_points).float() / scales - repacked.zero_points).abs()
    assert errors.max() <= 6 * 2**-8
    exact_points = torch.tensor([0, 1, 2, 4, 7, 8, 11, 13, 14, 15], device=DEVICE)
    assert not errors[torch.isin(matrix.zero_points.long(), exact_points)].any()


@pytest.mark.libraries
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "n", "k"), [(FORMATS[1], 272, 80), ("nvfp4", 272, 336), ("int8", 261, 70)])
def test_many_tokens_dequantise_the_matrix_in_pieces(name, n, k, dtype, monkeypatch):
    monkeypatch.setattr(scratch, "SCRATCH_WEIGHTS", 256 * k)
    check_linear(random_matrix(name, n, k, dtype), dtype, tiling.MANY_ROWS + 3)


@pytest.mark.parametrize(("n", "k"), [(5120, 8192), (896, 4864)])
def test_the_warm_up_reaches_every_tiling_of_a_linear_layer(n, k):
    def tilings(row_counts):
        unsplit = [(rows, tiling.linear_tiling(rows, 0.55)) for rows in row_counts]
        unsplit += [
            (rows, tiling.general_tiling(rows)) for rows in row_counts if rows < tiling.MANY_ROWS_GENERAL
        ]
        return {tiling.with_splits(each, -(-rows // each.block_m), n, k, 132) for rows, each in unsplit}

    assert tilings(tiling.WARMUP_ROWS) == tilings(range(1, tiling.MANY_ROWS))


@pytest.mark.parametrize(
    ("n", "k"), [(896, 4864), (5120, 25_600), (10_240, 5120), (57_344, 8192), (2880, 720), (16, 16)]
)
@pytest.mark.parametrize("weight_bytes", [0.53, 0.7, 1.2])
def test_tilings_fit_shared_memory_and_leave_no_split_empty(n, k, weight_bytes):
    for rows in (1, 16, 17, 64, 100, 700, 5000):
        linear = tiling.linear_tiling(rows, weight_bytes)
        split = tiling.with_splits(linear, -(-rows // linear.block_m), n, k, 132)
        assert (split.splits - 1) * split.split_size(k) < k <= split.splits * split.split_size(k)
        for each in (linear, tiling.expert_tiling(rows, rows / 8, n, weight_bytes, 132)):
            assert each.stages * each.block_k * (2 * each.block_m + weight_bytes * each.block_n) <= 113 << 10


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("n", "k", "group"), [(37, 70, 70), (5, 90, 12), (66, 200, 128), (16, 530, 3)])
def test_ragged_sizes_and_groups(n, k, group, dtype):
    check_linear(random_matrix("int4 with zero points", n, k, dtype, group), dtype, 19)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", ["int4 with zero points", "int8"])
@pytest.mark.parametrize("whole_groups", [True, False])
def test_activation_order(name, whole_groups, dtype):
    matrix = random_matrix(name, 48, 112, dtype)
    groups = torch.randperm(112) // 32 if whole_groups else torch.randint(0, 4, (112,))
    linear = check_linear(matrix._replace(column_groups=groups.int().to(DEVICE)), dtype, 2)
    assert linear.is_repacked == whole_groups


def check_mlp(name, dtype, hidden, width, row_counts, group=32):
    shapes = (2 * width, hidden), (hidden, width)
    matrices = [(random_matrix(name, n, k, dtype, group), random(n, dtype=dtype) / 4) for n, k in shapes]
    kernels, reference = TritonKernels(DEVICE, dtype), TorchKernels()
    gate_up, down = (kernels.packed_linear(matrix, bias, dtype) for matrix, bias in matrices)
    weight = 1 + random(hidden, dtype=dtype) / 8
    for rows in row_counts:
        residual = random(rows, hidden, dtype=dtype)
        expected = reference.add_norm(None, residual.float(), Norm(weight.float(), 1e-6))
        expected = reference.act_and_mul(expected @ unpacked(matrices[0][0]).T + matrices[0][1])
        expected = expected @ unpacked(matrices[1][0]).T + matrices[1][1]
        partial_sums = gate_up.fused_mlp(down, None, residual, Norm(weight, 1e-6), add_residual=True)
        assert_close(partial_sums.float().sum(0).to(dtype), expected)
        assert torch.equal(gate_up.fused_mlp(down, None, residual, Norm(weight, 1e-6), True), partial_sums)


@pytest.mark.parametrize(
    ("hidden", "width", "are_split"),
    [(48, 40, (False, False)), (720, 8, (True, False)), (16, 712, (False, True))],
)
def test_the_mlp_with_and_without_split_k(hidden, width, are_split):
    check_mlp("int4", torch.float32, hidden, width, [2])
    general = tiling.general_tiling(2)
    gate_up, down = (
        tiling.with_splits(general, 1, n, k, 4) for n, k in ((2 * width, hidden), (hidden, width))
    )
    assert (gate_up.splits > 1, down.splits > 1) == are_split


@pytest.mark.gpu
@pytest.mark.libraries
@pytest.mark.parametrize(
    ("name", "dtype", "hidden", "width", "group"),
    [
        ("int4 with zero points", torch.bfloat16, 2880, 10_944, 128),
        ("int8 with zero points", torch.float16, 896, 1200, 1200),
    ],
)
def test_the_mlp_at_every_tiling(name, dtype, hidden, width, group):
    check_mlp(name, dtype, hidden, width, [1, 9, 31, 50, 130, 1100], group)


def expert_case(name, dtype, hidden, width, activation, experts=4, first=0):
    router_weight = random(first + experts, hidden, dtype=dtype) / hidden**0.5
    spec = MoeSpec(Routing(first + experts, 2, renormalize=True), router_weight, dtype, activation=activation)
    weights = ExpertWeights(
        first,
        random_matrix(name, 2 * width, hidden, dtype, experts=(experts,)),
        random_matrix(name, hidden, width, dtype, experts=(experts,)),
        gate_up_bias=random(experts, 2 * width, dtype=dtype) / 4,
        down_bias=random(experts, hidden, dtype=dtype) / 4,
    )
    return spec, weights


def check_experts(spec, weights, *token_counts):
    layer = TritonKernels(DEVICE, spec.dtype).moe(spec, weights)
    dequantised = weights._replace(
        gate_up=unpacked(weights.gate_up),
        down=unpacked(weights.down),
        gate_up_bias=weights.gate_up_bias.float(),
        down_bias=weights.down_bias.float(),
    )
    reference = TorchKernels().moe(spec._replace(dtype=torch.float32), dequantised)
    for tokens in token_counts:
        x = random(tokens, spec.router_weight.shape[1], dtype=spec.dtype)
        assert_close(layer.forward(x), reference.forward(x.float()))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("name", "activation"), [("mxfp4", CLAMPED), ("nvfp4", ExpertActivation("gelu")), (FORMATS[1], CLAMPED)]
)
def test_experts_match_their_dequantised_weights(name, activation, dtype):
    check_experts(*expert_case(name, dtype, 80, 48, activation, experts=3, first=1), 5)


def test_experts_each_have_their_own_activation_order():
    spec, weights = expert_case("int4", torch.float32, 64, 32, CLAMPED, experts=2)
    groups = torch.randint(0, 2, (2, 64), dtype=torch.int32, device=DEVICE)
    check_experts(spec, weights._replace(gate_up=weights.gate_up._replace(column_groups=groups)), 18)


@pytest.mark.gpu
def test_experts_at_every_tiling():
    check_experts(
        *expert_case("mxfp4", torch.bfloat16, 1440, 720, CLAMPED, experts=12), 1, 50, 100, 200, 1500
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_nan_token_reaches_no_other_token(dtype):
    linear = TritonKernels(DEVICE, dtype).packed_linear(random_matrix("int4", 80, 208, dtype), None, dtype)
    x = random(3, 208, dtype=dtype)
    clean = linear.forward(x)
    x[1] = torch.nan
    assert torch.equal(linear.forward(x)[::2], clean[::2])
