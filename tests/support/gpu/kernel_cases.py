"""Inputs and comparisons for the kernel tests, on a GPU if there is one, or else for Triton's interpreter."""

import pytest
import torch

from twostroke.engine.kernels.attention.interface import MhaHeadShape, Sequences
from twostroke.engine.kernels.reference.attention import ReferenceMhaBackend
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.input_batch import BatchShape, HostBatch
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 4e-3}
RAGGED = [(0, 1), (700, 1), (64, 1), (0, 45), (37, 70), (63, 1), (128, 2)]  # start, count
LONG_CONTEXTS = [(5, 1), (16_400, 2500), (9000, 100), (8192, 2400)]
NO_SEQUENCES = Sequences.empty()  # as when a CUDA graph is captured
REFERENCE_MHA = ReferenceMhaBackend()
LIBRARIES = pytest.mark.libraries


def with_libraries(*values):
    return [pytest.param(value, marks=LIBRARIES) for value in values]


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def widened(*values):
    """Converts arguments to float32 for a reference kernel."""
    return [
        type(value)(*widened(*value))
        if hasattr(value, "_fields")
        else value.float()
        if torch.is_tensor(value)
        else value
        for value in values
    ]


def row_errors(actual, expected):
    """Returns each row's relative error."""
    return (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


def paged_batch(kernels, spans, kv_heads, head, page_size, dtype, padding=0):
    """Returns a batch and a two-layer pool: contexts on shuffled pages of layer 1, and NaN elsewhere."""
    row_pages = -(-max(start + count for start, count in spans) // page_size)
    table = torch.randperm((len(spans) + 1) * row_pages).view(-1, row_pages).int().to(DEVICE)
    pool = torch.full((table.numel(), kv_heads, 2, 2, page_size, head), torch.nan, dtype=dtype, device=DEVICE)
    for row, (start, _) in enumerate(spans):
        at = torch.arange(start, device=DEVICE)
        pool[table[row, at // page_size], :, 1, :, at % page_size] = random(
            start, kv_heads, 2, head, dtype=dtype
        )
    host = host_batch(kernels, spans)
    tables = {
        backend: [(len(table) + padding, *table.shape[1:]) for table in tables]
        for backend, tables in host.tables.items()
    }
    return padded_batch(host, BatchShape(len(host.tokens), host.has_prefill, tables), table), pool


def host_batch(kernels, spans):
    """Builds a batch from (start, count) pairs, with one page-table row for each."""
    spans = [TokenSpan(row, start, [0] * count, None) for row, (start, count) in enumerate(spans)]
    return HostBatch.of(SchedulerOutput(spans), kernels)


def padded_batch(host, shape, page_table):
    """Pads a batch as a CUDA graph of this shape would. The page table's last row is scratch."""
    buffer = torch.from_numpy(host.pack(shape, len(page_table) - 1)).to(page_table.device)
    return shape.unpack(buffer, page_table, host.sequences)


def triton_mha(dtype, *spec):
    """Returns new Triton kernels, and their attention back end for the arguments of `MhaHeadShape`."""
    kernels = TritonKernels(DEVICE, dtype)
    return kernels, kernels.attention.for_mha(MhaHeadShape(*spec))
