"""Attention over speculative spans, against the reference's prefill of the same tokens."""

from typing import NamedTuple

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, random, row_errors
from support.gpu.mla_cases import MlaStep
from support.gpu.speculative_steps import SpeculativeStep, with_shifted_rope
from twostroke.engine.kernels.attention.interface import MhaHeadShape, Rope
from twostroke.engine.kernels.interface import FP8
from twostroke.engine.kernels.mla.interface import IndexerShape, MlaHeadShape
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

ON_GPU = pytest.mark.gpu
# The first span crosses a block of keys, and the host's upper bound gives the second a split without keys.
SMALL = SpeculativeStep([(62, 4), (2, 3), (5, 2)], 2, 4, slack=70)
RAGGED = [(702, 4), (0, 4), (62, 3), (5000, 2), (127, 4), (64, 1)]
STEPS = {
    "one span": SpeculativeStep([(1150, 4)], 1, 4, slack=7),
    "ragged": SpeculativeStep(RAGGED, 6, 4, slack=70),
    "many spans": SpeculativeStep([(37 * n, 4) for n in range(40)], 40, 4, slack=3),
    "with prefill": SpeculativeStep([*RAGGED, (37, 70), (0, 130), (9, 1)], 6, 4, slack=70),
    "long spans": SpeculativeStep([(1020, 16), (3, 9), (250, 1), (4000, 13)], 4, 16, slack=31),
    "no drafts": SpeculativeStep([(700, 1), (63, 1), (0, 1)], 3, 1, slack=70),
}


class Layer(NamedTuple):
    spec: MhaHeadShape
    page_size: int = 16
    window: int | None = None
    has_sinks: bool = False
    norms: str = ""  # which of "qkv" get an RMSNorm
    rotary_size: int | None = None
    dtype: torch.dtype = torch.bfloat16


