"""Long prefill chunks convert an FP8 cache before attention, which changes no bit of the result."""

import pytest
import torch

from support.gpu.invariant_attention_cases import MhaRequests, Step
from support.gpu.kernel_cases import DEVICE
from twostroke.engine.kernels.attention import widened_cache
from twostroke.engine.kernels.attention.interface import MhaHeadShape
from twostroke.engine.kernels.triton_backend import TritonKernels


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "page_size", "window", "dtype"),
    [
        ((64, 8, 128), 16, None, torch.bfloat16),
        ((10, 2, 80), 4, 300, torch.float16),
        ((8, 4, 256), 256, 1000, torch.bfloat16),
    ],
)
def test_a_long_chunk_beside_other_spans(monkeypatch, heads, page_size, window, dtype):
    requests = MhaRequests(MhaHeadShape(*heads, has_fp8_cache=True), [2600] * 3, dtype, page_size, window)
    step, kernels = Step([(1, 700, 1), (0, 1333, 1201), (2, 37, 5)]), TritonKernels(DEVICE, dtype)
    widened, _ = requests.run(step, kernels)
    monkeypatch.setattr(widened_cache, "WIDENED_CACHE_BYTES", 0)
    assert torch.equal(torch.cat(widened), torch.cat(requests.run(step, kernels)[0]))
