"""Tests the MLA kernels against the reference back end, and the tables that drive them."""

import numpy as np
import pytest
import torch

from support.gpu.kernel_cases import DEVICE, RAGGED
from support.gpu.mla_cases import MlaStep
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.mla import backend, metadata
from twostroke.engine.kernels.mla.interface import MlaHeadShape
from twostroke.engine.kernels.triton_backend import TritonKernels

TINY = MlaHeadShape(2, 32, 16, 48, 16, 0.1)
MIXED = [(70, 1), (0, 5), (9, 2), (0, 1)]  # start, count; only the second span is expanded
REAL_SHAPES = {
    "V2-Lite": MlaHeadShape(16, 512, 64, 128, 128, 0.07),
    "V3": MlaHeadShape(128, 512, 64, 128, 128, 0.07),
    "GLM-4.7-Flash": MlaHeadShape(20, 512, 64, 192, 256, 0.06),
    "GLM-4.7-Flash on 4 ranks": MlaHeadShape(5, 512, 64, 192, 256, 0.06),
    "general kernels": MlaHeadShape(40, 256, 32, 64, 64, 0.1),
}


@pytest.mark.parametrize("fp8", [False, True], ids=["eager", "FP8 in a graph"])
def test_a_step_that_takes_both_paths_matches_the_reference(fp8):
    MlaStep(TINY, MIXED, torch.float32, 4, fp8, interleaved=fp8).assert_matches_reference(as_graph=fp8)


def test_a_context_that_outgrows_the_workspace_is_attended_in_passes(monkeypatch):
    monkeypatch.setattr(backend, "WORKSPACE_VALUES", 1)
    shape = MlaHeadShape(1, 16, 16, 16, 16, 0.2)
    MlaStep(shape, [(60, 70)], torch.float32, page_size=3).assert_matches_reference()


def test_heads_of_an_odd_size_attend_on_the_latent():
    MlaStep(MlaHeadShape(1, 16, 16, 24, 20, 0.2), [(0, 3)], torch.float32).assert_matches_reference()


def test_nan_in_one_context_reaches_no_other_token():
    step = MlaStep(MlaHeadShape(1, 16, 16, 16, 16, 0.2), [(3, 1), (70, 1), (5, 1)], torch.float32)
    clean, _ = step.run(TritonKernels(DEVICE, torch.float32))
    step.pool[step.table[1, 0], 1, 0] = torch.nan
    poisoned, _ = step.run(TritonKernels(DEVICE, torch.float32))
    assert poisoned[1].isnan().all() and torch.equal(poisoned[::2], clean[::2])


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "FP8"])
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_the_real_shapes_match_the_reference(name, fp8):
    MlaStep(REAL_SHAPES[name], [*RAGGED, (1000, 257)], torch.bfloat16, fp8=fp8).assert_matches_reference(fp8)


@pytest.mark.gpu
def test_long_contexts_in_float16_match_the_reference():
    spans = [(20_000, 1), (21_000, 1100), (0, 700), (9000, 40)]
    MlaStep(REAL_SHAPES["V2-Lite"], spans, torch.float16, page_size=3).assert_matches_reference()


@pytest.mark.parametrize("num_programs", [1, 7, 264])
def test_the_splits_cover_each_context_once_and_share_the_work_evenly(num_programs):
    lengths = np.array([1, 64, 65, 20_000, 128, 700], np.int32)
    order = np.arange(len(lengths), dtype=np.int32)
    tokens, splits, schedule = metadata.build_latent_tables(
        order, np.ones_like(order), order, lengths, num_programs
    )
    assert tokens.flags.c_contiguous and splits.flags.c_contiguous
    for token, first, end in tokens:
        assert set(splits[first:end, 0]) == {token}
        assert [0, *splits[first:end, 3]] == [*splits[first:end, 2], lengths[token]]
    assert list(schedule[[0, 1, -1]]) == [len(lengths), 0, len(splits)]
    assert len(splits) <= len(lengths) + num_programs
    keys = np.append(0, (splits[:, 3] - splits[:, 2]).cumsum())[schedule[1:]]
    allowance = (2 * len(lengths) / num_programs + 1) * metadata.SPLIT_KEYS
    assert np.diff(keys).max() <= lengths.sum() / num_programs + allowance


def test_an_unsupported_mla_shape_is_refused():
    with pytest.raises(SetupError, match=r"kv_lora_rank .* not 384 and 64"):
        TritonKernels(DEVICE, torch.float32).mla(MlaHeadShape(16, 384, 64, 128, 128, 1.0))
