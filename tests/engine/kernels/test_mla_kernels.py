"""Tests the MLA kernels against the reference back end."""

import numpy as np
import pytest
import torch

from support.gpu.kernel_cases import DEVICE, RAGGED, assert_close, host_batch
from support.gpu.mla_cases import MlaStep
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.mla import backend, metadata
from twostroke.engine.kernels.mla.interface import MlaHeadShape
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

TINY = MlaHeadShape(2, 32, 16, 48, 16, 0.1)
MIXED = [(70, 1), (0, 5), (9, 2), (0, 1)]  # start, count


@pytest.mark.parametrize("fp8", [False, True])
def test_a(fp8):
    step = MlaStep(TINY, MIXED, torch.float32, 4, fp8, fp8)
    assert_close(step.run(TritonKernels(DEVICE, torch.float32), fp8)[0], step.run(TorchKernels())[0])


def test_b(monkeypatch):
    monkeypatch.setattr(backend, "WORKSPACE_BYTES", 1)
    step = MlaStep(TINY, [(100, 70)], torch.float32, 4)
    assert_close(step.run(TritonKernels(DEVICE, torch.float32))[0], step.run(TorchKernels())[0])
