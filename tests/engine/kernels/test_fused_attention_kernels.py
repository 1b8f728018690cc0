"""`store_and_attend` against the reference, on the shapes and steps that GPU back ends treat specially."""

from typing import NamedTuple

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, NO_SEQUENCES, padded_batch, random, row_errors
from twostroke.engine.kernels.attention.interface import MhaHeadShape, Rope
from twostroke.engine.kernels.interface import FP8
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.input_batch import BatchShape, HostBatch
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

DECODES = [(0, 0, 1), (1, 702, 1), (2, 64, 1), (3, 63, 1), (4, 5000, 1)]  # row, start, length
MIXED = [(0, 0, 1), (1, 900, 1), (2, 0, 45), (3, 37, 70), (4, 128, 2), (5, 1000, 600), (6, 901, 1)]
STEPS = {  # their spans and their numbers of padding tokens
    "one token": [([(0, start, 1)], 0) for start in (0, 40, 5000)],
    "few tokens": [(DECODES, 0)],
    "many tokens": [(DECODES, 200)],
    "mixed": [(MIXED, 3)],
}
SHORT = [(0, 70, 1), (1, 3, 5), (2, 71, 1)]


class Layer(NamedTuple):
    spec: MhaHeadShape
    page_size: int = 16
    window: int | None = None
    has_sinks: bool = False
    norms: str = ""  # which of "qkv" get an RMSNorm
    rotary_size: int | None = None
    dtype: torch.dtype = torch.bfloat16


def check_step(layer, spans, padding=3, num_sms=None):
    """Runs a step that is padded as in a CUDA graph, with NaN wherever the kernels must not read."""
    torch.manual_seed(0)
    spec, page_size, dtype, kernels = (
        layer.spec,
        layer.page_size,
        layer.dtype,
        TritonKernels(DEVICE, layer.dtype),
    )
    backend, size, num_rows = kernels.attention.for_mha(spec), spec.head_size, max(spans)[0] + 1
    kernels.num_sms = num_sms or kernels.num_sms
    length = max(start + count for _, start, count in spans)
    table = torch.randperm((num_rows + 1) * -(-length // page_size)).view(num_rows + 1, -1).int().to(DEVICE)
    pool = torch.full((table.numel(), spec.num_kv_heads, 2, page_size, size), torch.nan, device=DEVICE)
    for row in range(num_rows):
        cached = min(start for own, start, _ in spans if own == row)
        at = torch.arange(max(0, cached + 1 - (layer.window or length)), cached, device=DEVICE)
        pool[table[row, at // page_size], :, :, at % page_size] = random(len(at), spec.num_kv_heads, 2, size)
    pool = pool.to(FP8 if spec.has_fp8_cache else dtype)
    scales = 0.5 + torch.rand(2, spec.num_kv_heads, device=DEVICE) if spec.has_fp8_cache else None
    host = HostBatch.of(
        SchedulerOutput([TokenSpan(r, start, [0] * n, None) for r, start, n in spans]), kernels
    )
    real, total = len(host.tokens), len(host.tokens) + padding
    shapes = backend.graph_table_shapes(total, len(spans), len(spans) * host.has_prefill)
    batch = padded_batch(host, BatchShape(total, host.has_prefill, {backend: shapes}), table)
    batch.sequences = NO_SEQUENCES
    qkv = random(total, spec.num_heads * (1 + spec.is_gated) + 2 * spec.num_kv_heads, size, dtype=dtype)
    qkv[real:] = torch.nan
    norms = [1 + random(size, dtype=dtype) / 8 if layer.norms else None for _ in "qk"]
    rope = Rope(random(length, layer.rotary_size or size).sin(), *norms, 1e-6, "v" in layer.norms)
    sinks = 3 + 3 * random(spec.num_heads) if layer.has_sinks else None

    def run():
        kv = pool.clone()
        return backend.store_and_attend(qkv.clone(), kv, batch, rope, scales, layer.window, sinks)[:real], kv

    (out, kv), reference = run(), TorchKernels().attention.for_mha(spec)
    assert torch.equal(run()[0], out), "a second layer must find the step's tables as the first did"
    rotated, expected_kv, unpadded = qkv[:real].clone(), pool.clone(), host.to_device(table)
    reference.rope_and_store(rotated, expected_kv, unpadded, rope, scales)
    stored, expected_stored = (each.float()[table[:-1]].nan_to_num().flatten(1) for each in (kv, expected_kv))
    tolerance = 1e-4 if dtype == torch.float32 else 1.5e-2
    assert row_errors(stored, expected_stored).max() < (3e-2 if spec.has_fp8_cache else tolerance)
    wide = kv if spec.has_fp8_cache else kv.float()
    expected = reference.attend(rotated.float(), wide, unpadded, scales, layer.window, sinks)
    assert row_errors(out, expected).max() < tolerance


@pytest.mark.parametrize("is_fp8", [False, True])
def test_gated_heads_whose_size_is_not_a_power_of_two(is_fp8):
    spec = MhaHeadShape(3, 1, 48, is_gated=True, has_fp8_cache=is_fp8)
    check_step(Layer(spec, 4, norms="qk", rotary_size=12, dtype=torch.float32), SHORT)


@pytest.mark.gpu
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(MhaHeadShape(64, 8, 128, has_fp8_cache=True), norms="qk"),
        Layer(MhaHeadShape(64, 8, 64), window=128, has_sinks=True),
        Layer(MhaHeadShape(24, 4, 256, is_gated=True), norms="qk", rotary_size=64),
        Layer(MhaHeadShape(16, 16, 96), page_size=64, window=2047, dtype=torch.float16),
        Layer(MhaHeadShape(14, 2, 64, has_fp8_cache=True), page_size=1, has_sinks=True),
        Layer(MhaHeadShape(32, 2, 128), page_size=4, rotary_size=64, window=2),
        Layer(MhaHeadShape(8, 4, 256, softcap=2.0, has_fp8_cache=True), norms="qkv", window=300),
        Layer(MhaHeadShape(10, 2, 80, has_fp8_cache=True), 256, rotary_size=20, dtype=torch.float16),
    ],
    ids=lambda layer: f"{layer.spec.num_heads} on {layer.spec.num_kv_heads} of {layer.spec.head_size}",
)
def test_the_hopper_kernels(layer, steps):
    for spans, padding in steps:
        check_step(layer, spans, padding)


@pytest.mark.gpu
def test_prefill_on_part_of_the_sms():
    check_step(Layer(MhaHeadShape(64, 8, 128, has_fp8_cache=True), norms="qk"), MIXED, num_sms=7)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 300])
def test_decode_on_part_of_the_sms(window):
    check_step(Layer(MhaHeadShape(32, 8, 128), norms="qk", window=window), DECODES, 200, num_sms=32)
