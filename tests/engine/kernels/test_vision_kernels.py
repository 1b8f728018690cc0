"""The vision tower's attention and RoPE kernels against their references."""

from itertools import accumulate

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, assert_close, random
from twostroke.engine.kernels.reference import vision as reference
from twostroke.engine.kernels.vision import attention
from twostroke.engine.kernels.vision.attention import encoder_attention
from twostroke.engine.kernels.vision.rope import rotate_halves

GPU_SIZES = [(72, torch.bfloat16), (64, torch.bfloat16), (80, torch.float16), (104, torch.bfloat16)]


@pytest.mark.parametrize(
    ("size", "dtype", "lengths"),
    [
        (20, torch.float32, [37]),
        (12, torch.float32, [32]),
        (12, torch.float32, [9, 1, 4]),
        (12, torch.float32, [5, 5]),
    ]
    + [
        pytest.param(*each, lengths, marks=pytest.mark.gpu)
        for each in GPU_SIZES
        for lengths in ([1031], [64], [16], [576, 576], [1031, 1, 64, 200])
    ],
)
def test_attention_within_each_sequence(size, dtype, lengths):
    torch.manual_seed(0)
    query, key, value = random(sum(lengths), 6, size, dtype=dtype).split(2, 1)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    encoder_attention(query, key, value, out := query.new_empty(query.shape), bounds, max(lengths), 0.2)
    for q, k, v, attended in zip(*(each.split(lengths) for each in (query, key, value, out)), strict=True):
        weights = (torch.einsum("qhd,khd->hqk", q.float(), k.float()) * 0.2).softmax(-1)
        assert_close(attended, torch.einsum("hqk,khd->qhd", weights, v.float()))


@pytest.mark.parametrize("size", [72, 80])
def test_the_case_that_ptxas_miscompiles_does_not_reach_the_kernel(size, monkeypatch):
    monkeypatch.setattr(attention, "_encoder_attention", None)
    test_attention_within_each_sequence(size, torch.float16, [100])


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(12, torch.float32), *(pytest.param(*each, marks=pytest.mark.gpu) for each in GPU_SIZES)],
)
def test_rope_turns_only_the_queries_and_keys(size, dtype):
    torch.manual_seed(0)
    qkv, angles = random(5, 48, size, dtype=dtype), random(5, size // 2).repeat(1, 2)
    expected = qkv.clone()
    rotate_halves(qkv[:, :32], angles.cos(), angles.sin())
    reference.rotate_halves(expected[:, :32], angles.cos(), angles.sin())
    assert_close(qkv, expected)
