"""Tests the kernel that copies byte ranges within a GPU. Without a GPU it runs in Triton's interpreter."""

import numpy as np
import pytest
import torch

from support.gpu.kernel_cases import DEVICE
from twostroke.transfer.transports.cuda_ipc import copy_kernel


@pytest.mark.parametrize("parts", [2, pytest.param(1024, marks=pytest.mark.gpu)])
def test_each_range_lands_and_nothing_else_is_written(parts, monkeypatch):
    monkeypatch.setattr(copy_kernel, "_MAX_PROGRAMS_PER_RANGE", parts)
    ranges = [(16, 2**18, 5 * 2**15 + 48), (0, 32, 16), (2**17, 64, 2**15), (48, 0, 0)]
    source = torch.randint(1, 256, (2**19,), dtype=torch.uint8, device=DEVICE)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    for start, to, size in ranges:
        expected[to : to + size] = source[start : start + size]
    copy_kernel.copy_ranges(np.add(ranges, [source.data_ptr(), target.data_ptr(), 0]), source.device)
    assert torch.equal(target, expected)
