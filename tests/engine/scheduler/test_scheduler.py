"""The scheduler and its pages, stepped by hand over a stand-in model."""

import random
from collections import defaultdict

import pytest

from support.harness.simulated_engine import (
    ManualConstraint,
    check_events,
    pdmux_engine,
    random_sampling_fields,
    simulated_engine,
)
from support.simulation.model import expected_tokens, hybrid_specs
from twostroke.common.protocol.engine import Failure, Sampling, Scoring
from twostroke.deploy.simulator.model import PAGE_SIZE, stand_in_specs
from twostroke.engine.request import Request


def add(engine, prompt, count, jobs=None, **sampling):
    constraint = ManualConstraint(jobs) if "grammar" in sampling else None
    request = Request("r", list(prompt), Sampling(count, **sampling), constraint=constraint)
    engine.scheduler.add(request)
    return request


def events_of(engine, request):
    return [event for owner, event in engine.scheduler.outbox if owner.samples is request.samples]


def drain(engine, jobs=()):
    while not engine.scheduler.idle:
        while jobs:
            jobs.pop()()
        assert engine.advance() or engine.busy, "stuck"
    engine.scheduler.pool.audit([])


def span_sizes(engine):
    return [[len(span.tokens) for span in plan.spans] for plan in engine.executor.plans]


def test_a_long_prompt_is_chunked_beside_the_decode_requests():
    engine = simulated_engine()
    add(engine, [1, 2], 5)
    add(engine, range(40), 1)
    drain(engine)
    assert span_sizes(engine) == [[2, 14], [1, 16], [1, 10], [1], [1]]


def test_without_chunking_a_long_prompt_has_a_step_to_itself():
    engine = simulated_engine(chunked_prefill=False)
    for length in (3, 40, 5, 6):
        add(engine, [length] * length, 1)
    drain(engine)
    assert span_sizes(engine) == [[3], [40], [5, 6]]


def test_the_next_step_is_launched_before_the_last_one_ends():
    engine = simulated_engine()
    engine.executor.paused = True
    request = add(engine, [1, 2, 3], 9)
    for _ in range(5):
        engine.advance()
    assert span_sizes(engine) == [[3], [1]]
    assert request.tokens == [1, 2, 3]


def test_a_cancelled_request_keeps_its_pages_until_its_steps_have_ended():
    engine = simulated_engine()
    engine.executor.paused = True
    request = add(engine, range(9), 9)
    engine.advance()
    engine.scheduler.abort(request)
    assert engine.scheduler.pool.held == 3
    engine.executor.paused = False
    drain(engine)
    assert engine.scheduler.outbox == []


def test_only_complete_pages_are_reused_and_the_last_token_never_is():
    engine = simulated_engine()
    cached = []
    for length in (10, 10, 8, 9):
        request = add(engine, range(length), 1)
        drain(engine)
        cached.append(request.cached_tokens)
    assert cached == [0, 8, 4, 8]


def test_the_newest_request_is_retracted_and_resumes_with_the_same_output():
    engine = simulated_engine(pages=6)
    old, new = add(engine, [1] * 6, 16), add(engine, [2] * 6, 16)
    drain(engine)
    assert engine.scheduler.stats.num_retractions_total == 1
    finishes = [request for request, event in engine.scheduler.outbox if event.finish]
    assert finishes == [old, new]
    assert new.tokens[6:] == expected_tokens([2] * 6, new.sampling)


@pytest.mark.parametrize("later", [{}, {"priority": 5}, {"attempt": 1}], ids=str)
def test_a_retracted_request_resumes_before_all_that_were_waiting(later):
    engine = simulated_engine(pages=6, max_running=2)
    _, retracted = add(engine, [1] * 6, 16), add(engine, [2] * 6, 16)
    engine.advance()
    engine.scheduler.add(waiting := Request("r", [3] * 17, Sampling(1), **later))
    while not engine.scheduler.stats.num_retractions_total:
        engine.advance()
    assert list(engine.scheduler.waiting) == [retracted, waiting]
    drain(engine)
    assert [request for request, event in engine.scheduler.outbox if event.finish][1:] == [retracted, waiting]


def test_reserved_decode_tokens_prevent_the_retraction():
    engine = simulated_engine(pages=6, growth_tokens=512)
    add(engine, [1] * 6, 16), add(engine, [2] * 6, 16)
    drain(engine)
    assert engine.scheduler.stats.num_retractions_total == 0


@pytest.mark.parametrize(("length", "copies"), [(10, 4), (12, 0)])
def test_samples_share_the_prompt_and_copy_only_a_partly_full_page(length, copies):
    engine = simulated_engine()
    request = add(engine, range(length), 9, samples=5)
    drain(engine)
    check_events(events_of(engine, request), list(range(length)), request.sampling)
    assert span_sizes(engine) == [[length]] + [[1] * 5] * 8
    assert sum(len(plan.page_copies) for plan in engine.executor.plans) == copies
    assert engine.scheduler.stats.generation_tokens_total == 45


