"""Attention ranks agree on every step's sizes, in whatever order their messages arrive."""

import random
from collections import defaultdict, deque

import pytest

from twostroke.common.protocol.engine import Sampling
from twostroke.engine.data_parallel.agreement import StepAgreement, size_of_step
from twostroke.engine.scheduler.output import (
    LAST_SAMPLED,
    ImageSpan,
    ImageStep,
    SchedulerOutput,
    Speculation,
    StepSize,
    TokenSpan,
    draft_placeholders,
)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_all_ranks_take_the_same_steps_and_then_fall_silent(size):
    for seed in range(50):
        rng, links = random.Random(seed), defaultdict(deque)
        ranks = [
            StepAgreement(
                rank, size, lambda to, message, rank=rank, links=links: links[rank, to].append(message)
            )
            for rank in range(size)
        ]
        batches = [[rng.randint(1, 9) for _ in range(rng.choice([0, 1, 6]))] for _ in ranks]
        left, steps, waiting = [deque(each) for each in batches], [[] for _ in ranks], set()
        while any(left) or waiting or any(links.values()) or any(each.is_called for each in ranks):
            rank = rng.randrange(size)
            if rng.random() < 0.5:
                if link := links[rng.randrange(size), rank]:
                    ranks[rank].receive(link.popleft())
            elif rank in waiting:
                if sizes := ranks[rank].take_sizes():
                    steps[rank].append([each.num_tokens for each in sizes])
                    waiting.remove(rank)
            elif left[rank] or ranks[rank].is_called:
                ranks[rank].propose(StepSize(left[rank].popleft() if left[rank] else 0))
                waiting.add(rank)
        assert all(each == steps[0] for each in steps) and all(map(any, steps[0]))
        assert [[step[rank] for step in steps[0] if step[rank]] for rank in range(size)] == batches


def test_a_step_s_size_counts_drafts_as_decode_and_images_as_prefill():
    decodes = [TokenSpan(0, 9, [LAST_SAMPLED, *draft_placeholders(n)], Sampling(1)) for n in (3, 0, 1)]
    plan = Speculation(3, [0, 0, 0])
    assert size_of_step(SchedulerOutput()) == StepSize(0)
    assert size_of_step(SchedulerOutput(decodes, speculation=plan)) == StepSize(7, False, [2, 1, 1])
    with_prompt = SchedulerOutput([*decodes, TokenSpan(1, 0, [5, 6], None)], speculation=plan)
    assert size_of_step(with_prompt) == StepSize(9, True, [2, 1, 1])
    images = ImageStep(spans=[ImageSpan(0, 9, 1, b"key", 0, 0, 1)])
    assert size_of_step(SchedulerOutput([TokenSpan(0, 9, [5], None)], images=images)) == StepSize(
        1, True, has_images=True
    )
