"""Deterministic attention: a token has the same bits in any step, and they are close to the reference."""

import numpy as np
import pytest
import torch

from support.gpu.invariant_attention_cases import MhaRequests, MlaRequests, Step
from twostroke.engine.kernels.attention.interface import MhaHeadShape, Sequences
from twostroke.engine.kernels.invariant_attention import jobs, merge
from twostroke.engine.kernels.mla.interface import IndexerShape, MlaHeadShape

LENGTHS = [3001, 700, 129, 1300, 64, 257]
STEPS = [
    *(Step([(0, start, 1)], padding=0) for start in (0, 127, 128, 3000)),
    Step([(0, 2990, 1), (1, 639, 1), (2, 128, 1), (3, 1024, 1), (4, 0, 1), (5, 255, 1)], padding=2),
    Step([(0, 2990, 1), (1, 640, 1), (3, 1299, 1)], num_sms=7),
    Step([(0, 2558, 4), (1, 126, 3), (3, 1280, 16), (4, 9, 1)], num_speculative=3, slack=3, padding=5),
    Step([(3, 1021, 2)], num_speculative=1, slack=300),
    Step([(0, 2047, 1), (1, 37, 600), (2, 127, 2), (3, 1111, 189), (5, 0, 45)], padding=9),
    Step([(0, 1500, 5), (1, 0, 131), (3, 513, 700)], num_speculative=1, slack=2, num_sms=24),
]
V2_LITE = MlaHeadShape(16, 512, 64, 128, 128, 0.07)


@pytest.fixture
def interpreter(monkeypatch):
    """Makes the interpreter's GEMM treat all rows alike, as a GPU's does, and shortens its merges."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b).cumsum(1, dtype)[:, -1])
    monkeypatch.setattr(merge, "_AT_ONCE", 2)


def test_the_general_mha_kernel(interpreter):
    # Such a large head gets blocks of 32 keys.
    spec = MhaHeadShape(2, 1, 144, softcap=3.0, has_fp8_cache=True, is_bidirectional=True)
    requests = MhaRequests(spec, [34, 3], torch.float32, 4, window=18, has_sinks=True, image=(12, 18))
    requests.check([Step([(0, 31, 3), (1, 1, 2)], num_speculative=1, slack=2, padding=1)], 1e-4)


@pytest.mark.parametrize("indexer", [None, IndexerShape(16, 16, 18)], ids=["dense", "sparse"])
def test_the_general_mla_kernel(interpreter, indexer):
    requests = MlaRequests(MlaHeadShape(3, 16, 16, 16, 16, 0.2, indexer), [21], torch.float32, 4)
    requests.check([Step([(0, 17, 1 if indexer else 3)], num_speculative=1, slack=2, padding=1)], 1e-4)


def test_a_step_of_any_size_fits_the_tables_of_its_graph_and_the_scratch_memory():
    rng, shape = np.random.default_rng(0), jobs.JobShape(64, 8, 8, 128, 128)
    planner, max_slots = jobs.JobPlanner(shape, 16, 132), jobs.PARTIAL_SOFTMAX_BYTES // (4 * 64 * 130)
    for _ in range(200):
        spans, longest = int(rng.integers(1, 20)), int(rng.integers(1, 17))
        counts = rng.integers(1, longest + 1, spans, np.int32)
        starts = (2 ** rng.uniform(0, 20, spans)).astype(np.int32)
        firsts = counts.cumsum(dtype=np.int32) - counts
        tables = planner.build_tables(Sequences(firsts, firsts, starts, counts, spans, longest), 8)
        shapes = planner.table_shapes(int(counts.sum()), spans, 0, longest, 8)
        assert all(len(table) <= rows for table, (rows, _) in zip(tables, shapes, strict=True))
        _, _, tokens, _, _, first_slots, partials, _ = tables[0].T
        assert (first_slots + partials * tokens).max() <= max_slots


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (MhaHeadShape(32, 8, 128), {}),
        (MhaHeadShape(64, 8, 128, has_fp8_cache=True), {}),
        (MhaHeadShape(64, 8, 64), {"window": 128, "has_sinks": True}),
        (MhaHeadShape(24, 4, 256, is_gated=True), {"page_size": 64}),
        (MhaHeadShape(8, 4, 256, softcap=2.0, has_fp8_cache=True), {"window": 1000}),
        (MhaHeadShape(14, 2, 80), {"page_size": 1, "has_sinks": True, "dtype": torch.float16}),
        (MhaHeadShape(16, 2, 512), {}),
        (MhaHeadShape(6, 2, 32, has_fp8_cache=True), {"window": 300}),
        (MhaHeadShape(8, 2, 128), {"dtype": torch.float32}),
    ],
    ids=lambda spec: f"{spec.num_heads} of {spec.head_size}" if isinstance(spec, MhaHeadShape) else "",
)
def test_mha(spec, options):
    requests = MhaRequests(spec, LENGTHS, **{"dtype": torch.bfloat16} | options)
    requests.check(STEPS, 2e-2)


@pytest.mark.gpu
def test_bidirectional_attention():
    spec = MhaHeadShape(16, 8, 256, is_bidirectional=True)
    requests = MhaRequests(spec, [900, 800], torch.bfloat16, window=512, image=(300, 555))
    requests.check([Step([(0, 290, 266), (1, 700, 1)]), Step([(0, 556, 1), (1, 33, 600)], padding=3)], 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (V2_LITE, {}),
        (MlaHeadShape(20, 512, 64, 192, 256, 0.06), {"is_fp8": True, "page_size": 64}),
        (MlaHeadShape(96, 512, 64, 128, 128, 0.07), {"dtype": torch.float16}),
        (MlaHeadShape(40, 256, 32, 64, 64, 0.1), {}),
        (MlaHeadShape(16, 512, 64, 128, 128, 0.07, IndexerShape(64, 128, 512)), {}),
    ],
    ids=["V2-Lite", "FP8", "two groups", "general", "sparse"],
)
def test_mla(shape, options):
    # A rounding error in the indexer can change a token's selection, and with it much of the result.
    tolerance = 0.5 if shape.indexer else 6e-2 if "is_fp8" in options else 2e-2
    MlaRequests(shape, LENGTHS, **{"dtype": torch.bfloat16} | options).check(STEPS, tolerance)


@pytest.mark.gpu
def test_a_full_scratch_memory_changes_no_bit(monkeypatch):
    monkeypatch.setattr(jobs, "PARTIAL_SOFTMAX_BYTES", 2**17)
    MhaRequests(MhaHeadShape(32, 8, 128), LENGTHS, torch.bfloat16).check(STEPS, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("is_mla", [False, True])
def test_a_draft_token_that_turns_nan_changes_no_earlier_token(is_mla):
    kind, shape = (MlaRequests, V2_LITE) if is_mla else (MhaRequests, MhaHeadShape(32, 8, 128))
    requests, step = kind(shape, [300], torch.bfloat16), Step([(0, 290, 4)], num_speculative=1)
    (clean,), _ = requests.run(step, requests.kernels)
    requests.inputs[0, 292] = torch.nan
    (poisoned,), _ = requests.run(step, requests.kernels)
    assert torch.equal(poisoned[:2], clean[:2]) and poisoned[2:].isnan().all()
