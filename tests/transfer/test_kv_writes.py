"""A hand-off's KV writes: with unequal parallelism, with checksums, and slice by slice on a slow link."""

from dataclasses import replace

import pytest

from support.harness.handoff_pair import PIPELINED, PROMPT, SIZES, Pair, is_correct, stalled_transfer
from twostroke.deploy.simulator.model import LAYOUT
from twostroke.transfer.transports.interface import WriteResult


@pytest.mark.parametrize(("sizes", "stages"), [(sizes, (1, 1)) for sizes in SIZES] + PIPELINED)
def test_prefill_and_decode_may_differ_in_tp_and_pp_size(sizes, stages):
    pair = Pair(revocable=True, sizes=sizes, stages=stages, checksums=(True, False))
    request, _ = pair.submit(PROMPT)
    pair.run(2)
    assert is_correct(request) and pair.held == (0, 0)
    copies = max(1, sizes[1] // stages[1] // LAYOUT.kv_heads)
    for side in (pair.prefill, pair.decode):
        assert side.scheduler.stats.kv_transfer_bytes_total == 8 * LAYOUT.page_bytes * copies


@pytest.mark.parametrize(("ranks", "stages"), [(3, 2), (4, 4)])
def test_a_pp_size_that_does_not_fit_the_decode_ranks_or_the_layers_is_refused(ranks, stages):
    pair = Pair(sizes=(1, ranks))
    pair.importer._local = replace(pair.importer._local, stages=stages)
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    assert f"{ranks} ranks cannot form {stages} stages of 3 layers" in pair.failure_of(request).message


def test_a_failed_write_on_one_rank_fails_the_hand_off_on_all():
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
    request, _ = pair.submit(PROMPT)  # None of the damaged pages was cached.
    pair.run(2)
    assert is_correct(request)


def test_on_a_slow_link_early_layers_are_sent_while_later_ones_compute():
    pair = Pair()
    pair.submit([9] * 16)
    pair.run(1)
    assert not any(plan.reports_layer_progress for plan in pair.prefill.executor.plans)
    stats, (request, on_prefill) = pair.prefill.scheduler.stats, pair.submit(PROMPT[:15])
    before, early = stats.kv_transfer_bytes_total, set()
    while not on_prefill.num_computed_tokens:
        early.add(stats.kv_transfer_bytes_total - before)
        pair.run(0.05)
    assert early == {0, 4 * LAYOUT.page_bytes // 3}
    pair.run(1)
    assert is_correct(request) and stats.kv_transfer_bytes_total - before == 4 * LAYOUT.page_bytes


def test_the_write_of_a_slice_waits_only_for_the_pipeline_stages_that_hold_it():
    pair = Pair(sizes=(2, 3), stages=(2, 3), checksums=(True, False))
    pair.submit([9] * 16)
    pair.run(1)
    request, _ = pair.submit(PROMPT)
    pair.run(2)
    assert pair.prefill.executor.plans[-1].reports_layer_progress
    assert is_correct(request) and pair.held == (0, 0)


def test_on_a_slow_link_pages_from_the_prefix_cache_are_still_sent_whole():
    pair = Pair()
    pair.submit(PROMPT)
    pair.run(2)
    assert pair.decode.scheduler.pool.flush()
    stats, (request, _) = pair.prefill.scheduler.stats, pair.submit(PROMPT)
    before = stats.kv_transfer_ranges_total
    pair.run(2)
    assert is_correct(request) and pair.prefill.executor.plans[-1].reports_layer_progress
    # Seven adjacent cached pages take one range, and the last page takes one for each slice.
    assert stats.kv_transfer_ranges_total - before == 1 + 3
