"""Tests the MLA kernels against their reference kernels."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES, RAGGED, assert_close, paged_batch, random
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.mla.interface import MlaHeadShape, MlaRope
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "rank", "rotary", "interleaved", "spans"),
    [
        (3, 32, 16, False, [(0, 1), (300, 1), (37, 20), (63, 1), (0, 7)]),
        (20, 64, 32, True, [(70, 1), (15, 3)]),
        pytest.param(16, 512, 64, True, RAGGED, marks=pytest.mark.gpu),
        pytest.param(20, 512, 64, True, RAGGED, marks=pytest.mark.gpu),
    ],
)
def test_mla_stores_latents_and_attends_to_them(dtype, heads, rank, rotary, interleaved, spans):
    kernels, spec = TritonKernels(DEVICE, dtype), MlaHeadShape(heads, rank, rotary, rank**-0.5)
    backend, reference = kernels.mla(spec), TorchKernels().mla(spec)
    batch, pool = paged_batch(kernels, spans, 1, (rank + rotary) // 2, 4, dtype, padding=2)
    assert batch.attention_metadata[backend][1][:, 2].max() > 1, "no context was split"
    pool.fill_(torch.nan)
    cache = pool[:, :, 1].view(len(pool), 4, -1)
    for row, (start, _) in enumerate(spans):
        at = torch.arange(start, device=DEVICE)
        cache[batch.page_table[row, at // 4], at % 4] = random(start, rank + rotary, dtype=dtype)
    latent = random(len(batch.tokens), 24 + rank + rotary, dtype=dtype)[:, 24:]
    queries = random(len(batch.tokens), heads, rank + rotary, dtype=dtype)
    rope = MlaRope(random(1024, rotary).sin(), 1 + random(rank, dtype=dtype) / 8, 1e-6, interleaved)

    reference_queries, reference_cache = queries.clone(), cache.clone()
    reference.rope_and_store(latent, reference_queries[:, :, rank:], reference_cache, batch, rope)
    backend.rope_and_store(latent, queries[:, :, rank:], cache, batch, rope)
    assert_close(queries, reference_queries)
    assert_close(cache.nan_to_num(99), reference_cache.nan_to_num(99))
    expected = reference.attend(queries.float(), cache.float(), batch)
    assert_close(backend.attend(queries, cache, batch), expected)


def test_an_unsupported_mla_shape_is_refused():
    with pytest.raises(SetupError, match=r"kv_lora_rank .* not 384 and 64"):
        TritonKernels(DEVICE, torch.float32).mla(MlaHeadShape(16, 384, 64, 1.0))
