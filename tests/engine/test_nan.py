"""NaN from the model ends the engine before anything of that step is sent. Nothing else does."""

import itertools

import pytest
import torch
from llguidance import LLMatcher

from support.engines import LocalEngine, tokens_of
from support.tiny_models import EOS, VOCAB_SIZE, random_prompts, reference_tokens
from twostroke.common.errors import SetupError
from twostroke.common.messages import Sampling, Scoring, Submit
from twostroke.engine.request import Request


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def local(request, model):
    return LocalEngine(model, device=request.param, max_running_requests=8, chunked_prefill_size=50)


def spoil_logits(local, value, calls):
    """One logit of each row, in those calls of the head."""
    model, counted = local.loaded.runner._model, itertools.count()

    def head(hidden, real=model.head):
        logits = real(hidden)
        if next(counted) in calls:
            logits[:, 7] = value
        return logits

    model.head = head


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(
    "more",
    [{}, {"temperature": 1.0, "top_p": 0.5}, {"logit_bias": ((7, -100.0),)}, {"samples": 2}],
    ids=str,
)
def test_no_token_comes_of_nan_logits(local, step, more):
    spoil_logits(local, torch.nan, [step])
    with pytest.raises(SetupError, match="the model's logits turned NaN"):
        local.generate(random_prompts(20), Sampling(9, **more))
    positions = [event.position for _, event in local.scheduler.outbox]
    assert positions == sorted([*range(step)] * more.get("samples", 1))


def test_nan_logprobs_of_a_prompt_are_not_sent(local):
    spoil_logits(local, torch.nan, [0])
    with pytest.raises(SetupError, match="the model's logits turned NaN"):
        local.generate(random_prompts(20), Sampling(1, scoring=Scoring(prompt_from=1)))
    assert not local.scheduler.outbox


def test_a_nan_embedding_is_not_sent(local):
    local.loaded.runner._model._final_norm.weight[5] = torch.nan
    local.scheduler.add(Request("r", [1, 2, 3], Sampling(1), embed=True))
    with pytest.raises(SetupError, match="the model's embeddings turned NaN"):
        local.generate([], [])
    assert not local.scheduler.outbox


def test_nan_that_nobody_reads_is_harmless(local, model):
    """A failed prefill worker leaves such pages on a decode worker. The scratch page is spoilt too."""
    local.loaded.runner._kv.fill_(torch.nan)
    prompts = random_prompts(1, 15, 16, 17, 130)
    answers = local.generate(prompts, [Sampling(20, samples=1 + index % 2) for index in range(5)])
    assert answers[::2] == [reference_tokens(model, prompt, 20) for prompt in prompts[::2]]
    assert local.stats.generation_tokens_total == 7 * 20


def test_a_nan_that_shaping_makes_is_passed_over(local, model):
    """An infinite logit, held back by a bias of minus infinity."""
    spoil_logits(local, torch.inf, range(5))
    (prompt,), held_back = random_prompts(20), Sampling(5, stop_token_ids=frozenset([7]), min_new_tokens=5)
    assert local.generate([prompt], held_back) == [reference_tokens(model, prompt, 5)]


def test_the_most_extreme_wishes_harm_nobody(model, tight):
    everything = range(VOCAB_SIZE)
    penalties = [
        {"repetition_penalty": repetition, "presence_penalty": other, "frequency_penalty": other}
        for repetition, other in ((5e-324, -2.0), (100.0, 2.0))
    ]
    biases = [{"logit_bias": tuple((token, bias) for token in everything)} for bias in (-100.0, 100.0)]
    draws = [{}, {"temperature": 1e-5, "top_p": 5e-324}, {"temperature": 100.0, "top_k": 1, "min_p": 1.0}]
    bans = [
        {"stop_token_ids": frozenset(everything[1:]), "min_new_tokens": 6},
        {"grammar": LLMatcher.grammar_from_regex("a+"), "min_new_tokens": 6, "scoring": Scoring(3)},
    ]
    submits = [
        Submit("", [0, EOS, 64], Sampling(6, **a | b | c | d))
        for a, b, c, d in itertools.product(penalties, biases, draws, bans)
    ]
    (prompt,) = random_prompts(20)
    bystander, *answers = tight.run(Submit("", prompt, Sampling(30)), *submits)
    assert tokens_of(bystander) == reference_tokens(model, prompt, 30)
    assert [tokens_of(events) for events in answers] == [[0] * 6, [64] * 6] * (len(submits) // 2)
