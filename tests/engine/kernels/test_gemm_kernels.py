"""Tests the Hopper GEMM and GEMV against the reference kernels. Only the GEMV runs in the interpreter."""

import itertools

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, LIBRARIES, random, row_errors, with_libraries
from twostroke.engine.kernels.gemm import cublas_fp8, gemv, hopper, hopper_tiling
from twostroke.engine.kernels.gemm.split_k import sum_splits
from twostroke.engine.kernels.interface import FP8, Norm, ScaledMatrix
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.reference.scaled import dequantised, quantise_rows
from twostroke.engine.kernels.triton_backend import TritonKernels

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
GEMV_KINDS = ["plain", "fp8 weights", "int8 weights"]
W8A8_KINDS = ["fp8", "static", "blocks", "int8"]
W8A16_KINDS = ["fp8 weights", "block weights", "int8 weights"]
KINDS = ["plain", *W8A8_KINDS, *W8A16_KINDS]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def hopper_kernels(device=DEVICE, dtype=DTYPE):
    """Returns kernels that bind matrices as they do on Hopper, also on the CPU."""
    kernels = TritonKernels(device, dtype)
    if device.type == "cpu":
        kernels._tuned, kernels.num_sms = True, 132
    return kernels


class LinearCase:
    """One of our linear kernels with random weights, and its expected output in float32."""

    def __init__(self, kind, n, k, has_bias, dtype=DTYPE):
        kernels, bias = hopper_kernels(dtype=dtype), random(n, dtype=dtype) if has_bias else None
        self.kind, self.dtype, self.bias = kind, dtype, 0 if bias is None else bias.float()
        self.input_scale = 0.05 if kind == "static" else None
        if kind == "plain":
            values = (random(n, k) / k**0.5).to(dtype)
            self.wide, self.ours = values.float(), kernels.linear(values, bias)
        else:
            group, self.stored = 128 if "block" in kind else k, torch.int8 if "int8" in kind else FP8
            scales = (torch.rand(-(-k // group), n, device=DEVICE) + 0.5) / (48 * k**0.5)
            values = (random(n, k) * 48).clamp(-128, 127).to(self.stored)
            self.matrix = ScaledMatrix(values, scales, group, kind in W8A8_KINDS, self.input_scale)
            self.wide, self.ours = dequantised(self.matrix), kernels.scaled_linear(self.matrix, bias, dtype)

    def expected(self, x, normed=False):
        if self.kind in W8A8_KINDS:
            values, scales = quantise_rows(x.to(self.dtype), self.input_scale, normed, self.stored)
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
        kind in W8A8_KINDS,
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
    for added, activation in ((None, "silu"), (update, "gelu")):
        total = add_residual(added, residual.clone())
        gate_up = first.expected(reference.add_norm(None, total, norm), normed=True)
        assert_near(first.ours.norm_forward(added, own := residual.clone(), norm), gate_up, requantised)
        assert_near(own, total)
        expected = down.expected(reference.act_and_mul(gate_up, activation))
        assert_near(
            first.ours.fused_mlp(down.ours, added, residual.clone(), norm, False, activation),
            expected,
            requantised,
        )
        left = first.ours.fused_mlp(down.ours, added, own := residual.clone(), norm, True, activation)
        assert_near(add_residual(left, own), total + expected, requantised)


@pytest.mark.parametrize(
    ("kind", "has_bias"), [("plain", True), ("fp8 weights", True), ("int8 weights", False)]
)
def test_the_gemv(kind, has_bias):
    check_every_method(kind, 1, 32, 32, has_bias)


@pytest.mark.parametrize("kind", GEMV_KINDS)
def test_the_gemv_with_several_chunks_and_tiles_and_ragged_outputs(kind):
    case, x, norm = (
        LinearCase(kind, 19, 1104, True),
        random(1, 1104, dtype=DTYPE),
        Norm(random(1104, dtype=DTYPE), 1e-6),
    )
    case.ours._gemv_tiling = gemv.Tiling(4, 2, 1)
    expected = case.expected(TorchKernels().add_norm(None, x.float(), norm), normed=True)
    assert_near(case.ours.norm_forward(None, x, norm), expected)
    total = x.new_ones(1, 19)
    assert case.ours.forward_add_residual(x, total) is None
    assert_near(total, case.expected(x) + 1)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_partial_sums_are_added_before_any_activation(activation):
    partials = random(3, 2, 1100, dtype=DTYPE)
    total = partials.float().sum(0)
    assert_near(
        sum_splits(partials, activation),
        TorchKernels().act_and_mul(total, activation) if activation else total,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 3, 19, 64, 70, 128, 129, 256, 272, *with_libraries(2500)])
@pytest.mark.parametrize(("hidden", "width", "has_bias"), [(4096, 12_288, False), (896, 4864, True)])
def test_any_rows_at_full_size(kind, rows, hidden, width, has_bias):
    check_every_method(kind, rows, hidden, width, has_bias)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("hidden", "width"), [(2560, 9728), (5120, 25_600), pytest.param(576, 1560, marks=LIBRARIES)]
)
def test_other_sizes_in_float16(rows, hidden, width):
    check_every_method("plain", rows, hidden, width, False, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "blocks"])
