"""Penalties, bias, min_new_tokens and several samples, on a whole engine in float32."""

import pytest
import torch
from msgspec.structs import replace

from support.harness.real_engine import tokens_of
from support.models.tiny_models import random_prompts, reference_model, reference_tokens
from support.servers.processes import wait_until
from twostroke.common.protocol.engine import Cancel, Sampling, Submit


def generated(model, prompt, sampling):
    """transformers' own greedy answer. It has no presence or frequency penalty, so those are added here."""

    def penalise(ids, scores):
        counts = ids[0, len(prompt) :].bincount(minlength=scores.shape[1])
        return scores - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty

    ids = torch.tensor([prompt])
    output = reference_model(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=sampling.max_new_tokens,
        min_new_tokens=sampling.min_new_tokens,
        eos_token_id=sorted(sampling.stop_token_ids) or None,
        pad_token_id=0,
        repetition_penalty=sampling.repetition_penalty,
        sequence_bias={(token,): bias for token, bias in sampling.logit_bias} or None,
        logits_processor=[penalise],
    )
    return output[0, len(prompt) :].tolist()


def test_penalties_bias_and_min_new_tokens_equal_transformers_through_retractions(model, tight):
    prompts = random_prompts(*[31] * 8, seed=2)
    everything = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.3}
    samplings = [
        Sampling(40, repetition_penalty=1.7),
        Sampling(40, repetition_penalty=0.6),
        Sampling(40),
        Sampling(40, presence_penalty=2.0),
        Sampling(40, logit_bias=((9, 100.0),), stop_token_ids=frozenset([9, 10]), min_new_tokens=25),
        Sampling(40, logit_bias=((9, 6.0), (10, 5.0)), frequency_penalty=0.7),
        Sampling(40, logit_bias=((reference_tokens(model, prompts[6], 1)[0], -100.0),)),
        Sampling(40, logit_bias=((9, 2.5),), **everything),
    ]
    before = tight.status().stats.num_retractions_total
    answers = tight.run(*(Submit("", *pair) for pair in zip(prompts, samplings, strict=True)))
    assert tight.status().stats.num_retractions_total > before
    for prompt, sampling, events in zip(prompts, samplings, answers, strict=True):
        assert tokens_of(events) == generated(model, prompt, sampling), sampling
        assert (tokens_of(events) == reference_tokens(model, prompt, 40)) == (sampling == Sampling(40))
    assert len(answers[4]) == 26


@pytest.mark.parametrize("only_the_best", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_filters_apply_after_penalties(model, tight, only_the_best):
    (prompt,), greedy = random_prompts(60), Sampling(12, repetition_penalty=3.0, logit_bias=((9, 9.0),))
    (events,) = tight.run(Submit("", prompt, replace(greedy, temperature=2.0, **only_the_best)))
    assert tokens_of(events) == generated(model, prompt, greedy)


def test_the_smallest_repetition_penalty_repeats_the_prompt(tight):
    (prompt,) = random_prompts(30)
    (events,) = tight.run(Submit("", prompt, Sampling(5, temperature=1e-4, repetition_penalty=5e-324)))
    assert set(tokens_of(events)) <= set(prompt)


@pytest.mark.parametrize("length", [32, 37])
def test_a_sample_depends_on_its_index_and_not_on_how_many_there_are(tight, length):
    (prompt,), one = random_prompts(length), Sampling(14, temperature=1.5, seed=4, presence_penalty=0.4)
    alone, few, many = (tight.run(Submit("", prompt, replace(one, samples=n)))[0] for n in (1, 3, 70))
    answers = [tokens_of(many, sample) for sample in range(70)]
    assert answers[:3] == [tokens_of(few, sample) for sample in range(3)] and answers[0] == tokens_of(alone)
    assert len(set(map(tuple, answers))) == 70
    assert [(event.sample, event.position) for event in many[:70]] == [(sample, 0) for sample in range(70)]


def test_greedy_samples_all_equal_transformers_and_the_prompt_is_computed_once(model, tight):
    (prompt,), before = random_prompts(83, seed=8), tight.status().stats.prompt_tokens_computed_total
    (events,) = tight.run(Submit("", prompt, Sampling(10, samples=20)))
    assert [tokens_of(events, sample) for sample in range(20)] == [reference_tokens(model, prompt, 10)] * 20
    assert tight.status().stats.prompt_tokens_computed_total == before + 83


def test_one_sample_can_be_cancelled_and_then_the_rest(tight):
    submit = tight.submit(Submit("", [1, 2, 3], Sampling(90, samples=3)))
    for sample in (0, 0, 7):
        tight.send(Cancel(submit.request_id, sample))
    events = tight.wait_for(submit, samples=2)
    assert {event.sample for event in events if event.finish} == {1, 2}

    submit = tight.submit(Submit("", [1, 2, 3], Sampling(300, samples=2)))
    for sample in (1, 0):
        tight.send(Cancel(submit.request_id, sample))
    wait_until(lambda: not (stats := tight.status().stats).kv_pages_held + stats.num_queue_reqs)
    assert not any(event.finish for event in tight.events[submit.request_id])
