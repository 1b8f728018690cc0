"""A sample that is resumed after a failover continues exactly as the original, from any position."""

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from support.harness.real_engine import served, tokens_of
from support.models.tiny_models import EOS, random_prompts
from twostroke.common.protocol.engine import Resume, Sampling, Scoring, Submit

LENGTH = 20  # crosses a page's edge
FEW_TOKENS = {"logit_bias": tuple((token, 6.0) for token in range(64, 70))}  # so that penalties have work
EAGER = {"stop_token_ids": frozenset([EOS]), "min_new_tokens": 11, "logit_bias": ((EOS, 100.0),)}
GRAMMAR = {"grammar": LLMatcher.grammar_from_regex(r"\[([a-f]é[0-9]){3,}\]")}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 1.5, "frequency_penalty": 1.0}
FEATURES = {
    "seed": {"top_k": 50, "top_p": 0.9},
    **{name: {name: value} | FEW_TOKENS for name, value in PENALTIES.items()},
    "min_new_tokens": EAGER,
    "logit_bias": FEW_TOKENS,
    "grammar": GRAMMAR,
    "logprobs": {"scoring": Scoring(3, (5, EOS), prompt_from=1)},
    "samples": {"samples": 3},
    "all": PENALTIES | EAGER | GRAMMAR | {"samples": 3, "scoring": Scoring(2), "min_new_tokens": 17},
}


@pytest.fixture(scope="module")
def first(model):
    """The original engine. It differs from the one that resumes, so that one starts with a cold cache."""
    with served(model) as client:
        yield client


def summary(event):
    return event.sample, event.position, event.token, event.finish


def numbers(events):
    scores = [event.logprobs for event in events if event.logprobs]
    return [n for s in scores for n in (s.logprob, *s.top_tokens, *s.top, *s.of_token_ids)]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_sample_resumes_identically_from_every_position(first, tight, feature):
    prompt = [*random_prompts(20, seed=5)[0], 64, 65, 66]  # repetition counts these; the other two do not
    submit = Submit("", prompt, Sampling(LENGTH, 1.0, seed=9, **FEATURES[feature]))
    sample = submit.sampling.samples - 1
    whole = [event for event in first.run(submit)[0] if event.sample == sample]
    output = tokens_of(whole, sample)
    assert len(output) > 10
    if feature in PENALTIES:
        unpenalised = replace(submit, sampling=Sampling(LENGTH, 1.0, seed=9, **FEW_TOKENS))
        assert tokens_of(first.run(unpenalised)[0]) != output

    cuts = range(len(output))
    rests = tight.run(*(replace(submit, prompt=prompt + output[:n], resume=Resume(sample, n)) for n in cuts))
    for cut, rest in zip(cuts, rests, strict=True):
        assert list(map(summary, rest)) == list(map(summary, whole[cut:])), cut
        assert numbers(rest) == pytest.approx(numbers(whole[cut:]), abs=1e-3), cut
        assert all(event.prompt_logprobs is None for event in rest)


@pytest.mark.parametrize("resume", [Resume(2, 1), Resume(0, 4), Resume(0, 5)], ids=str)
def test_an_impossible_resume_position_is_refused(tight, resume):
    ((event,),) = tight.run(Submit("", [1, 2, 3, 4, 5], Sampling(4, samples=2), resume=resume))
    assert event.failure.status == 400 and "to resume after" in event.failure.message