def test_a_long_fp8_sum_keeps_its_precision(kind):
    case, x = LinearCase(kind, 256, 28_672, False), random(8, 28_672, dtype=DTYPE)
    assert_near(case.ours.forward(x), case.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", [FP8, torch.int8])
def test_every_8_bit_weight_is_widened_exactly(dtype, stored):
    values = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(stored)
    values = values.float().nan_to_num().to(stored)[:, None].expand(-1, 128).contiguous()
    matrix = ScaledMatrix(values, torch.ones(1, 256, device=DEVICE), 128, False, None)
    out = (
        hopper_kernels(dtype=dtype)
        .scaled_linear(matrix, None, dtype)
        .forward(torch.eye(16, 128, device=DEVICE, dtype=dtype))
    )
    assert torch.equal(out.float(), values.float().T[:16])


@pytest.mark.gpu
def test_block_scales_may_be_zero_or_far_apart():
    case, x = LinearCase("blocks", 128, 2048, False), random(5, 2048, dtype=DTYPE)
    case.matrix.scales[[0, 7, 15]] = 0
    case.matrix.scales[[3, 9]] *= 1e-9
    case.wide = dequantised(case.matrix)
    assert_near(case.ours.forward(x), case.expected(x))


@pytest.mark.gpu
@LIBRARIES
@pytest.mark.parametrize(("rows", "n"), [(1025, 128), (1030, 256), (2048, 256)])
@pytest.mark.parametrize(
    ("k", "first_row", "has_cublas"), [(1024, 0, True), (1024, 64, False), (640, 0, False)]
)
def test_cublas_takes_only_whole_blocks_of_128_by_128(rows, n, k, first_row, has_cublas):
    case, x = LinearCase("blocks", n, k, False), random(rows, k, dtype=DTYPE)
    scales = case.matrix.scales[:, :3].repeat_interleave(128, 1)[:, first_row : first_row + n]
    matrix = case.matrix._replace(scales=scales.contiguous())
    linear, case.wide = hopper_kernels().scaled_linear(matrix, None, DTYPE), dequantised(matrix)
    assert linear.has_cublas == (has_cublas and cublas_fp8._has_block_scales(DEVICE))
    assert_near(linear.forward(x), case.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "blocks", "int8 weights"])