def check_mha(layer, step, kernels=None):
    """Runs a step with NaN wherever the kernels must not read, and then in the first span's last draft."""
    torch.manual_seed(0)
    (spec, page_size, window, *_, dtype), size = layer, layer.spec.head_size
    backend = (kernels or TritonKernels(DEVICE, dtype)).attention.for_mha(spec)
    length = max(map(sum, step.spans))
    table = torch.randperm((len(step.spans) + 1) * -(-length // page_size)).view(len(step.spans) + 1, -1)
    table = table.int().to(DEVICE)
    pool = torch.full((table.numel(), spec.num_kv_heads, 2, page_size, size), torch.nan, device=DEVICE)
    for row, (start, _) in enumerate(step.spans):
        at = torch.arange(max(0, start + 1 - (window or length)), start, device=DEVICE)
        pool[table[row, at // page_size], :, :, at % page_size] = random(len(at), spec.num_kv_heads, 2, size)
    pool = pool.to(FP8 if spec.has_fp8_cache else dtype)
    scales = 0.5 + torch.rand(2, spec.num_kv_heads, device=DEVICE) if spec.has_fp8_cache else None
    batch, real = with_shifted_rope(step.batch(backend, table, None if kernels else 3)), step.num_tokens
    heads = spec.num_heads * (1 + spec.is_gated) + 2 * spec.num_kv_heads
    qkv = random(len(batch.tokens), heads, size, dtype=dtype)
    qkv[real:] = torch.nan
    norms = [1 + random(size, dtype=dtype) / 8 if layer.norms else None for _ in "qk"]
    rope = Rope(random(length + 1, layer.rotary_size or size).sin(), *norms, 1e-6, "v" in layer.norms)
    sinks = 3 + 3 * random(spec.num_heads) if layer.has_sinks else None

    def run():
        kv = pool.clone()
        return backend.store_and_attend(qkv.clone(), kv, batch, rope, scales, window, sinks)[:real], kv

    (out, kv), reference = run(), TorchKernels().attention.for_mha(spec)
    rotated, expected_kv, plain = qkv[:real].clone(), pool.clone(), step.batch_of_prefills(reference, table)
    reference.rope_and_store(rotated, expected_kv, plain, rope._replace(cos_sin=rope.cos_sin[1:]), scales)
    stored, expected_stored = (each.float()[table[:-1]].nan_to_num().flatten(1) for each in (kv, expected_kv))
    tolerance = 1e-4 if dtype == torch.float32 else 1.5e-2
    assert row_errors(stored, expected_stored).max() < (3e-2 if spec.has_fp8_cache else tolerance)
    wide = kv if spec.has_fp8_cache else kv.float()
    assert (
        row_errors(out, reference.attend(rotated.float(), wide, plain, scales, window, sinks)).max()
        < tolerance
    )

    last = step.spans[0][1] - 1
    qkv[last] = torch.nan
    poisoned = run()[0]
    assert poisoned[last].isnan().all()
    poisoned[last] = out[last]
    assert torch.equal(poisoned, out), "a draft token's NaN has reached another token"


class MlaVerification(MlaStep):
    """An `MlaStep` with speculative spans, which the reference runs as prefill spans."""

    def __init__(self, shape, step, dtype, **options):
        super().__init__(shape, step.spans, dtype, exact=bool(shape.indexer), **options)
        self.step = step

    def batch(self, kernels, as_graph):
        backend = (kernels.sparse_mla if self.shape.indexer else kernels.mla)(self.shape)
        if as_graph or isinstance(kernels, TritonKernels):
            return backend, self.step.batch(
                backend, self.table, 3 if isinstance(kernels, TritonKernels) else None
            )
        return backend, self.step.batch_of_prefills(backend, self.table)


def check_mla(shape, step, dtype, **options):
    case = MlaVerification(shape, step, dtype, **options)
    case.assert_matches_reference()
    last = step.spans[0][1] - 1
    case.projected[last, case.widths[0] :] = torch.nan
    is_nan = case.run(TritonKernels(DEVICE, dtype))[0].isnan().any(1)
    assert is_nan.nonzero().flatten().tolist() in ([[last], []] if shape.indexer else [[last]])


TINY_LAYER = Layer(MhaHeadShape(3, 1, 16), 4, window=40, has_sinks=True, norms="qk", dtype=torch.float32)
TINY_MLA = MlaHeadShape(3, 16, 16, 16, 16, 0.2)


def test_the_reference_follows_the_positions_on_the_device():
    check_mha(TINY_LAYER, SMALL, TorchKernels())
    for shape in TINY_MLA, MlaHeadShape(3, 16, 16, 16, 16, 0.2, IndexerShape(16, 16, 8)):
        case = MlaVerification(shape, SMALL, torch.float32)
        torch.testing.assert_close(case.run(TorchKernels(), as_graph=True), case.run(TorchKernels()))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_the_general_mha_kernels():
    """A program holds only two tokens' heads of this size, so a span has two query groups."""
    check_mha(TINY_LAYER._replace(spec=MhaHeadShape(3, 1, 512)), SMALL)


def test_the_general_mla_kernels():
    check_mla(TINY_MLA, SMALL, torch.float32)


@ON_GPU
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(MhaHeadShape(32, 8, 128), norms="qk"),
        Layer(MhaHeadShape(24, 4, 256, is_gated=True), norms="qk", rotary_size=64),
        Layer(MhaHeadShape(64, 8, 64), window=128, has_sinks=True),
        Layer(MhaHeadShape(64, 8, 128, has_fp8_cache=True), norms="qk"),
        Layer(MhaHeadShape(8, 4, 256, softcap=2.0, has_fp8_cache=True), norms="qkv", window=300),
        Layer(MhaHeadShape(16, 2, 512), norms="qkv", rotary_size=128),
        Layer(MhaHeadShape(14, 2, 64, has_fp8_cache=True), page_size=1, has_sinks=True),
        Layer(MhaHeadShape(32, 2, 128), page_size=4, rotary_size=64, window=2),
        Layer(MhaHeadShape(20, 1, 32, softcap=2.0, has_fp8_cache=True), window=40, dtype=torch.float32),
        Layer(MhaHeadShape(48, 1, 64)),
        Layer(MhaHeadShape(16, 16, 96), page_size=64, window=2047, dtype=torch.float16),
    ],
    ids=lambda layer: f"{layer.spec.num_heads} on {layer.spec.num_kv_heads} of {layer.spec.head_size}",
)
def test_mha_on_a_gpu(layer, step):
    check_mha(layer, step)


@ON_GPU
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    ("shape", "fp8"),
    [
        (MlaHeadShape(16, 512, 64, 128, 128, 0.1), False),
        (MlaHeadShape(5, 512, 64, 192, 256, 0.1), True),
        (MlaHeadShape(128, 512, 64, 128, 128, 0.1), False),
        (MlaHeadShape(8, 256, 32, 64, 64, 0.1), False),
        (MlaHeadShape(16, 512, 64, 128, 128, 0.1, IndexerShape(32, 128, 256)), False),
    ],
    ids=["16 heads", "5 heads in FP8", "128 heads", "general", "sparse"],
)
def test_mla_on_a_gpu(shape, fp8, step):
    check_mla(shape, step, torch.bfloat16, fp8=fp8)
