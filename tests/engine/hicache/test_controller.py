"""When the tiers keep, load and give up pages."""

from random import Random

import pytest

from support.stand_ins import check_events
from support.tier_bench import PROMPT, Bench
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import PAGE_SIZE, stand_in_specs
from twostroke.engine.handoff import PrefillResult
from twostroke.engine.hicache.backpressure import RETRY_DELAY_S, STORAGE_TIMEOUT_S, StorageConfig
from twostroke.engine.hicache.commands import NUM_READERS
from twostroke.engine.hicache.controller import MAX_PREFETCHING_REQUESTS
from twostroke.engine.request import Request


@pytest.fixture
def store():
    """Has the prompt's pages."""
    bench = Bench({})
    bench.answer()
    bench.run()
    assert len(bench.store) == bench.stats.hicache_storage_written_pages_total == 20
    return bench.store


@pytest.mark.parametrize("seed", range(24))
def test_whatever_lands_late_or_fails_every_token_is_right_and_every_page_comes_back(seed):
    rng = Random(seed)
    plan = StorageConfig(rng.randint(1, 4), rng.random() < 0.5)
    groups = stand_in_specs(rng.randint(1, 2), 2, rng.randint(1, 9)) if seed % 3 == 0 else stand_in_specs()
    slots = rng.choice([3, 20, 90]) * len(groups)
    bench = Bench({} if seed % 4 else None, rng.randint(14, 30), slots, plan, kv_specs=groups)
    stems, asked = [rng.choices(range(50), k=40) for _ in range(5)], []
    for _ in range(500):
        if rng.random() < 0.08:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + rng.choices(range(50), k=rng.randrange(6))
            sampling = Sampling(rng.randint(1, 9), samples=rng.choice([1, 1, 2]))
            asked.append([bench.add(prompt, sampling, priority=rng.randrange(2)), prompt, sampling, ()])
        if bench.scheduler.waiting_for_prefetch and rng.random() < 0.03:
            bench.scheduler.abort(request := rng.choice(list(bench.scheduler.waiting_for_prefetch)))
            next(each for each in asked if each[0] is request)[3] = (0, 1)
        while bench.orders and rng.random() < 0.5:
            bench.error = "full" * (rng.random() < 0.02)
            bench.end(rng.randrange(len(bench.orders)))
        if bench.store and rng.random() < 0.02:
            del bench.store[rng.choice(list(bench.store))]
        if rng.random() < 0.01:
            bench.tiers.flush(bool)
        bench.turn(STORAGE_TIMEOUT_S if rng.random() < 0.005 else 0.03)
    bench.error = ""
    bench.run()
    for request, prompt, sampling, cancelled in asked:
        check_events(bench.events[request.request_id], prompt, sampling, cancelled)
    assert bench.scheduler.pool.held == 0 and bench.stats.hicache_offloaded_pages_total
    assert bench.stats.hicache_loaded_pages_total or slots < 90 * len(groups)


def test_two_prefixes_that_do_not_fit_together_do_not_evict_each_other_for_ever():
    bench, prompts = Bench({}, slots=200), [Random(n).choices(range(50), k=80) for n in range(3)]
    for prompt in prompts:
        bench.answer(prompt)
        bench.run()
    requests = [bench.add(prompt + [1] * 8) for prompt in prompts[:2]]
    bench.run()
    assert [request.cached_tokens for request in requests] == [80, 80]


def test_an_evicted_prefix_comes_back_once_for_all_who_want_it_and_only_under_its_salt():
    bench = Bench(pages=64)
    assert bench.answer() == 0
    bench.evict()
    requests = [bench.add(PROMPT) for _ in range(3)]
    bench.run()
    assert [each.cached_tokens for each in requests] == [
        80
    ] * 3 and bench.stats.hicache_loaded_pages_total == 20
    bench.evict()
    assert bench.answer(hash_seed=b"another") == 0


def test_requests_share_reads_and_a_new_prompt_costs_one_page(store):
    bench = Bench(store, pages=64)
    requests = [bench.add(PROMPT) for _ in range(3)]
    bench.run()
    assert [each.cached_tokens for each in requests] == [80] * 3
    assert (bench.stats.hicache_storage_read_pages_total, bench.stats.hicache_storage_misses_total) == (20, 0)
    bench.add(PROMPT, hash_seed=b"another")
    bench.turn()
    assert [len(order.slots) for order, _ in bench.orders] == [1]
    bench.run()
    assert (bench.stats.hicache_storage_read_pages_total, bench.stats.hicache_storage_misses_total) == (20, 1)


def test_others_run_while_one_waits_for_its_pages_and_the_queue_keeps_its_order(store):
    bench = Bench(store)
    bench.stuck = {"read"}
    waiting = bench.add(PROMPT)
    assert bench.answer([1, 2]) == 0 and list(bench.scheduler.waiting_for_prefetch) == [waiting]
    more = [bench.add([token] * 9) for token in range(MAX_PREFETCHING_REQUESTS + 3)]
    bench.turn()
    assert list(bench.scheduler.waiting) == more[-4:]


