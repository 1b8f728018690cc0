"""The scheduler and its pages, stepped by hand over a stand-in model."""

import random

import pytest

from support.stand_ins import PAGE_SIZE, expected_tokens, stand_in_engine
from twostroke.common.messages import Failure, Sampling
from twostroke.engine.pages import PageAccountingError, PagePool
from twostroke.engine.request import Request


def add(engine, prompt, count, **sampling):
    request = Request("r", list(prompt), Sampling(count, **sampling))
    engine.scheduler.add(request)
    return request


def drain(engine):
    while not engine.scheduler.idle:
        assert engine.turn() or engine.busy, "stuck"
    engine.scheduler.pool.audit([])


def span_sizes(engine):
    return [[len(span.tokens) for span in plan.spans] for plan in engine.lane.plans]


def test_a_long_prompt_is_chunked_beside_the_running_streams():
    engine = stand_in_engine()
    add(engine, [1, 2], 5)
    add(engine, range(40), 1)
    drain(engine)
    assert span_sizes(engine) == [[2, 14], [1, 16], [1, 10], [1], [1]]


def test_without_chunking_a_long_prompt_has_a_step_to_itself():
    engine = stand_in_engine(split_prompts=False)
    for length in (3, 40, 5, 6):
        add(engine, [length] * length, 1)
    drain(engine)
    assert span_sizes(engine) == [[3], [40], [5, 6]]


def test_the_next_step_is_launched_before_the_last_one_ends():
    engine = stand_in_engine()
    engine.lane.paused = True
    request = add(engine, [1, 2, 3], 9)
    for _ in range(5):
        engine.turn()
    assert span_sizes(engine) == [[3], [1]]
    assert request.tokens == [1, 2, 3]


def test_a_cancelled_request_keeps_its_pages_until_its_steps_have_ended():
    engine = stand_in_engine()
    engine.lane.paused = True
    request = add(engine, range(9), 9)
    engine.turn()
    engine.scheduler.abort(request)
    assert engine.scheduler.pool.held == 3
    engine.lane.paused = False
    drain(engine)
    assert engine.scheduler.outbox == []


def test_only_complete_pages_are_reused_and_the_last_token_never_is():
    engine = stand_in_engine()
    cached = []
    for length in (10, 10, 8, 9):
        request = add(engine, range(length), 1)
        drain(engine)
        cached.append(request.cached_tokens)
    assert cached == [0, 8, 4, 8]


def test_the_newest_request_is_retracted_and_resumes_with_the_same_output():
    engine = stand_in_engine(pages=6)
    old, new = add(engine, [1] * 6, 16), add(engine, [2] * 6, 16)
    drain(engine)
    assert engine.scheduler.stats.num_retractions_total == 1
    finishes = [request for request, event in engine.scheduler.outbox if event.finish]
    assert finishes == [old, new]
    assert new.tokens[6:] == expected_tokens([2] * 6, new.sampling)


def test_room_to_grow_prevents_that_retraction():
    engine = stand_in_engine(pages=6, growth_tokens=512)
    add(engine, [1] * 6, 16), add(engine, [2] * 6, 16)
    drain(engine)
    assert engine.scheduler.stats.num_retractions_total == 0


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_requests_gives_the_right_tokens_and_loses_no_page(seed):
    rng = random.Random(seed)
    pages = rng.choice([8, 12, 40])
    engine = stand_in_engine(
        pages,
        max_running=rng.choice([1, 3, 16]),
        chunk_tokens=rng.choice([1, 5, 64]),
        growth_tokens=rng.choice([0, 6]),
        prefix_cache=rng.random() < 0.8,
        split_prompts=rng.random() < 0.8,
    )
    prompts, aborted = {}, set()
    for _ in range(150):
        if rng.random() < 0.2:
            prompt = [rng.randrange(2)] * rng.randint(0, 12) + [
                rng.randrange(3) for _ in range(rng.randint(1, 8))
            ]
            count = rng.randint(1, min(40, pages * PAGE_SIZE - len(prompt)))
            prompts[add(engine, prompt, count, stop_token_ids=frozenset([rng.randrange(50)]))] = prompt
        if prompts and rng.random() < 0.1 and not (request := rng.choice(list(prompts))).finished:
            engine.scheduler.abort(request, Failure(503, "no"))
            aborted.add(request)
        engine.lane.paused = rng.random() < 0.3
        engine.turn()
    engine.lane.paused = False
    drain(engine)
    for request, prompt in prompts.items():
        events = [event for owner, event in engine.scheduler.outbox if owner is request]
        assert [event.position for event in events] == list(range(len(events)))
        assert [bool(event.finish or event.failure) for event in events] == [False] * (len(events) - 1) + [
            True
        ]
        tokens, expected = [event.token for event in events], expected_tokens(prompt, request.sampling)
        assert tokens == ([*expected[: len(tokens) - 1], None] if request in aborted else expected)


def test_the_cache_gives_up_continuations_before_their_prefix():
    pool = PagePool(3)
    pages = pool.allocate(3)
    for page, name in zip(pages, (b"a", b"b", b"c"), strict=True):
        pool.publish(page, name)
    pool.release(pages)
    assert pool.held == 0
    assert pool.allocate(1) == pages[2:]
    assert pool.match([b"a", b"b", b"c"]) == pages[:2]


def test_a_double_free_and_a_leak_are_noticed():
    pool = PagePool(4)
    kept, freed = pool.allocate(2)
    pool.release([freed])
    with pytest.raises(PageAccountingError, match="freed twice"):
        pool.release([freed])
    pool.audit([kept])
    with pytest.raises(PageAccountingError, match=rf"miscounted: \[{kept}\]"):
        pool.audit([])
