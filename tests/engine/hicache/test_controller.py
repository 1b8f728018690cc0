"""When the HiCache controller offloads, prefetches, loads and drops pages, in virtual time."""

from random import Random

import pytest

from support.harness.hicache import PROMPT, HiCacheHarness
from support.harness.simulated_engine import check_events
from support.simulation.model import hybrid_specs
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import PAGE_SIZE, stand_in_specs
from twostroke.engine.handoff import PrefillResult
from twostroke.engine.hicache.backpressure import RETRY_DELAY_S, STORAGE_TIMEOUT_S, StorageConfig
from twostroke.engine.hicache.commands import NUM_READERS
from twostroke.engine.hicache.controller import MAX_PREFETCHING_REQUESTS
from twostroke.engine.request import Request


@pytest.fixture
def store():
    """The contents of a storage back end that holds the pages of `PROMPT`."""
    harness = HiCacheHarness({})
    harness.answer()
    harness.run()
    assert len(harness.store) == harness.stats.hicache_storage_written_pages_total == 20
    return harness.store


@pytest.mark.parametrize("seed", range(32))
def test_late_and_failed_copies_change_no_token_and_leak_no_page(seed):
    rng = Random(seed)
    storage = StorageConfig(rng.randint(1, 4), rng.random() < 0.5)
    specs = stand_in_specs(rng.randint(1, 2), 2, rng.randint(1, 9)) if seed % 3 == 0 else stand_in_specs()
    specs = hybrid_specs(sliding=seed % 3 // 2, window=7) if seed >= 24 else specs
    slots = rng.choice([3, 20, 90]) * len(specs)
    harness = HiCacheHarness({} if seed % 4 else None, rng.randint(14, 30), slots, storage, kv_specs=specs)
    stems, asked = [rng.choices(range(50), k=40) for _ in range(5)], []
    for _ in range(500):
        if rng.random() < 0.08:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + rng.choices(range(50), k=rng.randrange(6))
            sampling = Sampling(rng.randint(1, 9), samples=rng.choice([1, 1, 2]))
            asked.append([harness.add(prompt, sampling, priority=rng.randrange(2)), prompt, sampling, ()])
        if harness.scheduler.waiting_for_prefetch and rng.random() < 0.03:
            harness.scheduler.abort(request := rng.choice(list(harness.scheduler.waiting_for_prefetch)))
            next(each for each in asked if each[0] is request)[3] = (0, 1)
        while harness.commands and rng.random() < 0.5:
            harness.error = "full" * (rng.random() < 0.02)
            harness.end(rng.randrange(len(harness.commands)))
        if harness.store and rng.random() < 0.02:
            del harness.store[rng.choice(list(harness.store))]
        if rng.random() < 0.01:
            harness.tiers.flush(bool)
        harness.advance(STORAGE_TIMEOUT_S if rng.random() < 0.005 else 0.03)
    harness.error = ""
    harness.run()
    for request, prompt, sampling, cancelled in asked:
        check_events(harness.events[request.request_id], prompt, sampling, cancelled)
    assert harness.scheduler.pool.held == 0 and harness.stats.hicache_offloaded_pages_total
    assert harness.stats.hicache_loaded_pages_total or slots < 90 * len(specs)


def test_two_prefixes_that_do_not_fit_together_do_not_keep_evicting_each_other():
    harness, prompts = HiCacheHarness({}, slots=200), [Random(n).choices(range(50), k=80) for n in range(3)]
    for prompt in prompts:
        harness.answer(prompt)
        harness.run()
    requests = [harness.add(prompt + [1] * 8) for prompt in prompts[:2]]
    harness.run()
    assert [request.cached_tokens for request in requests] == [80, 80]


def test_requests_share_one_load_of_an_evicted_prefix_unless_their_salts_differ():
    harness = HiCacheHarness(pages=64)
    assert harness.answer() == 0
    harness.evict()
    requests = [harness.add(PROMPT) for _ in range(3)]
    harness.run()
    assert [each.cached_tokens for each in requests] == [80] * 3
    assert harness.stats.hicache_loaded_pages_total == 20
    harness.evict()
    assert harness.answer(hash_seed=b"another") == 0


def test_requests_share_storage_reads_and_a_miss_reads_only_one_page(store):
    harness = HiCacheHarness(store, pages=64)
    requests = [harness.add(PROMPT) for _ in range(3)]
    harness.run()
    assert [each.cached_tokens for each in requests] == [80] * 3
    assert (harness.stats.hicache_storage_read_pages_total, harness.stats.hicache_storage_misses_total) == (
        20,
        0,
    )
    harness.add(PROMPT, hash_seed=b"another")
    harness.advance()
    assert [len(command.slots) for command, _ in harness.commands] == [1]
    harness.run()
    assert (harness.stats.hicache_storage_read_pages_total, harness.stats.hicache_storage_misses_total) == (
        20,
        1,
    )


def test_other_requests_run_during_a_prefetch_and_the_waiting_queue_keeps_its_order(store):
    harness = HiCacheHarness(store)
    harness.stuck = {"read"}
    waiting = harness.add(PROMPT)
    assert harness.answer([1, 2]) == 0 and list(harness.scheduler.waiting_for_prefetch) == [waiting]
    more = [harness.add([token] * 9) for token in range(MAX_PREFETCHING_REQUESTS + 3)]
    harness.advance()
    assert list(harness.scheduler.waiting) == more[-4:]


@pytest.mark.parametrize(
    ("batch_s", "recompute_if_faster", "is_full_hit"),
    [(0.05, True, True), (1, True, False), (1, False, True)],
)
def test_a_prefetch_is_abandoned_when_recomputing_is_faster(store, batch_s, recompute_if_faster, is_full_hit):
    harness = HiCacheHarness(store, storage=StorageConfig(2, recompute_if_faster))
    harness.stats.prompt_tokens_computed_total += 100
    harness.tiers.record_step(1.0)  # The pages in flight would then take 0.32 s to recompute.
    request = harness.add(PROMPT)
    harness.advance(0)
    while request in harness.scheduler.waiting_for_prefetch:
        landing_at = harness.now + batch_s
        if harness.tiers.due_at < landing_at:
            harness.advance(harness.tiers.due_at - harness.now)
            continue
        for _ in range(len(harness.commands)):
            harness.end(0)
        harness.advance(batch_s)
    assert is_full_hit or harness.now == pytest.approx(0.05 + NUM_READERS * 2 * PAGE_SIZE / 100)
    harness.run()
    assert (request.cached_tokens, harness.stats.hicache_storage_timeouts_total) == (
        (80, 0) if is_full_hit else (0, 1)
    )


def test_hung_storage_costs_one_time_out_and_is_then_skipped_until_it_answers(store):
    harness = HiCacheHarness(store)
    harness.stuck = {"read", "write"}
    assert harness.answer(PROMPT[:9]) == 0 and STORAGE_TIMEOUT_S < harness.now < STORAGE_TIMEOUT_S + 0.1
    assert harness.answer(PROMPT[:41]) == 8 and harness.now < STORAGE_TIMEOUT_S + 0.2
    assert (harness.stats.hicache_storage_misses_total, harness.stats.hicache_storage_faults_total) == (2, 1)
    assert not harness.tiers.is_idle
    harness.run(lambda: harness.tiers.is_idle)  # A draining worker can therefore stop.
    assert harness.scheduler.pool.held == 0 and harness.stats.hicache_storage_faults_total > 1
    harness.stuck = set()
    harness.run()
    assert harness.answer() == 80


def test_no_request_waits_to_find_out_whether_failed_storage_has_recovered(store):
    harness = HiCacheHarness(store)
    harness.error = "timed out"
    assert harness.answer(PROMPT[:9]) == 0
    harness.stuck = {"read"}
    harness.run(lambda: harness.now > RETRY_DELAY_S + 0.1)
    assert harness.answer(PROMPT[:41]) == 8 and harness.now < RETRY_DELAY_S + 0.3
    harness.error, harness.stuck = "", set()
    harness.run()
    assert harness.answer() == 80


def test_failed_writes_are_retried_once_storage_has_room():
    harness = HiCacheHarness({})
    harness.error = "no space"
    harness.answer()
    harness.run(lambda: harness.now > 2 * RETRY_DELAY_S)
    assert not harness.store and harness.stats.hicache_storage_faults_total < 10
    harness.error = ""
    harness.run()
    assert len(harness.store) == 20


def test_a_flush_waits_for_an_offload_and_empties_host_memory_too():
    harness, answers = HiCacheHarness(), []
    harness.answer()
    harness.stuck = {"offload"}
    harness.run(lambda: harness.commands)
    harness.tiers.flush(answers.append)
    harness.advance()
    assert not answers and harness.scheduler.pool.held
    harness.stuck = set()
    harness.run()
    assert answers == [True] and harness.answer() == 0


def test_an_imported_request_offloads_only_its_generated_pages():
    harness = HiCacheHarness({})
    request = Request("r", PROMPT[:17], Sampling(9))
    harness.scheduler.allocator.allocate_prompt(request, 0, 0)
    harness.scheduler.add_prefilled(request, PrefillResult([1]))
    harness.run()
    assert list(harness.store) == request.kv.page_hashes[4:6]


def test_a_worker_that_offloads_no_outputs_still_offloads_the_prompts_that_it_computes():
    harness = HiCacheHarness({}, offloads_outputs=False)
    request = harness.add(PROMPT[:17], Sampling(9))
    harness.run()
    assert set(harness.store) == set(request.kv.page_hashes[:4]) < set(request.kv.page_hashes)
    next_turn = harness.add([*request.tokens, 1, 2, 3])
    harness.run()
    assert set(harness.store) == set(next_turn.kv.page_hashes[:7])


def test_storage_that_cannot_keep_up_still_gets_some_prompts_whole():
    harness, requests = HiCacheHarness({}, slots=200), []
    harness.stuck = {"write"}
    for token in range(50):
        requests.append(request := harness.add([token] * (12 * PAGE_SIZE + 1)))
        harness.run(lambda request=request: request.finished)
        for index in reversed(range(len(harness.commands))):  # Storage takes 4 of every 12 pages.
            harness.end(index)
    late = [[each in harness.store for each in request.kv.page_hashes] for request in requests[15:]]
    assert sum(map(all, late)) >= 5
