"""An engine gives transformers' answers for each vision-language family."""

import pytest
import torch

from support.harness.real_engine import served, tokens_of
from support.models.tiny_models import random_prompts
from support.models.vision_models import (
    VISION_FAMILIES,
    is_greedy_answer,
    picture,
    prompt_of,
    reference_logits,
)
from twostroke.common.protocol.engine import Sampling, Scoring, Submit, unpack_logprobs

WIDE, TALL, SMALL = picture(72, 40, 1), picture(33, 70, 2), picture(24, 24, 3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def submit_of(prompt, count=8, **sampling):
    return Submit("", prompt.tokens, Sampling(count, **sampling), images=prompt.images)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_answers_are_transformers(vision_model, family, device):
    """The chunks of 23 tokens end inside images, or beside them where an image cannot be cut."""
    model, (before, between, after) = vision_model(family), random_prompts(21, 3, 30)
    first = prompt_of(model, before, WIDE, between, TALL, after)
    prompts = [first, prompt_of(model, SMALL), prompt_of(model, after)]
    with served(model, device=device, dtype="float32", chunked_prefill_size=23) as client:
        answers = [tokens_of(events) for events in client.run(*map(submit_of, prompts))]
        assert all(is_greedy_answer(model, *each) for each in zip(prompts, answers, strict=True))
        assert client.status().stats.images_encoded_total == 3

        (events,) = client.run(submit_of(first, 1, scoring=Scoring(prompt_from=1)))
        expected = reference_logits(model, first).log_softmax(-1)[
            range(len(first.tokens) - 1), first.tokens[1:]
        ]
        logprobs = [unpack_logprobs(each).logprob for each in events[0].prompt_logprobs]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=2e-4, rtol=0)

        # This prompt's cached prefix ends inside its first image.
        branch = prompt_of(model, before, WIDE, between[:1], SMALL, after)
        (events,) = client.run(submit_of(branch))
        assert is_greedy_answer(model, branch, tokens_of(events))
        assert client.status().stats.images_encoded_total == 3
