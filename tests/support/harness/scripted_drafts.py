"""Lets a test choose the drafts of a real engine that has n-gram speculation."""

import random

import torch

from twostroke.engine.runner.row_state import NO_DRAFT

ALWAYS_NGRAM = {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}


def script_drafts(patch, runner, propose):
    """Makes `propose(tokens)` the draft that follows a request's tokens, which it reads from the device."""
    drafter, state = runner.speculation.drafter, runner.row_state
    look_up = type(drafter).draft

    def draft(plan, drafts):
        look_up(drafter, plan, drafts)  # which also records each request's last token
        for span, slack in drafts:
            last = span.start - slack + int(state.num_kept[span.row])
            tokens = propose(drafter._history[span.row, : last + 1].tolist()) + [NO_DRAFT] * state.max_drafts
            state.drafts[:, span.row] = torch.tensor(tokens[: state.max_drafts])

    patch.setattr(drafter, "draft", draft)


def mostly_right(answers):
    """Returns a `propose` that continues one of `answers`, with one token in four spoilt."""
    rng = random.Random(0)

    def propose(tokens):
        whole = next((each for each in answers if each[: len(tokens)] == tokens), [])
        return [token ^ (rng.random() < 0.25) for token in whole[len(tokens) :][:15]]

    return propose
