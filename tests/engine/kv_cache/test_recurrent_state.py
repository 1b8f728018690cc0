"""The pages and checkpoints of a recurrent state, in the real scheduler over the simulator's model."""

from random import Random

import pytest

from support.harness.handoff_pair import Pair, is_correct
from support.harness.hicache import HiCacheHarness
from support.harness.simulated_engine import ManualConstraint, check_events, simulated_engine
from support.simulation.model import hybrid_specs
from twostroke.common.page_hashes import checkpoint_of, hash_and_group
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import LAYOUT, PAGE_SIZE
from twostroke.engine.request import Request
from twostroke.prefill.kv_writes import KvWrites, is_valid_reservation
from twostroke.transfer.protocol import Reserve, Room, Slots

STATE_PAGES = 6
SPECS = hybrid_specs(groups=2, pages=3, checkpoint_tokens=128)  # the real distance between checkpoints
SMALL_SPECS = hybrid_specs(groups=2, pages=3, checkpoint_tokens=8)


def text(length, seed=0):
    return Random(seed).choices(range(50), k=length)


def engine_with_state(pages=1024, **limits):
    return simulated_engine(pages, **{"kv_specs": SPECS, "chunk_tokens": 4096} | limits)


def answer(engine, prompt, count=1, **sampling):
    """Runs one request to its end, checks its tokens and the pool, and returns the request."""
    scheduler = engine.scheduler
    scheduler.add(request := Request("r", list(prompt), Sampling(count, **sampling)))
    while not scheduler.idle:
        assert engine.advance()
    check_events([event for _, event in scheduler.outbox], prompt, request.sampling)
    scheduler.outbox.clear()
    scheduler.pool.audit([])
    return request


def num_checkpoints(pool):
    names = list(filter(checkpoint_of, pool.cached_hashes()))
    assert len(names) == STATE_PAGES * len(set(map(checkpoint_of, names))), "a checkpoint is incomplete"
    return len(names) // STATE_PAGES


@pytest.mark.parametrize("prompt_length", [1, 130, 256, 257, 384, 400, 415, 416])
@pytest.mark.parametrize("count", [1, 129, 300])
def test_a_second_turn_recomputes_at_most_256_tokens_of_the_first(prompt_length, count):
    engine = engine_with_state()
    first = answer(engine, text(prompt_length), count).tokens
    for shared in first, first[:-5], first[:prompt_length], first[:prompt_length][:-20]:
        assert len(shared) - answer(engine, shared + text(40, len(shared))).cached_tokens <= 256


def test_every_turn_of_a_conversation_of_short_turns_recomputes_at_most_256_tokens():
    engine, history = engine_with_state(), []
    for turn in range(12):
        request = answer(engine, prompt := [*history, *text(70, turn), 48, 49], 3)
        assert len(history) - request.cached_tokens <= 256
        history = prompt[:-2] + request.tokens[len(prompt) :]  # The template drops the last two tokens.


@pytest.mark.parametrize(("length", "chunks"), [(256, [256]), (300, [256, 44]), (2000, [1920, 80])])
def test_only_a_prompt_of_over_256_tokens_takes_one_more_forward_pass(length, chunks):
    answer(engine := engine_with_state(), text(length))
    assert [len(plan.spans[0].tokens) for plan in engine.executor.plans] == chunks
    assert num_checkpoints(engine.scheduler.pool) == 1


def test_a_long_answer_leaves_one_checkpoint():
    answer(engine := engine_with_state(), text(20), 850)
    assert sum(bool(plan.checkpoint_copies) for plan in engine.executor.plans) == 3
    assert num_checkpoints(engine.scheduler.pool) == 1


def test_a_system_prompt_is_resumable_once_a_second_request_has_shown_where_it_ends():
    engine = engine_with_state()
    cached = [answer(engine, text(700) + text(400, seed)).cached_tokens for seed in (1, 2, 3)]
    assert cached == [0, 0, 640]


def test_without_a_prefix_cache_no_checkpoint_is_saved_and_no_prompt_is_split():
    answer(engine := engine_with_state(prefix_cache=False), text(500), 20)
    assert len(engine.executor.plans) == 20
    assert not any(plan.checkpoint_copies for plan in engine.executor.plans)


def test_a_checkpoint_is_evicted_whole_after_the_pages_behind_it_and_before_those_that_it_needs():
    answer(engine := engine_with_state(), text(300))
    pool, behind = engine.scheduler.pool, (300 - 256) // PAGE_SIZE
    pool.allocate(pool.capacity - len(pool.cached_hashes()) + behind)
    assert num_checkpoints(pool) == 1
    pool.allocate(1)
    assert num_checkpoints(pool) == 0 and len(pool.cached_hashes()) == 256 // PAGE_SIZE


def test_the_checkpoint_of_a_prompt_outlasts_other_requests_while_its_answer_is_generated():
    engine, prompt = engine_with_state(pages=100, kv_specs=SMALL_SPECS), text(43)
    engine.scheduler.add(request := Request("r", list(prompt), Sampling(120)))
    for seed in range(1, 1000):
        if request.finished:
            break
        if seed % 16 == 0:
            engine.scheduler.add(Request("other", text(40, seed), Sampling(1)))
        engine.advance()
    engine.scheduler.outbox.clear()
    assert answer(engine, prompt).cached_tokens == 40


