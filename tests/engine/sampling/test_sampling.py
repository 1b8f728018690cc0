"""Sampled tokens follow the distribution that transformers' filters leave."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.sampling.seeding import draw_table, has_filters, pack_draw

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
def test_sampled_tokens_follow_the_filtered_softmax(chosen, varying):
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

    keys = [(Sampling(1, seed=n, **chosen), 0) if varying == "seed" else (sampling, n) for n in range(DRAWS)]
    table = draw_table([pack_draw(0, each, position, 0) for each, position in keys])
    last = torch.zeros(1, dtype=torch.int32)
    tokens = TorchKernels().sample(logits, torch.from_numpy(table), last, has_filters(table), True)
    counts = tokens.bincount(minlength=40)

    kept = expected > 0
    assert counts[~kept].sum() == 0
    freedom = int(kept.sum()) - 1
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5
