"""Tests the n-gram drafter's search against its reference, and the drafts that follow from it."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE
from twostroke.engine.kernels import ngram
from twostroke.engine.kernels.reference import backend
from twostroke.engine.runner.row_state import NO_DRAFT, RowState
from twostroke.engine.scheduler.output import Speculation, TokenSpan
from twostroke.engine.speculation.drafter import Draft
from twostroke.engine.speculation.ngram import NgramDrafter


def test_the_search_finds_the_latest_of_the_longest_matches():
    generator = torch.Generator().manual_seed(0)
    history = torch.stack(
        [torch.randint(size, (4501,), generator=generator) for size in (1, 2, 5, 60, 10**5)]
    )
    rows = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4])
    lasts = torch.tensor([0, 1, 2, 4500, 9, 2049, 30, 4500, 2048, 4500, 4500])
    arguments = [each.int() for each in (history, rows, lasts)]
    expected = backend.find_ngram(*arguments, 2, 8)
    assert ngram.find_ngram(*(each.to(DEVICE) for each in arguments), 2, 8).tolist() == expected.tolist()
    assert expected[:4].tolist() == [-1, -1, 1, 4499] and expected[-1] == -1


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 9, 1, 2, 4, 8, 1, 2], [4, 8, 1, 2]),  # the latest
        ([7, 1, 2, 3, 9, 1, 2, 4, 7, 1, 2], [3, 9, 1, 2]),  # the longest
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([0, 0, 0], [0, 0, 0, 0]),
        ([1, 2, 3, 2], [NO_DRAFT] * 4),
        ([1, 1], [NO_DRAFT] * 4),
    ],
    ids=str,
)
def test_a_draft_is_what_followed_the_last_tokens_before(tokens, draft):
    state = RowState(3, 4, torch.device("cpu"))
    drafter, plan = (
        NgramDrafter(state, backend.TorchKernels(), 16),
        Speculation(4, histories=[(1, tokens[:-1])]),
    )
    drafter.prepare(plan, None)
    drafter.draft(plan, [Draft(TokenSpan(1, len(tokens) - 1, tokens[-1:], None), 0)])
    assert state.drafts[:, 1].tolist() == draft
