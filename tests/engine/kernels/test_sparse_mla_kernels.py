"""Sparse MLA's Triton kernels against the reference: the stored keys, the selection and the attention."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES
from support.gpu.mla_cases import MlaStep
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.mla import sparse
from twostroke.engine.kernels.mla.interface import IndexerShape, MlaHeadShape
from twostroke.engine.kernels.triton_backend import TritonKernels

TINY = MlaHeadShape(1, 32, 16, 16, 16, 0.2, IndexerShape(16, 32, 20))
SPANS = [(150, 1), (9, 13), (5, 1), (70, 2)]  # start, count; the second span outgrows the top 20
DEEPSEEK_V32 = MlaHeadShape(16, 512, 64, 128, 128, 0.07, IndexerShape(64, 128, 2048))  # with --tp-size 8
GLM_5 = MlaHeadShape(8, 512, 64, 192, 256, 0.06, IndexerShape(32, 128, 2048))
LONG_SPANS = [(9000, 1), (2030, 37), (5, 1), (4500, 3), (1700, 400)]


def test_a_ragged_step_matches_the_reference():
    MlaStep(TINY, SPANS, torch.float32, page_size=3, interleaved=False).assert_matches_reference()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_graph_with_an_fp8_cache_breaks_ties_alike_across_chunks_and_blocks(monkeypatch, dtype):
    monkeypatch.setattr(sparse, "_SCORE_BYTES", 1)
    monkeypatch.setattr(sparse, "_SELECT_BLOCK", 256 if DEVICE.type == "cuda" else 64)
    MlaStep(TINY, SPANS, dtype, page_size=4, fp8=True, exact=True).assert_matches_reference(as_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "fp8"), [(DEEPSEEK_V32, False), (GLM_5, True)], ids=["V3.2", "GLM-5"])
def test_the_real_shapes_match_the_reference(shape, fp8):
    step = MlaStep(shape, LONG_SPANS, torch.bfloat16, fp8=fp8, interleaved=shape is GLM_5, exact=True)
    step.assert_matches_reference(as_graph=fp8)


def test_an_indexer_shape_that_the_kernels_lack_is_refused():
    shape = MlaHeadShape(3, 32, 16, 16, 16, 0.2, IndexerShape(24, 32, 8))
    with pytest.raises(SetupError, match=r"index_n_heads and index_head_dim .* not 24 and 32"):
        TritonKernels(DEVICE, torch.float32).sparse_mla(shape)
