"""Tests each Triton kernel against its reference kernel, on a GPU or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from support.gpu.kernel_cases import (
    DEVICE,
    DTYPES,
    LONG_CONTEXTS,
    RAGGED,
    REFERENCE_MHA,
    assert_close,
    paged_batch,
    random,
    triton_mha,
)
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.attention.interface import Rope
from twostroke.engine.kernels.interface import Norm
from twostroke.engine.kernels.reference.attention import ReferenceMhaBackend
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.sampling.seeding import DRAW_COLUMNS, NO_TOKEN, pack_draw

TRITON = TritonKernels(torch.device(DEVICE), torch.float32)  # Sampling does not depend on this dtype.
HEAD_SHAPES = [
    (4, 1, 128, 16),
    (6, 2, 64, 4),
    (2, 2, 16, 128),
    (12, 1, 32, 1),
]  # heads, KV heads, head size, page size


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [576, 4096])
@pytest.mark.parametrize("update", [None, (5,), (2, 5)], ids=str)
def test_norm_with_residual(dtype, width, update):
    residual, weight = random(5, width, dtype=dtype), random(width, dtype=dtype)
    x, reference_residual = update and random(*update, width, dtype=dtype), residual.float().clone()
    expected = TorchKernels().add_norm(x, reference_residual, Norm(weight, 1e-6))
    assert_close(TritonKernels.add_norm(x, residual, Norm(weight, 1e-6)), expected)
    assert_close(residual, reference_residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [96, 2500])
@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_activation(dtype, width, name):
    gate_up = random(3, 2 * width, dtype=dtype)
    assert_close(TritonKernels.act_and_mul(gate_up, name), TorchKernels().act_and_mul(gate_up, name))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head", "page_size"), [*HEAD_SHAPES, (14, 2, 48, 1)])
@pytest.mark.parametrize(
    ("head_norm", "rotary_share"), [("", 1), ("qk", 1), ("qkv", 1), ("", 0.25), ("qk", 0.25)]
)
def test_rope_with_kv_write(dtype, heads, kv_heads, head, page_size, head_norm, rotary_share):
    kernels, backend = triton_mha(dtype, heads, kv_heads, head)
    batch, pool = paged_batch(kernels, [(0, 1), (70, 1), (13, 9)], kv_heads, head, page_size, dtype)
    qkv = random(len(batch.tokens), heads + 2 * kv_heads, head, dtype=dtype)
    norms = [1 + random(head, dtype=dtype) / 8 if head_norm else None for _ in "qk"]
    rope = Rope(random(128, int(head * rotary_share)).sin(), *norms, 1e-6, "v" in head_norm)
    reference_qkv, reference_pool = qkv.clone(), pool.clone()
    REFERENCE_MHA.rope_and_store(reference_qkv, reference_pool[:, :, 1], batch, rope, None)
    backend.rope_and_store(qkv, pool[:, :, 1], batch, rope, None)
    assert_close(qkv[:, :heads], reference_qkv[:, :heads])
    assert_close(pool.nan_to_num(99), reference_pool.nan_to_num(99))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sigmoid_gates_for_each_feature_and_for_each_token(dtype):
    kernels, x = TritonKernels(DEVICE, dtype), random(3, 5 * 256, dtype=dtype)
    by_feature, by_token = random(3, 12, 256, dtype=dtype), random(3, 1, 1, dtype=dtype)
    for gate in (by_feature[:, 1:10:2], by_token.expand(3, 1, 5 * 256)):
        assert_close(kernels.sigmoid_mul(x.clone(), gate), x.float() * gate.float().sigmoid().flatten(1))


def attention_case(
    dtype, heads, kv_heads, head, page_size, spans, window=None, has_sinks=False, softcap=None
):
    kernels, backend = triton_mha(dtype, heads, kv_heads, head, softcap)
    sinks = 3 + 3 * random(heads) if has_sinks else None
    batch, pool = paged_batch(kernels, spans, kv_heads, head, page_size, dtype, padding=2)
    qkv = random(len(batch.tokens), heads + 2 * kv_heads, head, dtype=dtype)
    length = max(start + count for start, count in spans)
    REFERENCE_MHA.rope_and_store(
        qkv, pool[:, :, 1], batch, Rope(random(length, head).sin(), None, None, 0), None
    )
    for row, (start, _) in enumerate(spans if window else ()):
        hidden = torch.arange(max(0, start + 1 - window), device=DEVICE)
        pool[batch.page_table[row, hidden // page_size], :, 1, :, hidden % page_size] = torch.nan
    expected = ReferenceMhaBackend(softcap).attend(
        qkv.float(), pool.float()[:, :, 1], batch, None, window, sinks
    )
    assert_close(backend.attend(qkv, pool[:, :, 1], batch, None, window, sinks), expected)
    splits = batch.attention_metadata[backend][0]
    return splits[splits.any(1), 0].bincount()  # each decode token's number of splits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head", "page_size"), HEAD_SHAPES)
def test_attention_on_a_ragged_batch(dtype, heads, kv_heads, head, page_size):
    num_splits = attention_case(dtype, heads, kv_heads, head, page_size, RAGGED)
    assert num_splits.max() > 1, "no context was split"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spans",
    [[(9000, 1)], [(5, 1), (0, 2500), (1000, 1100), (0, 1024)], [(0, 2048)], [(0, 700)] * 3 + [(900, 1)]],
)
def test_attention_on_long_contexts(spans):
    attention_case(torch.bfloat16, 32, 8, 128, 16, spans)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head"),
    [(torch.bfloat16, 16, 4, 128), (torch.bfloat16, 14, 2, 64), (torch.float16, 16, 1, 16)],
)
def test_attention_on_later_chunks_of_long_prompts(dtype, heads, kv_heads, head):
    attention_case(dtype, heads, kv_heads, head, 16, LONG_CONTEXTS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 20])
def test_a_sink_is_counted_once_however_a_context_is_split(dtype, window):
    spans = [(0, 1), (300, 1), (40, 1), (0, 5), (37, 13)]
    num_splits = attention_case(dtype, 6, 2, 16, 4, spans, window, has_sinks=True)
    assert num_splits.max() > 1, "no context was split"


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_with_a_soft_cap_on_its_scores(dtype):
    attention_case(dtype, 4, 2, 16, 4, [(70, 1), (0, 5), (37, 13)], window=20, softcap=0.5)


def test_attention_with_heads_of_512():
    dtype, spans = (torch.bfloat16, RAGGED) if DEVICE.type == "cuda" else (torch.float32, [(50, 1), (15, 5)])
    attention_case(dtype, 8, 1, 512, 16, spans)


def test_the_reference_reads_pages_whose_size_another_group_has_set():
    batch, pool = paged_batch(TorchKernels(), [(9, 1), (5, 3)], 1, 16, 4, torch.float32)
    qkv, kv = random(4, 4, 16), pool[:, :, 1].nan_to_num()
    padded = kv.new_zeros(len(kv), kv[0].numel() + 24)[:, :-24].view(kv.shape).copy_(kv)
    assert_close(*(REFERENCE_MHA.attend(qkv, each, batch, None, None) for each in (padded, kv)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1, 20, 64, 150])
def test_attention_reads_nothing_before_a_window(dtype, window):
    spans = [(0, 1), (700, 1), (64, 1), (63, 1), (0, 35), (230, 40), (128, 2)]
    num_splits = attention_case(dtype, 2, 1, 16, 4, spans, window)
    assert num_splits.max() > 1, "no context was split"


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "head", "window"), [(32, 8, 128, 2500), (8, 4, 256, 1024)])
def test_attention_in_windows_on_long_contexts(heads, kv_heads, head, window):
    spans = [(9000, 1), (5, 1), (0, 4200), (3000, 1100)]
    attention_case(torch.bfloat16, heads, kv_heads, head, 16, spans, window)


def test_an_unsupported_head_size_is_refused():
    with pytest.raises(SetupError, match="not 72"):
        triton_mha(torch.float32, 4, 4, 72)


FILTERS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1.5, "top_k": 10**9},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 2.0, "top_p": 0.3},
    {"temperature": 1.0, "top_p": 1e-60},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 2.0, "min_p": 1.0},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.6, "min_p": 0.05},
]


def draws_of(samplings):
    packed = bytearray().join(pack_draw(row, sampling, 7, row) for row, sampling in enumerate(samplings))
    return torch.from_numpy(np.frombuffer(packed, np.int32).reshape(-1, DRAW_COLUMNS)).to(DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [320, 9001, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_sampling(dtype, vocab_size):
    draws = draws_of([Sampling(1, seed=seed, **chosen) for chosen in FILTERS for seed in (1, 2**63 - 1)])
    logits = 2 * random(len(draws), vocab_size, dtype=dtype)
    logits[:, ::7] = -torch.inf
    last, reference_last = torch.zeros(2, len(draws), dtype=torch.int32, device=DEVICE)
    expected = TorchKernels().sample(logits, draws, reference_last, True, False)
    assert TRITON.sample(logits, draws, last, True, False).tolist() == expected.tolist()
    assert last.tolist() == reference_last.tolist() == expected.tolist()
    assert TRITON.sample(logits[:4], draws[:4], last, False, False).tolist() == expected[:4].tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sampling_among_the_few_tokens_that_a_mask_leaves():
    draws, allowed = draws_of([Sampling(1, seed=3, **chosen) for chosen in FILTERS]), [2050, 2051, 4100]
    logits = torch.full((len(draws), 4101), -torch.inf, device=DEVICE)
    logits[:, allowed] = random(len(draws), len(allowed))
    last = torch.zeros(len(draws), dtype=torch.int32, device=DEVICE)
    expected = TorchKernels().sample(logits, draws, last, True, False).tolist()
    assert TRITON.sample(logits, draws, last, True, False).tolist() == expected
    assert set(expected) <= set(allowed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", [TRITON, TorchKernels()], ids=["triton", "reference"])
@pytest.mark.parametrize("where", [0, 2500, 4100, slice(None)], ids=str)
def test_one_nan_among_raw_logits_marks_its_row_and_no_other(dtype, kernels, where):
    chosen = [FILTERS[0], FILTERS[1], FILTERS[-1]]
    draws, logits = draws_of([Sampling(1, **each) for each in chosen * 2]), random(6, 4101, dtype=dtype)
    last = torch.zeros(6, dtype=torch.int32, device=DEVICE)
    expected = TorchKernels().sample(logits, draws, last, True, True).tolist()
    logits[::2, where] = torch.nan
    expected[::2] = [NO_TOKEN] * 3
    assert kernels.sample(logits, draws, last, True, True).tolist() == expected
    assert all(0 <= token < 4101 for token in last.tolist()) and last.tolist()[1::2] == expected[1::2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [TRITON, TorchKernels()], ids=["triton", "reference"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_only_nan_or_infinity_among_raw_logits_leaves_the_vocabulary(kernels, raw, value):
    draws = draws_of([Sampling(1, **chosen) for chosen in FILTERS * 2])
    logits, last = random(len(draws), 320), torch.zeros(len(draws), dtype=torch.int32, device=DEVICE)
    logits[: len(FILTERS)] = logits[:, 1::2] = value
    tokens = kernels.sample(logits, draws, last, True, raw).tolist()
    assert all(0 <= token < 320 for token in last.tolist())
    assert tokens == ([NO_TOKEN] * len(draws) if raw else last.tolist())
    if value != torch.inf and not raw:
        assert all(token % 2 == 0 for token in tokens[len(FILTERS) :])


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-7, 0.02, 1e6])
def test_the_cpu_gemm_keeps_float32_precision_however_it_stores_the_weights(stored_as, scale):
    weight = (torch.randn(100, 300) * scale).clamp(
        *((-6e4, 6e4) if stored_as is torch.float16 else (-1e9, 1e9))
    )
    x, weight, bias = torch.randn(5, 300), weight.to(stored_as).float(), torch.randn(100) * scale
    exact = x.double() @ weight.double().T + bias
    assert torch.dist(TorchKernels().linear(weight, bias).forward(x).double(), exact) < 5e-7 * exact.norm()
