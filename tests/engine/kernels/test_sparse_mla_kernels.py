"""Sparse MLA's Triton kernels against the reference: the stored keys, the selection and the attention."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES, assert_close, host_batch, padded_batch, random
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.attention.interface import Sequences
from twostroke.engine.kernels.mla import sparse
from twostroke.engine.kernels.mla.interface import IndexerRope, IndexerShape, MlaHeadShape
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.cuda_graphs import graph_shapes

TINY = MlaHeadShape(3, 32, 16, 0.2, IndexerShape(16, 32, 20))
SPANS = [(150, 1), (17, 7), (5, 1), (70, 3)]  # start, count; the second span outgrows the top 20
DEEPSEEK_V32 = MlaHeadShape(16, 512, 64, 0.04, IndexerShape(64, 128, 2048))  # with --tp-size 8
GLM_5 = MlaHeadShape(8, 512, 64, 0.04, IndexerShape(32, 128, 2048))
LONG_SPANS = [(9000, 1), (2030, 37), (5, 1), (4500, 3)]


def run_layer(kernels, spec, spans, dtype, page_size=4, as_graph=False, exact=False, interleaved=False):
    """Returns the attention of one step's tokens, and the keys that they stored.

    With `exact`, the indexer's inputs are small integers. Its scores then have no rounding error in any
    dtype, and many of them tie.
    """
    backend, (index_heads, index_size, _) = kernels.sparse_mla(spec), spec.indexer
    torch.manual_seed(0)
    length, width = max(map(sum, spans)), spec.kv_lora_rank + spec.rope_size
    table = (
        torch.randperm((len(spans) + 1) * -(-length // page_size)).view(len(spans) + 1, -1).int().to(DEVICE)
    )
    pool = torch.full(
        (table.numel(), 2, page_size * (width + index_size)), torch.nan, dtype=dtype, device=DEVICE
    )
    parts = pool[:, 1].split([page_size * width, page_size * index_size], 1)
    latents, keys = (part.unflatten(1, (page_size, -1)) for part in parts)
    host = host_batch(kernels, spans)
    num_tokens, batch = len(host.tokens), host.to_device(table)
    if as_graph:
        shape = next(each for each in graph_shapes(kernels, 8, 64) if each.has_prefill and host.fits(each))
        batch = padded_batch(host, shape, table)
        batch.sequences = Sequences(*(column[:0] for column in host.sequences))

    def values(*shape):
        return (random(*shape).round() if exact else random(*shape)).to(dtype)

    def padded(tensor):
        return torch.cat((tensor, tensor.new_zeros(len(batch.tokens) - num_tokens, *tensor.shape[1:])))

    for row, (start, count) in enumerate([*spans, (0, 1)]):  # the last row is that of the padding
        at = torch.arange(start + count, device=DEVICE)
        latents[table[row, at // page_size], at % page_size] = random(len(at), width, dtype=dtype)
        keys[table[row, at[:start] // page_size], at[:start] % page_size] = values(start, index_size)
    cos_sin, weight = values(length, spec.rope_size).float(), random(index_size) * (not exact)
    rope = IndexerRope(cos_sin, weight, values(index_size).float(), 1e-6, interleaved)
    key, weights = padded(values(num_tokens, index_size + index_heads)).split([index_size, index_heads], 1)
    backend.select_tokens(
        padded(values(num_tokens, index_heads, index_size)), key, weights, keys, batch, rope
    )
    attended = backend.attend(padded(random(num_tokens, spec.num_heads, width, dtype=dtype)), latents, batch)
    positions = batch.positions[:num_tokens]
    return attended[:num_tokens], keys[
        table[batch.rows[:num_tokens], positions // page_size], positions % page_size
    ]


def assert_matches_reference(spec, spans, dtype, as_graph=False, **options):
    ours = run_layer(TritonKernels(DEVICE, dtype), spec, spans, dtype, as_graph=as_graph, **options)
    for actual, expected in zip(ours, run_layer(TorchKernels(), spec, spans, dtype, **options), strict=True):
        assert_close(actual, expected)


def test_a_ragged_step_matches_the_reference():
    assert_matches_reference(TINY, SPANS, torch.float32, page_size=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_padded_for_a_graph_breaks_ties_alike_across_chunks_and_blocks(monkeypatch, dtype):
    monkeypatch.setattr(sparse, "_SCORE_BYTES", 1)
    monkeypatch.setattr(sparse, "_SELECT_BLOCK", 256 if DEVICE.type == "cuda" else 64)
    assert_matches_reference(TINY, SPANS, dtype, as_graph=True, exact=True, interleaved=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("spec", "as_graph"), [(DEEPSEEK_V32, False), (GLM_5, True)], ids=["V3.2", "GLM-5"])
def test_the_real_shapes_match_the_reference(spec, as_graph):
    options = {"page_size": 16, "exact": True, "interleaved": spec is GLM_5}
    assert_matches_reference(spec, LONG_SPANS, torch.bfloat16, as_graph, **options)


def test_an_indexer_shape_that_the_kernels_lack_is_refused():
    with pytest.raises(SetupError, match=r"index_n_heads and index_head_dim .* not 24 and 32"):
        TritonKernels(DEVICE, torch.float32).sparse_mla(MlaHeadShape(3, 32, 16, 0.2, IndexerShape(24, 32, 8)))
