"""Tests the kernels of speculation against their references, and the drafts that follow from them."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels import sampling, speculation
from twostroke.engine.kernels.reference import backend
from twostroke.engine.runner.row_state import NO_DRAFT, RowState
from twostroke.engine.sampling.seeding import draw_table, pack_draw
from twostroke.engine.scheduler.output import Speculation, TokenSpan
from twostroke.engine.speculation.drafter import Draft
from twostroke.engine.speculation.ngram import NgramDrafter


@pytest.mark.parametrize("num_tokens", [1, 131])
def test_a_batch_gets_its_rows_positions_and_tokens(num_tokens):
    torch.manual_seed(0)
    state, rows = torch.randint(NO_DRAFT, 99, (5, 8)), torch.randint(7, (num_tokens,))
    arguments = [
        each.int() for each in (torch.randint(-4, 3, (num_tokens,)), torch.arange(num_tokens), rows, state)
    ]
    on_device = [each.to(DEVICE, copy=True) for each in arguments]
    assert speculation.resolve_spans(*on_device, 6).tolist() == backend.resolve_spans(*arguments, 6).tolist()
    assert on_device[1].tolist() == arguments[1].tolist()


def test_a_drafts_filters_keep_the_same_likely_tokens_as_the_exact_ones():
    """The likely tokens are neighbours here, as they are in real vocabularies."""
    torch.manual_seed(0)
    logits = torch.randn(1, 12_288)
    logits[0, 100:110] += 9
    options = [{"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.5}] * 3
    packed = [pack_draw(0, Sampling(1, 0.7, seed=n, **each), 0, 0) for n, each in enumerate(options)]
    arguments = logits, torch.from_numpy(draw_table(packed)), torch.zeros(1, dtype=torch.int32)
    drafts = sampling.sample(*(each.to(DEVICE) for each in arguments), True, False, is_draft=True)
    assert drafts.tolist() == backend.sample(*arguments, True, False).tolist()
    assert drafts.tolist() != backend.sample(*arguments, False, False).tolist()


def test_the_search_finds_the_latest_of_the_longest_matches():
    generator = torch.Generator().manual_seed(0)
    history = torch.stack(
        [torch.randint(size, (4501,), generator=generator) for size in (1, 2, 5, 60, 10**5)]
    )
    rows = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4])
    lasts = torch.tensor([0, 1, 2, 4500, 9, 2049, 30, 4500, 2048, 4500, 4500])
    arguments = [each.int() for each in (history, rows, lasts)]
    expected = backend.find_ngram(*arguments, 2, 8)
    assert (
        speculation.find_ngram(*(each.to(DEVICE) for each in arguments), 2, 8).tolist() == expected.tolist()
    )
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
    state = RowState(3, 4, backend.TorchKernels(), torch.device("cpu"))
    drafter, plan = (
        NgramDrafter(state, backend.TorchKernels(), 16),
        Speculation(4, histories=[(1, tokens[:-1])]),
    )
    drafter.prepare(plan, None)
    drafter.draft(plan, [Draft(TokenSpan(1, len(tokens) - 1, tokens[-1:], None), 0)])
    assert state.drafts[:, 1].tolist() == draft