@pytest.mark.parametrize(("rows", "block"), [(5, 16), (150, 64), (2400, 128)])
@pytest.mark.parametrize("n", [464, 1001])
def test_programs_that_take_many_jobs_with_ragged_rows_tiles_and_splits(kind, rows, block, n):
    case, x = LinearCase(kind, n, 1616, True), random(rows, 1616, dtype=DTYPE)
    linear, expected = case.ours, case.expected(x)
    variant = hopper_tiling.variant_for(block, linear.matrix.is_w8a16)
    for tiling in hopper_tiling.candidates(rows, linear.matrix, variant, 3, num_sms=500):
        for activation in (None, "silu") if tiling.splits == 1 and n % 2 == 0 else (None,):
            inputs, few_programs = linear._inputs.plain(x), tiling._replace(programs=2)
            ours = hopper.multiply(*inputs, linear._weights, few_programs, DTYPE, activation).float().sum(0)
            assert_near(ours, TorchKernels().act_and_mul(expected) if activation else expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "blocks"])
@pytest.mark.parametrize("rows", [40, 1792])
def test_the_gemm_on_an_sm_partition(kind, rows):
    case, x = LinearCase(kind, 4096, 1024, False), random(rows, 1024, dtype=DTYPE)
    case.ours._kernels.num_sms = 28
    assert case.ours.tiling(rows, "sum").programs <= 28
    assert_near(case.ours.forward(x), case.expected(x))


@pytest.mark.parametrize(("item_bytes", "is_w8a16"), [(2, False), (1, False), (1, True)])
@pytest.mark.parametrize("num_sms", [24, 132])
def test_every_tiling_gives_each_job_work_and_fits_an_sm(item_bytes, is_w8a16, num_sms):
    sizes = (1, 33, 65, 129, 257, 600, 8200), range(64, 65_536, 8999), (16, 384, 4880, 12_288)
    for rows, n, k, output in itertools.product(*sizes, ("activation", "partial sums")):
        matrix = hopper_tiling.Matrix(n, k, item_bytes, is_w8a16)
        variant, groups, splits, stages, programs, *_ = hopper_tiling.tiling_for(
            rows, matrix, output, True, num_sms
        )
        job_tiles, steps = -(-matrix.tiles // groups), -(-matrix.lines // variant.lines)
        assert groups <= matrix.tiles and job_tiles <= hopper_tiling.MAX_TILES
        assert splits <= (1 if output == "activation" else steps)
        assert programs <= min(-(-rows // variant.block_m) * groups * splits, num_sms)
        assert (
            1 <= stages <= min(variant.max_stages, steps // splits)
            and stages * job_tiles <= variant.tile_slots
        )
        buffer_rows = 64 * variant.tile_slots + variant.max_stages * variant.block_m * (1 + is_w8a16)
        assert buffer_rows * variant.lines * 128 <= 227 * 1024
        assert variant.launch_registers * 128 * (3 + variant.has_producer) <= 65_536


def test_large_batches_go_to_cublas_unless_they_are_gated_or_on_an_sm_partition():
    kernels = hopper_kernels(torch.device("cpu"))
    linear = kernels.linear(torch.empty(24_576, 4096, dtype=torch.bfloat16, device="meta"), None)

    def rows_for_gluon(output):
        return [rows for rows in (512, 2048, 8192) if linear.tiling(rows, output)]

    assert rows_for_gluon("activation") == [512, 2048, 8192] and rows_for_gluon("sum") == [512]
    kernels.num_sms = 84
    assert rows_for_gluon("sum") == [512, 2048, 8192]


@pytest.mark.parametrize(("n", "k"), [(3072, 576), (34_816, 5120), (3584, 18_944)])
@pytest.mark.parametrize("longest", [100, 3000])
def test_the_warm_up_compiles_every_variant(n, k, longest):
    kernels = hopper_kernels(torch.device("cpu"))
    linear = kernels.linear(torch.empty(n, k, dtype=torch.bfloat16, device="meta"), None)

    def compiled_for(sizes, output):
        return {(tiling.variant, tiling.splits) for rows in sizes if (tiling := linear.tiling(rows, output))}

    warm = [length + 1 for length in kernels.warmup_lengths(longest)]
    for output in ("activation", "sum", "partial sums"):
        assert compiled_for(range(2, longest + 1), output) <= compiled_for(warm, output)
