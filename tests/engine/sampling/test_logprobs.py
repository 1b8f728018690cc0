"""Logprobs and embeddings of a whole engine against transformers, in float32."""

import pytest
import torch

from support.harness.real_engine import LocalEngine, tokens_of
from support.models.tiny_models import VOCAB_SIZE, random_prompts, reference_model, reference_tokens
from support.servers.processes import wait_until
from twostroke.common.protocol.engine import (
    MAX_PROMPT_LOGPROBS,
    Cancel,
    Flush,
    Sampling,
    Scoring,
    Submit,
    unpack_logprobs,
)
from twostroke.deploy.simulator.model import stand_in_specs
from twostroke.engine.intake import build_request, validate_request
from twostroke.engine.sampling.logprobs import MAX_CHUNK_ROWS
from twostroke.engine.scheduler.config import SchedulerConfig


@torch.inference_mode()
def check_logprobs(model, submit, events):
    scoring, prompt = submit.sampling.scoring, submit.prompt
    assert [event.prompt_logprobs is not None for event in events].count(True) == bool(scoring.prompt_from)
    for sample in range(submit.sampling.samples):
        tokens = prompt + tokens_of(events, sample)
        found = [
            *map(unpack_logprobs, events[0].prompt_logprobs or []),
            *(e.logprobs for e in events if e.sample == sample),
        ]
        first = scoring.prompt_from or len(prompt)
        expected = reference_model(model)(torch.tensor([tokens])).logits[0, first - 1 : -1].log_softmax(-1)
        for ours, token, theirs in zip(found, tokens[first:], expected.tolist(), strict=True):
            named = [theirs[each] for each in (token, *ours.top_tokens, *scoring.token_ids)]
            assert [ours.logprob, *ours.top, *ours.of_token_ids] == pytest.approx(named, abs=1e-3)
            assert ours.top == pytest.approx(sorted(theirs, reverse=True)[: scoring.top], abs=1e-3)


def test_logprobs_are_the_model_s_own_in_chunks_from_the_cache_and_after_retractions(model, tight):
    scorings = [
        Scoring(),
        Scoring(128, (5, 5, 319), 1),
        Scoring(2, (), 34),
        Scoring(0, (7,), 1),
        Scoring(3, (), 20),
    ]
    with_options = {"temperature": 0.7, "top_k": 9, "frequency_penalty": 1.0, "logit_bias": ((5, 3.0),)}
    submits = [
        Submit("", prompt, Sampling(40, scoring=scoring, samples=1 + n % 2, **with_options if n > 1 else {}))
        for n, (prompt, scoring) in enumerate(zip(random_prompts(30, 150, 50, 1, 20), scorings, strict=True))
    ]
    plain, before = Submit("", submits[0].prompt, Sampling(40)), tight.status().stats.num_retractions_total
    *answers, unscored = tight.run(*submits, plain)
    assert tight.status().stats.num_retractions_total > before
    assert tokens_of(unscored) == tokens_of(answers[0]) and not any(event.logprobs for event in unscored)
    for submit, events in zip(submits, answers, strict=True):
        check_logprobs(model, submit, events)
    tight.run(submits[2])
    (again,) = tight.run(submits[2])
    assert again[0].cached_tokens == 32
    check_logprobs(model, submits[2], again)


def test_prompt_logprobs_are_computed_in_bounded_chunks(model):
    engine, heights = LocalEngine(model), []
    decoder = engine.loaded.runner._model
    decoder.compute_logits = lambda hidden, head=decoder.compute_logits: (
        heights.append(len(hidden)),
        head(hidden),
    )[1]
    engine.generate(random_prompts(500), Sampling(1, scoring=Scoring(prompt_from=1)))
    assert sum(heights) == 500 and max(heights) == MAX_CHUNK_ROWS


