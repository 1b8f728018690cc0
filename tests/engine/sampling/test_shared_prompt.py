"""The samples of a long prompt share one copy of it, which does not change their answers."""

import itertools

from support.harness.real_engine import tokens_of
from support.models.tiny_models import random_prompts
from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.engine import request as request_module
from twostroke.engine.request import MIN_SHARED_PROMPT_TOKENS, Request, SampleTokens, sampling_of


def test_every_slice_of_sample_tokens_equals_that_of_a_list():
    tokens, expected = SampleTokens([1, 2, 3]), [1, 2, 3, 4, 5]
    tokens.append(4)
    tokens.append(5)
    assert len(tokens) == 5
    for start, stop in itertools.product([None, *range(-6, 7)], repeat=2):
        assert tokens[start:stop] == expected[start:stop], (start, stop)


def test_the_samples_of_a_long_prompt_do_not_copy_it():
    prompt = [7] * MIN_SHARED_PROMPT_TOKENS
    request = Request("r", prompt, Sampling(4, samples=2, presence_penalty=1))
    first, second = request.fork(0), request.fork(1)
    first.append(9, None)
    assert all(sample.processor_inputs([])[0].prompt is prompt for sample in (first, second))
    assert (first.tokens[-2:], second.tokens[-2:], len(prompt)) == ([7, 9], [7, 7], MIN_SHARED_PROMPT_TOKENS)


def test_samples_that_share_a_prompt_equal_separate_requests(tight, monkeypatch):
    monkeypatch.setattr(request_module, "MIN_SHARED_PROMPT_TOKENS", 1)
    (prompt,) = random_prompts(45)
    sampling = Sampling(40, 1.0, seed=3, samples=6, repetition_penalty=1.5, frequency_penalty=0.5)
    before = tight.status().stats.num_retractions_total
    (together,) = tight.run(Submit("", prompt, sampling))
    assert tight.status().stats.num_retractions_total > before
    apart = tight.run(*(Submit("", prompt, sampling_of(sampling, sample)) for sample in range(6)))
    assert [tokens_of(together, sample) for sample in range(6)] == list(map(tokens_of, apart))