@pytest.mark.parametrize(("pages", "rows", "recomputes"), [(64, 2, False), (6, 8, False), (3, 8, True)])
def test_samples_beyond_the_rows_or_the_pages_take_turns(pages, rows, recomputes):
    engine = simulated_engine(pages, max_running=rows, growth_tokens=512)
    request = add(engine, range(9), 3, samples=20)
    drain(engine)
    check_events(events_of(engine, request), list(range(9)), request.sampling)
    assert (engine.scheduler.stats.prompt_tokens_computed_total > 9) == recomputes


def test_a_prompt_goes_on_for_its_other_samples_when_sample_0_is_cancelled():
    engine = simulated_engine()
    request = add(engine, range(41), 4, samples=3, scoring=Scoring(prompt_from=1))
    engine.advance()
    engine.scheduler.end_sample(request, 0)
    drain(engine)
    check_events(events := events_of(engine, request), list(range(41)), request.sampling, cancelled=[0])
    assert {event.sample for event in events} == {1, 2}


def test_the_prefix_cache_stops_where_prompt_logprobs_start():
    engine, cached = simulated_engine(), []
    for prompt_from in (None, 1, 8, 9, 14, 99):
        request = add(engine, range(14), 1, scoring=Scoring(prompt_from=prompt_from))
        drain(engine)
        check_events(events_of(engine, request), list(range(14)), request.sampling)
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 4, 8, 12, 12]


def test_a_grammar_whose_masks_are_on_time_misses_no_step():
    engine, jobs = simulated_engine(), []
    add(engine, [1, 2], 9), add(engine, [3, 4], 9, jobs, grammar="stand-in")
    engine.executor.forward_done = lambda: False
    drain(engine, jobs)
    assert span_sizes(engine) == [[2, 2]] + [[1, 1]] * 8


@pytest.mark.parametrize("masks", [0, 1, 3])
def test_a_grammar_that_is_stuck_blocks_no_other_request(masks):
    engine, jobs = simulated_engine(), []
    slow, other = add(engine, [3, 4], 9, jobs, grammar="stand-in"), add(engine, [1, 2], 30)
    for turn in range(32):
        if jobs and masks:
            masks -= 1
            jobs.pop()()
        assert engine.advance() or other.finished, turn
    assert other.finished and not slow.finished
    drain(engine, jobs)
    check_events(events_of(engine, slow), [3, 4], slow.sampling)
    assert engine.scheduler.stats.generation_tokens_total == 39


@pytest.mark.parametrize("num_executors", [1, 2])
@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_requests_gives_the_right_tokens_and_loses_no_page(seed, num_executors):
    rng = random.Random(seed)
    pages = rng.choice([8, 12, 40])
    limits = {
        "max_running": rng.choice([1, 3, 16]),
        "chunk_tokens": rng.choice([1, 5, 64]),
        "growth_tokens": rng.choice([0, 6]),
        "prefix_cache": rng.random() < 0.8,
        "chunked_prefill": rng.random() < 0.8,
        "kv_specs": stand_in_specs(rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 12))
        if seed % 3 == 0
        else stand_in_specs(),
    }
    if seed >= 150:
        limits["kv_specs"] = hybrid_specs(
            rng.randint(1, 3), rng.randint(1, 3), sliding=seed % 3 // 2, window=7
        )
    if num_executors == 1:
        executors = [(engine := simulated_engine(pages, **limits)).executor]
    else:
        engine, *executors = pdmux_engine(pages, **limits)
    prompts, aborted, cancelled, jobs = {}, set(), defaultdict(set), []
    for _ in range(150):
        if rng.random() < 0.2:
            prompt = [rng.randrange(2)] * rng.randint(0, 12) + [
                rng.randrange(3) for _ in range(rng.randint(1, 8))
            ]
            count = rng.randint(1, min(40, pages * PAGE_SIZE - len(prompt)))
            stops, options = (
                frozenset([rng.randrange(50)]),
                random_sampling_fields(rng, prompt) if seed % 2 else {},
            )
            prompts[add(engine, prompt, count, jobs, stop_token_ids=stops, **options)] = prompt
        if prompts and rng.random() < 0.1 and (request := rng.choice(list(prompts))).samples:
            engine.scheduler.abort(request, Failure(503, "no"))
            aborted.add(request)
        if prompts and rng.random() < 0.1:
            request, sample = rng.choice(list(prompts)), rng.randrange(3)
            engine.scheduler.end_sample(request, sample)
            cancelled[request].add(sample)
        while jobs and rng.random() < 0.6:
            jobs.pop(rng.randrange(len(jobs)))()
        for executor in executors:
            executor.paused = rng.random() < 0.3 * len(executors)
        engine.advance()
    for executor in executors:
        executor.paused = False
    drain(engine, jobs)
    for request, prompt in prompts.items():
        events = events_of(engine, request)
        assert any(event.failure for event in events) == (request in aborted)
        check_events(events, prompt, request.sampling, cancelled[request])
