"""Gated DeltaNet's Triton kernels against the reference, which other tests compare with transformers."""

from dataclasses import replace

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, NO_SEQUENCES, host_batch, padded_batch, random, row_errors
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.delta_net.interface import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.input_batch import BatchShape

# The start and length of each span. The last span has the scratch row, and so has no state.
SPANS = [(0, 1), (1, 1), (0, 5), (700, 1), (1, 2), (37, 35), (9, 1)]
LONG_SPANS = [(0, 1), (1, 1), (0, 700), (700, 1), (2, 2), (37, 129), (64, 64), (9, 5)]
ON_GPU = pytest.mark.gpu


class Case:
    """A step on the second of two layers, with states on shuffled pages and NaN wherever none is stored."""

    def __init__(self, kernels, shape, piece, spans, dtype):
        torch.manual_seed(0)
        self.backend, heads = kernels.delta_net(shape), shape.value_heads
        host, num_pages = host_batch(kernels, spans), -(-shape.state_values // piece)
        self.table = torch.randperm(len(spans) * num_pages).view(len(spans), -1).int().to(DEVICE)
        self.pool = torch.full((self.table.numel(), shape.num_heads, 2, piece), torch.nan, device=DEVICE)
        for row, (start, _) in enumerate(spans[:-1]):
            if start:
                values = random(shape.num_heads, num_pages * piece)
                if start < shape.conv_width - 1:
                    values[:, shape.matrix_values + start * shape.channels :] = torch.nan
                self.pool[self.table[row], :, 1] = values.view(shape.num_heads, -1, piece).transpose(0, 1)
        count = len(host.tokens) + 3  # as in a CUDA graph, the tokens and the tables are padded
        tables = {self.backend: self.backend.graph_table_shapes(count, len(spans), len(spans))}
        self.batch = padded_batch(host, BatchShape(count, True, tables), self.table)
        widths = [shape.num_heads * shape.channels, heads * shape.value_size, heads, shape.num_decays]
        projected = random(count, sum(widths), dtype=dtype)
        projected[-3:] = torch.nan
        self.inputs, self.real = DeltaNetInputs(*projected.split(widths, 1)), slice(-3 - spans[-1][1])
        rate = torch.logspace(-3, 1, heads, device=DEVICE)
        conv, norm = random(shape.conv_width, widths[0]) / 2, 1 + random(shape.value_size) / 8
        self.weights = DeltaNetWeights(conv, rate, random(shape.num_decays), norm, 1e-6)

    def run(self, backend, dtype=None):
        """Returns the outputs of the spans that have a state, and the pool after the step."""
        inputs, pool = DeltaNetInputs(*(x.to(dtype or x.dtype) for x in self.inputs)), self.pool.clone()
        return backend.attend(inputs, self.weights, pool[:, :, 1], self.batch)[self.real], pool


def assert_equal_to_the_reference(case, shape, tolerance):
    output, pool = case.run(case.backend)
    expected, expected_pool = case.run(TorchKernels().delta_net(shape), torch.float32)
    assert row_errors(output, expected).max() < tolerance
    # The reference fills the unused parts of a new state with zeros, and the kernels leave them alone.
    pool = torch.where((expected_pool == 0) & pool.isnan(), 0, pool)
    torch.testing.assert_close(pool, expected_pool, atol=2 * tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "piece", "spans", "dtype"),
    [
        (DeltaNetShape(2, 3, 16, 16, 4), 256, SPANS, torch.float32),
        (DeltaNetShape(1, 1, 32, 64, 2), 16, SPANS, torch.float32),
        (DeltaNetShape(2, 1, 16, 16, 4, is_kda=True), 128, SPANS, torch.float32),
        pytest.param(DeltaNetShape(32, 1, 128, 128, 4, True), 128, LONG_SPANS, torch.bfloat16, marks=ON_GPU),
        pytest.param(DeltaNetShape(16, 3, 128, 128, 4), 1024, LONG_SPANS, torch.bfloat16, marks=ON_GPU),
        pytest.param(DeltaNetShape(16, 2, 128, 128, 4), 512, LONG_SPANS, torch.bfloat16, marks=ON_GPU),
    ],
)
def test_a_mixed_step_equals_the_reference(shape, piece, spans, dtype):
    case = Case(TritonKernels(DEVICE, dtype), shape, piece, spans, dtype)
    assert_equal_to_the_reference(case, shape, 5e-5 if dtype == torch.float32 else 3e-2)


@ON_GPU
@pytest.mark.parametrize(
    ("shape", "piece"),
    [(DeltaNetShape(4, 3, 128, 64, 4), 1024), (DeltaNetShape(4, 1, 128, 128, 4, True), 64)],
)
def test_a_cuda_graph_with_few_decode_tokens_equals_the_reference(shape, piece):
    case = Case(TritonKernels(DEVICE, torch.bfloat16), shape, piece, SPANS, torch.bfloat16)
    attend = case.backend.attend
    case.backend.attend = lambda *others: attend(*others[:-1], replace(others[-1], sequences=NO_SEQUENCES))
    for _ in range(2):  # a second layer finds the counts that the first has left
        assert_equal_to_the_reference(case, shape, 3e-2)


def test_a_repeated_token_that_is_never_forgotten_stays_accurate():
    """Equal keys, with no decay and beta near 1, are the worst case for inverting a chunk's matrix."""
    shape = DeltaNetShape(1, 1, 16, 16, 4)
    case = Case(TritonKernels(DEVICE, torch.float32), shape, 256, [(0, 70), (0, 1)], torch.float32)
    case.inputs.qkv[:] = case.inputs.qkv[0].clone()
    case.inputs.b.fill_(8)
    case.inputs.a.fill_(-30)
    assert_equal_to_the_reference(case, shape, 1e-4)


@pytest.mark.parametrize(
    ("shape", "field"),
    [
        (DeltaNetShape(1, 1, 96, 128, 4), "linear_key_head_dim"),
        (DeltaNetShape(1, 1, 16, 16, 17), "conv_kernel"),
    ],
)
def test_a_shape_that_the_kernels_lack_is_refused_by_name(shape, field):
    with pytest.raises(SetupError, match=field):
        TritonKernels(DEVICE, torch.float32).delta_net(shape)
