"""Tests the Hopper GEMM and GEMV against the reference kernels. Only the GEMV runs in the interpreter."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, LIBRARIES, random, row_errors, with_libraries
from twostroke.engine.kernels.fp8_quant import storage_type
from twostroke.engine.kernels.gemm import gemv, hopper, hopper_tiling
from twostroke.engine.kernels.gemm.dispatch import HopperLinear
from twostroke.engine.kernels.interface import FP8, GemmWeights, Norm, ScaledMatrix
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.reference.scaled import dequantised, quantise_rows
from twostroke.engine.kernels.triton_backend import TritonKernels

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
KINDS = ["plain", "fp8", "static"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class LinearCase:
    """One of our linear kernels with random weights, and its expected output in float32."""

    def __init__(self, kind, n, k, has_bias, dtype=DTYPE):
        kernels, bias = TritonKernels(DEVICE, dtype), random(n, dtype=dtype) if has_bias else None
        self.kind, self.dtype, self.bias = kind, dtype, 0 if bias is None else bias.float()
        self.input_scale = 0.05 if kind == "static" else None
        if kind == "plain":
            values = (random(n, k) / k**0.5).to(dtype)
            self.wide, weights, self.ours = (
                values.float(),
                GemmWeights(values, bias),
                kernels.linear(values, bias),
            )
        else:
            group = 128 if kind == "blocks" else k
            scales = (torch.rand(k // group, n, device=DEVICE) + 0.5) / (48 * k**0.5)
            matrix = ScaledMatrix((random(n, k) * 48).to(FP8), scales, group, True, self.input_scale)
            self.wide, self.ours = dequantised(matrix), kernels.scaled_linear(matrix, bias, dtype)
            weights = GemmWeights(matrix.values.view(storage_type(DEVICE)), bias, scales, self.input_scale)
        if DEVICE.type == "cpu":
            self.ours = HopperLinear(kernels, None, weights, dtype)

    def expected(self, x, normed=False):
        if self.kind != "plain":
            values, scales = quantise_rows(x.to(self.dtype), self.input_scale, normed)
            x = values.float() * scales
        return x.float() @ self.wide.T + self.bias


def assert_near(actual, expected, requantised=False):
    """After a 16-bit norm or activation, some `requantised` inputs land on the neighbouring FP8 number."""
    error = row_errors(actual, expected).max()
    assert error < (1e-5 if DEVICE.type == "cpu" else 4e-2 if requantised else 1e-2)


def check_every_method(kind, rows, hidden, width, has_bias, dtype=DTYPE):
    first, down = (
        LinearCase(kind, 2 * width, hidden, has_bias, dtype),
        LinearCase(kind, hidden, width, has_bias, dtype),
    )
    reference, norm, requantised = (
        TorchKernels(),
        Norm(1 + random(hidden, dtype=dtype) / 4, 1e-6),
        kind != "plain",
    )
    x = random(rows, width, dtype=dtype)
    # Their sum is exact in 16 bits. Otherwise its rounding could change the scale, and so every FP8 value.
    update, residual = ((random(rows, hidden, dtype=dtype) * 16).round() / 16 for _ in range(2))

    def add_residual(update, residual):
        reference.add_norm(update, total := residual.float(), norm)
        return total

    assert_near(down.ours.forward(x), down.expected(x))
    assert_near(
        add_residual(down.ours.forward_add_residual(x, own := residual.clone()), own),
        residual + down.expected(x),
    )
    for added in (None, update):
        total = add_residual(added, residual.clone())
        gate_up = first.expected(reference.add_norm(None, total, norm), normed=True)
        assert_near(first.ours.norm_forward(added, own := residual.clone(), norm), gate_up, requantised)
        assert_near(own, total)
        expected = down.expected(reference.silu_mul(gate_up))
        assert_near(
            first.ours.fused_mlp(down.ours, added, residual.clone(), norm, False), expected, requantised
        )
        left = first.ours.fused_mlp(down.ours, added, own := residual.clone(), norm, True)
        assert_near(add_residual(left, own), total + expected, requantised)


@pytest.mark.parametrize(("kind", "has_bias"), [("plain", True), ("fp8", True), ("static", False)])
def test_the_gemv(kind, has_bias):
    check_every_method(kind, 1, 16, 16, has_bias)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gemv_with_several_chunks_and_tiles(kind):
    case, x, norm = (
        LinearCase(kind, 16, 1040, True),
        random(1, 1040, dtype=DTYPE),
        Norm(random(1040, dtype=DTYPE), 1e-6),
    )
    case.ours._gemv_tiling = gemv.Tiling(4, 2, 1)
    expected = case.expected(TorchKernels().add_norm(None, x.float(), norm), normed=True)
    assert_near(case.ours.norm_forward(None, x, norm), expected, kind != "plain")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, "blocks"])
@pytest.mark.parametrize("rows", [1, 3, 16, 19, 64, 70, 90, 128, 129, 256, *with_libraries(257, 2500)])
@pytest.mark.parametrize(("hidden", "width", "has_bias"), [(4096, 12_288, False), (896, 4864, True)])
def test_any_rows_at_full_size(kind, rows, hidden, width, has_bias):
    check_every_method(kind, rows, hidden, width, has_bias)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("hidden", "width"), [(2560, 9728), (5120, 17_408), pytest.param(576, 1560, marks=LIBRARIES)]
)
def test_other_sizes_in_float16(rows, hidden, width):
    check_every_method("plain", rows, hidden, width, False, torch.float16)


@pytest.mark.gpu
def test_a_long_fp8_sum_keeps_its_precision():
    case, x = LinearCase("fp8", 256, 28_672, False), random(8, 28_672, dtype=DTYPE)
    assert_near(case.ours.forward(x), case.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "block", "tiles"),
    [
        *[
            ("plain", *case)
            for case in ((5, 8, 3), (150, 64, 1), (150, 80, 3), (170, 96, 2), (330, 160, 3), (2400, 256, 3))
        ],
        *[(kind, 150, 64, tiles) for kind, tiles in (("fp8", 3), ("blocks", 2))],
    ],
)
def test_programs_that_take_many_jobs_with_ragged_rows_and_tiles(kind, rows, block, tiles):
    case, x = LinearCase(kind, 448, 1536, True), random(rows, 1536, dtype=DTYPE)
    weights, matrix, expected = case.ours._weights, case.ours.matrix, case.expected(x)
    inputs = (x, None) if kind == "plain" else quantise_rows(x, None)
    for splits, gated in ((1, False), (2, False), (1, True)):
        tiling = hopper_tiling._fit(rows, matrix, block, tiles, splits, num_sms=2)
        ours = hopper.multiply(*inputs, weights, tiling, DTYPE, gated).float().sum(0)
        assert_near(ours, TorchKernels().silu_mul(expected) if gated else expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [40, 1792])
def test_the_gemm_on_an_sm_partition(rows):
    case, x = LinearCase("plain", 4096, 1024, False), random(rows, 1024, dtype=DTYPE)
    case.ours._kernels.num_sms = 28
    assert case.ours._tiling(rows).programs <= 28
    assert_near(case.ours.forward(x), case.expected(x))


@pytest.mark.parametrize(("item_bytes", "has_blocks"), [(2, False), (1, False), (1, True)])
@pytest.mark.parametrize("num_sms", [24, 132])
def test_every_tiling_covers_its_gemm_and_fits_an_sm(item_bytes, has_blocks, num_sms):
    sizes = (1, 9, 33, 65, 129, 200, 256, 257, 600, 8200), range(64, 65_536, 2624), (128, 384, 4864, 12_288)
    for rows, n, k, split_k in itertools.product(*sizes, (False, True)):
        matrix = hopper_tiling.Matrix(n, k, item_bytes, has_blocks)
        if not (tiling := hopper_tiling.tiling_for(rows, matrix, split_k, num_sms)):
            assert rows > hopper_tiling.FEW_ROWS and item_bytes == 1
            continue
        block, tiles, splits, inputs, stages, jobs, programs, registers, *_ = tiling
        assert jobs == math.ceil(rows / block) * math.ceil(n / 64 / tiles) * splits
        assert k % (splits * inputs) == 0 and (split_k or splits == 1)
        assert 1 <= stages <= k // (splits * inputs) and programs <= min(jobs, num_sms)
        assert stages * (64 * tiles + block) * inputs * item_bytes <= 227 * 1024
        assert registers < 256 and registers * 128 * tiles <= 65_536
        assert not has_blocks or inputs == 128


def test_large_batches_go_to_cublas_unless_they_are_gated_or_on_an_sm_partition():
    kernels, weights = (
        SimpleNamespace(num_sms=132),
        torch.empty(24_576, 4096, dtype=torch.bfloat16, device="meta"),
    )
    linear = HopperLinear(kernels, None, GemmWeights(weights, None), torch.bfloat16)

    def rows_for_gluon(gated):
        return [rows for rows in (256, 257, 512, 2048, 8200) if linear._tiling(rows, gated=gated)]

    assert rows_for_gluon(gated=True) == [256, 512, 2048, 8200] and rows_for_gluon(gated=False) == [256]
    kernels.num_sms = 84
    assert rows_for_gluon(gated=False) == [256, 257, 512, 2048, 8200]


@pytest.mark.parametrize(("n", "k"), [(12_288, 2048), (3072, 576), (34_816, 5120), (18_944, 3584)])
@pytest.mark.parametrize("longest", [2048, 8192])
def test_the_warm_up_compiles_every_tiling_of_a_gated_gemm(n, k, longest):
    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    kernels._tuned, kernels.num_sms = True, 132
    linear = kernels.linear(torch.empty(n, k, dtype=torch.bfloat16, device="meta"), None)

    def compiled_for(sizes):
        tilings = filter(None, (linear._tiling(rows, gated=True) for rows in sizes))
        return {(tiling.block_m, tiling.tiles, tiling.block_k, tiling.stages) for tiling in tilings}

    warm = compiled_for(length + 1 for _, length in kernels.warmup_spans(longest, 32_768))
    assert compiled_for(range(2, longest + 1)) <= warm
