"""An ITL-limited prefill on a decode worker keeps the ITL of the decode requests within the target."""

import pytest

from support.harness.simulated_engine import simulated_engine
from support.simulation.model import expected_tokens
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.request import Request
from twostroke.engine.scheduler.prefill_budget import MIN_PREFILL_TOKENS, PrefillBudget

TARGET_S, TOKEN_S = 0.025, 0.0001
PROMPT = [n % 50 for n in range(1500)]


def steps_of(base_s, is_itl_limited=True, has_stream=True):
    """Returns the prefill tokens and duration of each step with a prefill. Durations are linear in tokens."""
    now, steps = [0.0], []
    engine = simulated_engine(512, lambda: now[0], chunk_tokens=1000, itl_target_s=TARGET_S)
    result = engine.executor.result

    def timed_result():
        tokens = sum(len(span.tokens) for span in engine.executor._queued[0].spans if len(span.tokens) > 1)
        now[0] += (duration_s := base_s + TOKEN_S * tokens)
        steps.extend([(tokens, duration_s)] if tokens else [])
        return result()

    engine.executor.result = timed_result
    if has_stream:
        engine.scheduler.add(Request("stream", [1], Sampling(200)))
        engine.advance()
    engine.scheduler.add(
        request := Request("prompt", list(PROMPT), Sampling(2), is_itl_limited=is_itl_limited)
    )
    while not request.finished:
        engine.advance()
    assert request.tokens[len(PROMPT) :] == expected_tokens(PROMPT, Sampling(2))
    return steps


@pytest.mark.parametrize("base_s", [0.002, 0.01, 0.018])
def test_steps_come_near_the_target_and_never_exceed_it(base_s):
    assert 0.8 * TARGET_S < max(duration_s for _, duration_s in steps_of(base_s)) <= TARGET_S


def test_a_prefill_advances_even_if_decoding_alone_misses_the_target():
    assert max(tokens for tokens, _ in steps_of(2 * TARGET_S)) == MIN_PREFILL_TOKENS


def test_decode_is_saturated_until_its_steps_take_under_half_the_target():
    budget, found = PrefillBudget(TARGET_S), []
    for tokens, duration_s in (1000, 0.005), (0, 0.005), (1000, 1.0), (MIN_PREFILL_TOKENS, 0.013):
        for _ in range(20):
            budget.record_step(tokens, False, duration_s)
        found.append(budget.is_decode_saturated)
    assert found == [True, False, False, True]


@pytest.mark.parametrize("case", [{"is_itl_limited": False}, {"has_stream": False}])
def test_a_prefill_is_not_limited_unless_it_is_itl_limited_and_others_decode(case):
    assert [tokens for tokens, _ in steps_of(0.01, **case)] == [1000, 500]
