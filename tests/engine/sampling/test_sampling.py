"""What is sampled follows the distribution that transformers' filters leave."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.sampling.seeding import DRAW_COLUMNS, is_filtered, pack_draw

DRAWS = 20_000


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    "chosen",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.15},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_distribution(chosen, varying):
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(1, **chosen)
    scores = logits / sampling.temperature
    warpers = (
        TopKLogitsWarper(sampling.top_k or 40),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    )
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0] * DRAWS

    packed = bytearray().join(
        pack_draw(0, Sampling(1, seed=n, **chosen), 0) if varying == "seed" else pack_draw(0, sampling, n)
        for n in range(DRAWS)
    )
    draws = torch.from_numpy(np.frombuffer(packed, np.int32).reshape(-1, DRAW_COLUMNS))
    last = torch.zeros(1, dtype=torch.int32)
    tokens = TorchKernels().sample(logits.expand(DRAWS, -1), draws, last, is_filtered(sampling), True)
    counts = tokens.bincount(minlength=40)

    kept = expected > 0
    assert counts[~kept].sum() == 0
    freedom = int(kept.sum()) - 1
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5
