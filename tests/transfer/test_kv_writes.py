"""What a hand-off writes: between any ranks, with checksums, and block by block on a slow link."""

from dataclasses import replace

import pytest

from support.pair import PROMPT, SIZES, STAGED, Pair, is_right, stalled_transfer
from twostroke.deploy.simulator.model import LAYOUT
from twostroke.transfer.transports.interface import WriteResult


@pytest.mark.parametrize(("sizes", "stages"), [(sizes, (1, 1)) for sizes in SIZES] + STAGED)
def test_the_sides_may_differ_in_ranks_and_stages(sizes, stages):
    pair = Pair(revocable=True, sizes=sizes, stages=stages, checksums=(True, False))
    request, _ = pair.submit(PROMPT)
    pair.run(2)
    assert is_right(request) and pair.held == (0, 0)
    copies = max(1, sizes[1] // stages[1] // LAYOUT.kv_heads)
    for side in (pair.prefill, pair.decode):
        assert side.scheduler.stats.kv_transfer_bytes_total == 8 * LAYOUT.page_bytes * copies


@pytest.mark.parametrize(("ranks", "stages"), [(3, 2), (4, 4)])
def test_stages_that_decode_s_ranks_cannot_form_are_refused(ranks, stages):
    pair = Pair(sizes=(1, ranks))
    pair.importer._local = replace(pair.importer._local, stages=stages)
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    assert f"{ranks} ranks cannot form {stages} stages of 3 layers" in pair.failure_of(request).message


def test_one_rank_s_failed_write_fails_the_hand_off_on_all():
    pair, request = stalled_transfer(revocable=True, sizes=(2, 2))
    pair.writes.pop().report(WriteResult("the cable was cut"))
    pair.writes_land = True
    pair.run(1)
    assert "the cable was cut" in pair.failure_of(request).message
    assert request.tokens == PROMPT and pair.held == (0, 0)


@pytest.mark.parametrize("checksums", [(True, False), (False, True)])
def test_a_checksum_on_either_side_finds_a_write_that_did_not_land(checksums):
    pair, request = stalled_transfer(sizes=(2, 1), checksums=checksums)
    pair.writes.pop().report(WriteResult())
    pair.writes_land = True
    pair.run(1)
    assert "KV pages were damaged on the way" in pair.failure_of(request).message
    assert request.tokens == PROMPT and pair.held == (0, 0)
    assert pair.decode.scheduler.stats.kv_transfers_failed_total == 1
    request, _ = pair.submit(PROMPT)  # nothing of it was cached
    pair.run(2)
    assert is_right(request)


def test_on_a_link_that_has_proved_slow_early_layers_leave_while_later_ones_compute():
    pair = Pair()
    pair.submit([9] * 16)
    pair.run(1)
    assert not any(plan.marks_blocks for plan in pair.prefill.executor.plans)
    stats, (request, on_prefill) = pair.prefill.scheduler.stats, pair.submit(PROMPT[:15])
    before, early = stats.kv_transfer_bytes_total, set()
    while not on_prefill.num_computed_tokens:
        early.add(stats.kv_transfer_bytes_total - before)
        pair.run(0.05)
    assert early == {0, 4 * LAYOUT.page_bytes // 3}
    pair.run(1)
    assert is_right(request) and stats.kv_transfer_bytes_total - before == 4 * LAYOUT.page_bytes


def test_a_block_s_write_waits_only_for_the_stages_that_hold_it():
    pair = Pair(sizes=(2, 3), stages=(2, 3), checksums=(True, False))
    pair.submit([9] * 16)
    pair.run(1)
    request, _ = pair.submit(PROMPT)
    pair.run(2)
    assert pair.prefill.executor.plans[-1].marks_blocks
    assert is_right(request) and pair.held == (0, 0)


def test_on_a_slow_link_pages_from_prefill_s_cache_still_leave_whole():
    pair = Pair()
    pair.submit(PROMPT)
    pair.run(2)
    assert pair.decode.scheduler.pool.flush()
    stats, (request, _) = pair.prefill.scheduler.stats, pair.submit(PROMPT)
    before = stats.kv_transfer_ranges_total
    pair.run(2)
    assert is_right(request) and pair.prefill.executor.plans[-1].marks_blocks
    assert (
        stats.kv_transfer_ranges_total - before == 1 + 3
    )  # seven adjacent pages, and each block of the last