def test_a_late_grammar_mask_repeats_the_sampling_and_not_the_position():
    engine, jobs, prompt = engine_with_state(), [], text(9)
    request = Request("r", list(prompt), Sampling(12, grammar="stand-in"), constraint=ManualConstraint(jobs))
    engine.scheduler.add(request)
    while not engine.scheduler.idle:
        if not engine.advance():
            jobs.pop()()
    check_events([event for _, event in engine.scheduler.outbox], prompt, request.sampling)
    plans = engine.executor.plans
    assert [plan.spans[0].start for plan in plans if not plan.resampled_spans] == [0, *range(9, 20)]
    assert any(plan.resampled_spans for plan in plans)


def test_more_samples_than_the_pool_has_states_for_run_in_turn():
    engine = engine_with_state(pages=8)
    answer(engine, text(21), 9, samples=6)
    assert max(len(plan.spans) for plan in engine.executor.plans) < 6


def test_admission_counts_the_pages_of_each_state():
    engine = engine_with_state(pages=30)  # The pool has 42 pages, and a running request holds 7.
    for seed in range(8):
        engine.scheduler.add(Request("r", text(2, seed), Sampling(2)))
    engine.advance()
    assert len(engine.scheduler.running) == 5 and engine.scheduler.pool.held == 35


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize(("sizes", "stages"), [((1, 1), (1, 1)), ((2, 4), (1, 1)), ((4, 3), (2, 3))])
def test_a_hand_off_sends_the_state_once_even_if_decode_has_all_the_kv(monkeypatch, is_slow, sizes, stages):
    monkeypatch.setattr(KvWrites, "is_slow", is_slow)
    pair = Pair(kv_specs=SMALL_SPECS, sizes=sizes, stages=stages, checksums=(True, True))
    stats, sent = pair.prefill.scheduler.stats, []
    for _ in range(2):
        request, on_prefill = pair.submit(text(40), 4)
        pair.run(3)
        assert is_correct(request)
        sent.append(stats.kv_transfer_bytes_total // (LAYOUT.page_bytes * max(1, sizes[1] // 2)) - sum(sent))
    assert sent == [10 + STATE_PAGES, STATE_PAGES] and on_prefill.cached_tokens == 32
    assert pair.held == (0, 0) and pair.decode.scheduler.stats.prompt_tokens_computed_total == 0


def test_a_reservation_must_ask_for_the_whole_state():
    def reserve(first):
        slots = [Slots(0, 0, [0]), Slots(1, 0, [0] * 3), Slots(2, first, [0] * (3 - first))]
        return Reserve(Room(1, 0), "", 0, slots)

    assert is_valid_reservation(reserve(0), 2, SPECS) and not is_valid_reservation(reserve(1), 2, SPECS)


@pytest.mark.parametrize(("repeated", "resumed"), [(43, 40), (50, 40), (65, 56), (20, 0)])
def test_host_memory_and_storage_resume_from_the_checkpoints_of_a_prompt_and_its_answer(repeated, resumed):
    first = HiCacheHarness({}, slots=200, kv_specs=SMALL_SPECS)
    request = first.add(text(43), Sampling(22))
    first.evict()
    assert len(set(map(hash_and_group, first.store))) == 16 + 2 * STATE_PAGES
    second = HiCacheHarness(dict(first.store), slots=200, kv_specs=SMALL_SPECS)
    turn = request.tokens[:repeated] + text(9, 1)
    assert second.answer(turn) == first.answer(turn) == resumed
    assert first.stats.hicache_loaded_pages_total == (resumed and resumed // PAGE_SIZE + STATE_PAGES)


def test_a_checkpoint_that_storage_has_lost_a_page_of_is_not_used():
    first = HiCacheHarness({}, slots=200, kv_specs=SMALL_SPECS)
    first.answer(text(43))
    first.evict()
    del first.store[list(filter(checkpoint_of, first.store))[-1]]
    assert HiCacheHarness(first.store, slots=200, kv_specs=SMALL_SPECS).answer(text(43)) == 0


def test_a_worker_finds_a_branch_point_in_the_kv_that_storage_has():
    first = HiCacheHarness({}, slots=200, kv_specs=SMALL_SPECS)
    first.answer(text(33) + text(30, 1))
    first.evict()
    second = HiCacheHarness(first.store, slots=200, kv_specs=SMALL_SPECS)
    assert [second.answer(text(33) + text(30, seed)) for seed in (2, 3)] == [0, 32]


def test_the_nan_guard_evicts_the_checkpoint_from_which_a_request_resumed():
    answer(engine := engine_with_state(), text(300))
    engine.scheduler.add(request := Request("r", text(300), Sampling(5)))
    engine.advance()
    engine.scheduler.evict_cached_pages(request)
    assert request.cached_tokens == 256 and not engine.scheduler.pool.cached_hashes()
