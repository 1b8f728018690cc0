"""Tests INT8 W8A8: the rounding of activations, the general GEMM, and layers and experts that TP splits."""

from itertools import product

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, random, row_errors
from twostroke.engine.kernels import activation_quant
from twostroke.engine.kernels.interface import FP8, ExpertWeights, MoeSpec, Norm, Routing, ScaledMatrix
from twostroke.engine.kernels.reference import scaled
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BACKENDS = [TorchKernels(), TritonKernels(DEVICE, torch.float32)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def int8_matrix(n, k, group, input_scale=None):
    values = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    return ScaledMatrix(values, (torch.rand(-(-k // group), n) + 0.5) / 2000, group, True, input_scale)


def bound(kernels, matrix):
    """Returns the layer's kernel, and the device on which it takes its inputs."""
    device = "cpu" if isinstance(kernels, TorchKernels) else DEVICE
    moved = matrix._replace(values=matrix.values.contiguous().to(device), scales=matrix.scales.to(device))
    return kernels.scaled_linear(moved, None, torch.float32), device


@pytest.mark.parametrize("module", [activation_quant, scaled])
def test_activations_round_as_compressed_tensors_defines(module):
    x = torch.tensor([[255.0, -255, 1, 3, 5, -100.9], [0] * 6], device=DEVICE)
    values, scales = module.quantise_rows(x, None, dtype=torch.int8)
    assert values.tolist() == [[127, -128, 0, 2, 2, -50], [0] * 6] and scales[0].item() == pytest.approx(2)
    values, scales = module.quantise_rows(x, 0.5, dtype=torch.int8)
    assert values[0].tolist() == [127, -128, 2, 6, 10, -128] and scales.tolist() == [[0.5], [0.5]]
    values, _ = module.quantise_rows(-random(40, 1).abs(), None, dtype=torch.int8)
    assert values.unique().tolist() == [-128]


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_a_row_too_wide_for_the_registers_is_quantised_in_pieces(dtype):
    x = random(2, 20_500)
    x[0, -1], x[1, 9000] = 30, -40
    (values, scales), (expected, expected_scales) = (
        each.quantise_rows(x, None, dtype=dtype) for each in (activation_quant, scaled)
    )
    assert torch.equal(values.view(dtype).float(), expected.float()) and torch.equal(scales, expected_scales)


@pytest.mark.parametrize(("k", "group", "input_scale"), [(200, 200, None), (96, 96, 0.035), (160, 64, None)])
def test_the_int8_gemm_alone_and_with_its_norm_or_activation(k, group, input_scale):
    matrix, results = int8_matrix(70, k, group, input_scale), []
    x, residual, weight, gate_up = (torch.randn(shape) for shape in ((3, k), (3, k), (k,), (3, 2 * k)))
    for kernels in BACKENDS:
        linear, device = bound(kernels, matrix)
        normed = linear.norm_forward(
            x.to(device), residual.to(device, copy=True), Norm(weight.to(device), 1e-6)
        )
        outputs = linear.forward(x.to(device)), normed, linear.act_forward(gate_up.to(device))
        results.append(torch.cat(outputs).cpu())
    assert row_errors(*results).max() < 1e-5
    assert row_errors(results[0][:3], x @ scaled.dequantised(matrix).T).max() < 0.05


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("input_scale", [None, 0.02])
def test_a_nan_spoils_its_own_token_and_no_other(kernels, input_scale):
    (linear, device), x = bound(kernels, int8_matrix(16, 32, 32, input_scale)), torch.randn(2, 32)
    x[1, 5] = torch.nan
    out = linear.forward(x.to(device))
    assert out[0].isfinite().all() and not out[1].isfinite().any()


@pytest.mark.parametrize("kernels", BACKENDS)
def test_the_shards_of_a_row_parallel_layer_round_as_the_whole_layer_does(kernels):
    matrix, x = int8_matrix(16, 64, 64), torch.randn(3, 64) * torch.linspace(0.1, 3, 64)
    whole, device = bound(kernels, matrix)
    x, total = x.to(device), 0
    for columns, others in ((slice(32), slice(32, 64)), (slice(32, 64), slice(32))):
        elsewhere = scaled.largest_magnitudes(x[:, others])
        shard = matrix._replace(values=matrix.values[:, columns], all_reduce_max=elsewhere.maximum)
        total += bound(kernels, shard)[0].forward(x[:, columns].contiguous())
    assert row_errors(total, whole.forward(x)).max() < 1e-6


@pytest.mark.parametrize("kernels", BACKENDS)
def test_the_shards_of_experts_round_as_the_whole_experts_do(kernels):
    """Two pairs of ranks have two experts each. Every rank runs twice, first to find its largest inputs."""
    device = "cpu" if isinstance(kernels, TorchKernels) else DEVICE
    spec = MoeSpec(Routing(4, 2), torch.randn(4, 32).to(device), torch.float32)
    gate_up, down, x = int8_matrix(4 * 128, 32, 32), int8_matrix(4 * 32, 64, 64), torch.randn(5, 32)

    def run(experts, inputs, all_reduce_max):
        def stack(matrix, rows, columns):
            values = matrix.values.unflatten(0, (4, -1))[experts][:, rows][:, :, columns]
            scales = matrix.scales.view(4, 1, -1)[experts][:, :, rows]
            return ScaledMatrix(
                values.contiguous().to(device), scales.to(device), values.shape[2], True, None
            )

        first = stack(gate_up, torch.cat((inputs, inputs + 64)), torch.arange(32))
        second = stack(down, torch.arange(32), inputs)._replace(all_reduce_max=all_reduce_max)
        return kernels.moe(spec, ExpertWeights(experts.start, first, second)).forward(x.to(device))

    def record(part):
        parts.append(part)
        return part

    parts, ranks = [], list(product((slice(0, 2), slice(2, 4)), torch.arange(64).chunk(2)))
    for rank in ranks:
        run(*rank, record)
    total = sum(run(*rank, torch.stack(parts).amax(0).maximum) for rank in ranks)
    assert row_errors(total, run(slice(0, 4), torch.arange(64), None)).max() < 1e-5
