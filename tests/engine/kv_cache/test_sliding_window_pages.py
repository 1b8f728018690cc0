"""Which pages of sliding-window layers are held, cached, handed off and stored.

The simulator's model checks at every step that each window's pages hold the right tokens.
"""

import pytest

from support.harness.handoff_pair import Pair, is_correct
from support.harness.hicache import PROMPT, HiCacheHarness
from support.harness.simulated_engine import simulated_engine
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.simulator.model import LAYOUT, PAGE_SIZE, stand_in_specs
from twostroke.engine.request import Request
from twostroke.prefill.kv_writes import is_valid_reservation
from twostroke.transfer.protocol import Reserve, Room, Slots

SPECS = stand_in_specs(full=1, sliding=3, window=2 * PAGE_SIZE)


def answer(engine, prompt, count=1):
    """Runs one request. Returns its cached tokens, and how many pages were held after each turn."""
    engine.scheduler.add(request := Request("r", list(prompt), Sampling(count)))
    held = []
    while not engine.scheduler.idle:
        assert engine.advance() or engine.busy, "stuck"
        held.append(engine.scheduler.pool.held)
    assert is_correct(request)
    engine.scheduler.pool.audit([])
    return request.cached_tokens, held


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_freeing_pages_behind_the_window_lets_a_long_context_fit_a_small_pool(prefix_cache):
    engine = simulated_engine(100, kv_specs=SPECS, chunk_tokens=8, prefix_cache=prefix_cache)
    assert engine.scheduler.pool.capacity == 100 + 3 * 10
    _, held = answer(engine, PROMPT * 4, 400 - 4 * len(PROMPT))
    assert max(held) <= 100 + 3 * 5
    assert engine.scheduler.stats.num_retractions_total == 0


def test_a_prefix_is_resumed_only_where_its_windows_are_cached():
    engine = simulated_engine(64, kv_specs=SPECS, chunked_prefill=False)
    pool, lookup = engine.scheduler.pool, engine.scheduler.allocator.prefix_lookup
    answer(engine, PROMPT)
    assert answer(engine, PROMPT)[0] == 20 * PAGE_SIZE
    assert answer(engine, [*PROMPT[: 10 * PAGE_SIZE], 49, 49])[0] == 10 * PAGE_SIZE
    lookup.hash_pages(request := Request("r", PROMPT, Sampling(1)), 20)
    for lost, resumed in (3, 20), (17, 20), (18, 17), (15, 15):
        del pool._hash_of[pool._page_of.pop(lookup.names(request, lost, lost + 1, [0] * 4)[-1])]
        assert lookup.longest_prefix(request, 20, pool.has) == resumed


@pytest.mark.parametrize("sizes", [(1, 1), (2, 4)])
def test_a_hand_off_sends_only_the_last_window_and_only_what_decode_lacks(sizes):
    pair = Pair(kv_specs=SPECS, sizes=sizes, checksums=(True, True))
    page_bytes, stats = LAYOUT.page_bytes * max(1, sizes[1] // 2), pair.decode.scheduler.stats
    turn, sent = PROMPT, []
    for _ in range(2):
        for request, _ in (pair.submit(turn, 4) for _ in range(2)):
            pair.run(2)
            assert is_correct(request)
            sent.append(stats.kv_transfer_bytes_total // page_bytes - sum(sent))
        turn = [*request.tokens, *range(40)]
    assert sent == [21 + 3 * 3, 4, 11 + 3 * 3, 4]
    assert pair.held == (0, 0) and stats.prompt_tokens_computed_total == 0


def test_a_reservation_may_not_ask_for_pages_behind_a_window():
    def reserve(*firsts):
        return Reserve(
            Room(1, 0), "", 0, [Slots(n, first, [0] * (21 - first)) for n, first in enumerate(firsts)]
        )

    assert is_valid_reservation(reserve(0, 18, 18, 20), len(PROMPT), SPECS)
    assert not is_valid_reservation(reserve(0, 18, 17, 18), len(PROMPT), SPECS)
    assert not is_valid_reservation(reserve(0, 18, 18), len(PROMPT), SPECS)


@pytest.mark.parametrize(("prompt", "positions"), [(PROMPT, 20), ([*PROMPT[:50], *[49] * 30], 12)])
def test_hicache_loads_only_the_window_at_which_the_prompt_resumes(prompt, positions):
    first = HiCacheHarness({}, slots=200, kv_specs=SPECS)
    first.answer()
    first.evict()
    second = HiCacheHarness(first.store, slots=200, kv_specs=SPECS)
    assert second.answer(prompt) == first.answer(prompt) == positions * PAGE_SIZE
    assert first.stats.hicache_loaded_pages_total == positions + 3 * 2
    assert second.stats.hicache_storage_read_pages_total == positions + 3 * 2


def test_a_prompt_resumes_one_page_earlier_if_storage_lacks_the_end_of_its_window():
    first = HiCacheHarness({}, slots=200, kv_specs=SPECS)
    first.answer()
    first.evict()
    first.store.popitem()
    assert HiCacheHarness(first.store, slots=200, kv_specs=SPECS).answer() == 19 * PAGE_SIZE