@torch.inference_mode()
def test_an_embedding_is_the_last_hidden_state(model, tight):
    prompts = random_prompts(1, 16, 141, seed=5)
    submits = [Submit("", prompt, Sampling(9), embed=True) for prompt in prompts]
    for cached in (0, 128):
        _, *answers = tight.run(Submit("", [1, 2], Sampling(9)), *submits)
        for prompt, (event,) in zip(prompts, answers, strict=True):
            expected = reference_model(model).model(torch.tensor([prompt])).last_hidden_state[0, -1]
            assert event.token is None and event.embedding == pytest.approx(expected.tolist(), abs=1e-3)
        assert event.cached_tokens == cached
    assert tight.run(Submit("", [1] * 320, Sampling(1), embed=True))[0][0].embedding


def test_a_flush_empties_the_cache_unless_a_page_is_held(tight):
    submit = Submit("", random_prompts(40, seed=6)[0], Sampling(1))
    assert [tight.run(submit)[0][0].cached_tokens for _ in range(2)] == [0, 32]
    assert tight.status(Flush).flushed
    assert tight.run(submit)[0][0].cached_tokens == 0
    running = tight.submit(Submit("", [1], Sampling(300, samples=100)))
    tight.receive()
    assert not tight.status(Flush).flushed
    tight.send(Cancel(running.request_id))
    wait_until(lambda: tight.status(Flush).flushed)


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"logit_bias": ((320, 1.0),)}, "320 is outside the vocabulary of 320, in logit_bias"),
        ({"stop_token_ids": frozenset([999])}, "999 is outside the vocabulary of 320, in stop_token_ids"),
        ({"scoring": Scoring(token_ids=(1, 320))}, "in the tokens to score"),
        ({"stop_token_ids": frozenset(range(VOCAB_SIZE)), "min_new_tokens": 1}, "leaves none to sample"),
    ],
)
def test_tokens_that_cannot_be_used_are_refused(tight, wishes, message):
    ((event,),) = tight.run(Submit("", [1], Sampling(2, **wishes)))
    assert event.failure.status == 400 and message in event.failure.message


def test_an_embedding_refuses_sampling_options(tight):
    for sampling in (Sampling(1, samples=2), Sampling(1, scoring=Scoring()), Sampling(1, grammar="")):
        ((event,),) = tight.run(Submit("", [1], sampling, embed=True))
        assert event.failure.status == 400 and "an embedding takes no" in event.failure.message


def test_too_many_prompt_logprobs_are_refused():
    def failure(prompt_from):
        submit = Submit("", [1] * 4098, Sampling(1, scoring=Scoring(128, (1,) * 127, prompt_from)))
        return validate_request(
            submit,
            build_request(submit, b"", frozenset()),
            VOCAB_SIZE,
            SchedulerConfig(stand_in_specs(page_size=16), 8192, 1, 1, 0),
        )

    assert failure(2) is None
    assert failure(1).status == 400
    assert f"4097 prompt tokens exceed the limit of {MAX_PROMPT_LOGPROBS}" in failure(1).message


def test_the_gpu_warm_up_does_not_change_later_outputs(model):
    engine, (prompt,) = LocalEngine(model), random_prompts(20)
    engine.loaded.runner.warm_up([2, 40], 100)
    assert engine.generate([prompt], Sampling(5, scoring=Scoring())) == [reference_tokens(model, prompt, 5)]


@pytest.mark.gpu
def test_every_feature_replays_graphs_and_never_waits_for_the_device(model):
    engine = LocalEngine(model, device="cuda")
    runner, replays = engine.loaded.runner, []
    replay = runner._graphs.replay
    runner._graphs.replay = lambda *args: (replays.append(replay(*args)), replays[-1])[1]
    with_options = Sampling(
        9, 1.0, 5, samples=3, repetition_penalty=1.2, logit_bias=((1, 2.0),), scoring=Scoring(2, (3,), 1)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.generate(random_prompts(20, 100), [Sampling(9), with_options])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert replays and all(hidden is not None for hidden in replays)
