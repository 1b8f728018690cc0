"""Bidirectional attention within an image: every back end against a softmax with an explicit mask."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, assert_close, paged_batch, random
from twostroke.engine.kernels.attention.interface import MhaHeadShape, Rope
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

# A span's start and length, and the first and last position of each image. One span starts inside an image.
SHORT = {(9, 1): [], (20, 50): [(14, 24), (30, 67)], (0, 4): []}
LONG = {(90, 1): [], (0, 900): [(3, 258), (261, 516), (620, 899)], (1000, 333): [(900, 1179)], (7, 40): []}


def check_step(kernels, spec, spans, window, dtype):
    torch.manual_seed(0)
    backend, kv_heads, size = kernels.attention.for_mha(spec), spec.num_kv_heads, spec.head_size
    batch, pool = paged_batch(kernels, list(spans), kv_heads, size, 16, dtype, padding=2)
    kv, qkv = pool[:, :, 1], random(len(batch.tokens), spec.num_heads + 2 * kv_heads, size, dtype=dtype)
    batch.last_visible = batch.positions.clone()
    for row, images in enumerate(spans.values()):
        for first, last in images:
            inside = (batch.rows == row) & (batch.positions >= first) & (batch.positions <= last)
            batch.last_visible[inside] = last
    backend.rope_and_store(qkv, kv, batch, Rope(random(1400, size).sin(), None, None, 1e-6), None)
    out = backend.attend(qkv, kv, batch, None, window)
    for row, (start, count) in enumerate(spans):
        own, at = batch.rows == row, torch.arange(start + count, device=DEVICE)
        context = kv[batch.page_table[row, at // 16], :, :, at % 16].float()
        keys, values = context.repeat_interleave(spec.num_heads // kv_heads, 1).unbind(2)
        scores = torch.einsum("qhd,khd->hqk", qkv[own, : spec.num_heads].float(), keys) / size**0.5
        visible = at <= batch.last_visible[own, None]
        if window:
            visible &= at > batch.positions[own, None] - window
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        assert_close(out[own], torch.einsum("hqk,khd->qhd", weights, values).flatten(1))


@pytest.mark.parametrize("window", [None, 100])
def test_the_reference(window):
    check_step(TorchKernels(), MhaHeadShape(2, 1, 16, is_bidirectional=True), LONG, window, torch.float32)


def test_the_general_kernel():
    spec = MhaHeadShape(2, 1, 16, is_bidirectional=True)
    check_step(TritonKernels(DEVICE, torch.float32), spec, SHORT, 24, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "window"),
    [((16, 8, 256), 1024), ((8, 4, 256), None), ((32, 16, 128), 100), ((16, 2, 512), None)],
)
def test_the_gpu_kernels(heads, window):
    spec = MhaHeadShape(*heads, is_bidirectional=True)
    check_step(TritonKernels(DEVICE, torch.bfloat16), spec, LONG, window, torch.bfloat16)