@pytest.mark.parametrize(
    ("batch_s", "stops_if_slower", "is_whole"), [(0.05, True, True), (1, True, False), (1, False, True)]
)
def test_a_store_is_left_when_computing_is_faster(store, batch_s, stops_if_slower, is_whole):
    bench = Bench(store, plan=StorageConfig(2, stops_if_slower))
    bench.stats.prompt_tokens_computed_total += 100
    bench.tiers.note_step(1.0)  # so the pages that are read at once are worth 0.32 s
    request = bench.add(PROMPT)
    bench.turn(0)
    while request in bench.scheduler.waiting_for_prefetch:
        landing_at = bench.now + batch_s
        if bench.tiers.due_at < landing_at:
            bench.turn(bench.tiers.due_at - bench.now)
            continue
        for _ in range(len(bench.orders)):
            bench.end(0)
        bench.turn(batch_s)
    assert is_whole or bench.now == pytest.approx(0.05 + NUM_READERS * 2 * PAGE_SIZE / 100)
    bench.run()
    assert (request.cached_tokens, bench.stats.hicache_storage_timeouts_total) == (
        (80, 0) if is_whole else (0, 1)
    )


def test_a_hung_store_is_a_miss_and_then_nobody_waits_for_it_until_it_answers(store):
    bench = Bench(store)
    bench.stuck = {"read", "write"}
    assert bench.answer(PROMPT[:9]) == 0 and STORAGE_TIMEOUT_S < bench.now < STORAGE_TIMEOUT_S + 0.1
    assert bench.answer(PROMPT[:41]) == 8 and bench.now < STORAGE_TIMEOUT_S + 0.2
    assert (bench.stats.hicache_storage_misses_total, bench.stats.hicache_storage_faults_total) == (2, 1)
    assert not bench.tiers.is_idle
    bench.run(lambda: bench.tiers.is_idle)  # so a drain ends
    assert bench.scheduler.pool.held == 0 and bench.stats.hicache_storage_faults_total > 1
    bench.stuck = set()
    bench.run()
    assert bench.answer() == 80


def test_no_request_waits_to_find_out_whether_a_store_that_failed_is_back(store):
    bench = Bench(store)
    bench.error = "timed out"
    assert bench.answer(PROMPT[:9]) == 0
    bench.stuck = {"read"}
    bench.run(lambda: bench.now > RETRY_DELAY_S + 0.1)
    assert bench.answer(PROMPT[:41]) == 8 and bench.now < RETRY_DELAY_S + 0.3
    bench.error, bench.stuck = "", set()
    bench.run()
    assert bench.answer() == 80


def test_what_a_full_store_refused_is_written_once_it_has_room():
    bench = Bench({})
    bench.error = "no space"
    bench.answer()
    bench.run(lambda: bench.now > 2 * RETRY_DELAY_S)
    assert not bench.store and bench.stats.hicache_storage_faults_total < 10
    bench.error = ""
    bench.run()
    assert len(bench.store) == 20


def test_a_flush_waits_for_a_copy_and_empties_host_memory_too():
    bench, answers = Bench(), []
    bench.answer()
    bench.stuck = {"offload"}
    bench.run(lambda: bench.orders)
    bench.tiers.flush(answers.append)
    bench.turn()
    assert not answers and bench.scheduler.pool.held
    bench.stuck = set()
    bench.run()
    assert answers == [True] and bench.answer() == 0


def test_of_an_imported_request_only_the_generated_pages_are_kept():
    bench = Bench({})
    request = Request("r", PROMPT[:17], Sampling(9))
    bench.scheduler.allocator.allocate_prompt(request, 0, 0)
    bench.scheduler.add_prefilled(request, PrefillResult([1]))
    bench.run()
    assert list(bench.store) == request.kv.page_hashes[4:6]


def test_a_worker_that_keeps_no_answers_keeps_the_prompts_that_it_computes():
    bench = Bench({}, keeps_answers=False)
    request = bench.add(PROMPT[:17], Sampling(9))
    bench.run()
    assert set(bench.store) == set(request.kv.page_hashes[:4]) < set(request.kv.page_hashes)
    next_turn = bench.add([*request.tokens, 1, 2, 3])
    bench.run()
    assert set(bench.store) == set(next_turn.kv.page_hashes[:7])


def test_a_store_that_cannot_keep_up_gets_some_prompts_whole():
    bench, requests = Bench({}, slots=200), []
    bench.stuck = {"write"}
    for token in range(50):
        requests.append(request := bench.add([token] * (12 * PAGE_SIZE + 1)))
        bench.run(lambda request=request: request.finished)
        for index in reversed(range(len(bench.orders))):  # four pages, for every twelve
            bench.end(index)
    late = [[each in bench.store for each in request.kv.page_hashes] for request in requests[15:]]
    assert sum(map(all, late)) >= 5
