"""Tests the Hopper grouped GEMM against the reference, on lists whose lengths reach every tile size."""

from types import SimpleNamespace

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, random, row_errors
from twostroke.engine.kernels.interface import FP8, SILU, ExpertActivation, ScaledMatrix
from twostroke.engine.kernels.moe.hopper import HopperGroupedGemm
from twostroke.engine.kernels.moe.interface import ExpertLists
from twostroke.engine.kernels.reference.arithmetic import TORCH_ARITHMETIC
from twostroke.engine.kernels.reference.moe import _activate
from twostroke.engine.kernels.reference.scaled import dequantised, quantise_rows

TOKENS, TOP_K = 530, 5
COUNTS = [0, 1, 32, 33, 95, 0, 128, 129, 160, 161, 517, 0]  # the other pairs belong to another rank
GELU, CLAMPED = ExpertActivation("gelu"), ExpertActivation("clamped_swiglu", 1.702, 0.7)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def expert_lists(counts):
    """Returns lists of distinct random pairs, with invalid numbers past their ends, and the sorted pairs."""
    order = torch.randperm(TOKENS * TOP_K, device=DEVICE)[: sum(counts)]
    pairs = torch.full((len(counts), TOKENS), 2**30, dtype=torch.int32, device=DEVICE)
    for row, own in zip(pairs, order.split(counts), strict=True):
        row[: len(own)] = own
    lengths = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    return ExpertLists(lengths, pairs, lengths.new_zeros(1), TOKENS, TOP_K, 100.0), order


def stack(rows, k, dtype, group=None, input_scale=None):
    """Returns 16-bit experts, or FP8 experts with a scale for each `group` inputs."""
    if group is None:
        return (random(len(COUNTS), rows, k) / k**0.5).to(dtype)
    scales = (1 + random(len(COUNTS), -(-k // group), rows).abs()) / (50 * k**0.5)
    return ScaledMatrix((random(len(COUNTS), rows, k) * 30).to(FP8), scales, group, True, input_scale)


def expected_rows(x, order, matrix, bias, activation):
    """Returns the float32 result of each of the sorted pairs."""
    if isinstance(matrix, ScaledMatrix):
        values, scales = quantise_rows(x, matrix.input_scale)
        each = zip(matrix.values, matrix.scales, strict=True)
        x, matrix = values.float() * scales, [dequantised(ScaledMatrix(*own, *matrix[2:])) for own in each]
    inputs = (x[order // TOP_K] if activation else x[: len(order)]).float().split(COUNTS)
    biases = [0] * len(COUNTS) if bias is None else bias
    results = torch.cat([own @ w.float().T + b for own, w, b in zip(inputs, matrix, biases, strict=True)])
    return _activate(results, activation, TORCH_ARITHMETIC) if activation else results


def run(x, lists, order, matrix, bias, activation, sms):
    """Returns the kernel's result for each of the sorted pairs."""
    assert HopperGroupedGemm.supports(matrix)
    gemm = HopperGroupedGemm(SimpleNamespace(num_sms=sms), None, matrix, bias, activation, TOP_K)
    out = gemm.forward(x, lists)
    return out[: len(order)] if activation else out[order]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "rows", "k", "activation", "has_bias", "group", "input_scale"),
    [
        (torch.bfloat16, 2 * 704, 896, SILU, False, None, None),
        (torch.bfloat16, 2880, 200, None, True, None, None),
        (torch.float16, 2 * 40, 72, CLAMPED, True, None, None),
        (torch.float16, 48, 8, None, False, None, None),
        (torch.bfloat16, 2 * 264, 2880, GELU, True, 2880, None),
        (torch.float16, 272, 96, None, False, 96, 0.013),
        (torch.bfloat16, 2 * 200, 704, SILU, False, 128, None),
        (torch.bfloat16, 528, 256, None, True, 128, None),
    ],
)
def test_every_tile_size_gives_the_same_bits_on_any_number_of_sms(
    dtype, rows, k, activation, has_bias, group, input_scale
):
    matrix, (lists, order) = stack(rows, k, dtype, group, input_scale), expert_lists(COUNTS)
    bias = random(len(COUNTS), rows, dtype=dtype) if has_bias else None
    x = random(TOKENS if activation else TOKENS * TOP_K, k, dtype=dtype)
    first, *others = (run(x, lists, order, matrix, bias, activation, sms) for sms in (132, 1, 7))
    assert row_errors(first, expected_rows(x, order, matrix, bias, activation)).max() < 0.01
    assert all(torch.equal(first, other) for other in others)
    assert lists.next_job.item() == 0


@pytest.mark.gpu
def test_a_nan_token_reaches_only_its_own_pairs():
    matrix, (lists, order) = stack(2 * 704, 896, torch.bfloat16), expert_lists(COUNTS)
    x = random(TOKENS, 896, dtype=torch.bfloat16)
    expected = run(x, lists, order, matrix, None, SILU, 132)
    x[::3] = torch.nan
    actual, is_nan = run(x, lists, order, matrix, None, SILU, 132), order // TOP_K % 3 == 0
    assert actual[is_nan].isnan().all()
    assert torch.equal(actual[~is_nan], expected[~is_nan])


@pytest.mark.gpu
def test_the_kernel_ends_when_no_pair_belongs_to_this_rank():
    matrix, (lists, order) = stack(2 * 704, 896, torch.bfloat16), expert_lists([0] * len(COUNTS))
    run(random(TOKENS, 896, dtype=torch.bfloat16), lists, order, matrix, None, SILU, 132)
    assert lists.next_job.item() == 0


def test_other_formats_and_unaligned_rows_are_left_to_the_general_kernel():
    blocks = stack(32, 256, torch.bfloat16, 128)
    assert HopperGroupedGemm.supports(blocks)
    for matrix in (
        blocks._replace(quantizes_inputs=False),
        blocks._replace(values=blocks.values.view(torch.int8)),
        stack(32, 256, torch.bfloat16, 64),
        stack(32, 24, torch.bfloat16, 24),
        stack(32, 20, torch.bfloat16),
        stack(24, 64, torch.bfloat16),
    ):
        assert not HopperGroupedGemm.supports(matrix)
