"""Tests that the pages of a failed hand-off are freed only after a fence, and block no request for ever."""

import pytest

from support.harness.handoff_pair import PROMPT, TIMEOUT_S, Pair, is_correct, stalled_transfer
from twostroke.transfer.peer_exit import GRACE_S
from twostroke.transfer.protocol import Abort
from twostroke.transfer.transports.interface import WriteResult


def test_neither_a_cancellation_nor_a_time_out_frees_pages_with_a_write_in_flight():
    pair, request = stalled_transfer()
    pair.cancel_on_decode(request)
    pair.run(30 * TIMEOUT_S)
    assert pair.held == (8, 8)
    assert [e.scheduler.stats.kv_pages_quarantined for e in (pair.prefill, pair.decode)] == [8, 8]
    pair.writes_land = True
    pair.run(0.2)
    assert pair.held == (0, 0)


def test_revoking_the_ticket_frees_the_decode_pages_at_once():
    pair, request = stalled_transfer(revocable=True)
    pair.cancel_on_decode(request)
    assert pair.held == (8, 0)
    pair.writes.pop(0)()  # refused before the abort has arrived
    pair.writes_land = True
    pair.run(1)
    assert pair.held == (0, 0)
    assert pair.prefill.scheduler.stats.kv_transfers_failed_total == 0


def test_prefill_starts_nothing_for_a_peer_with_too_much_in_quarantine():
    pair = Pair(revocable=True)
    pair.writes_land = False
    abandoned, _ = pair.submit([1] * 80)
    pair.run(1)
    pair.cancel_on_decode(abandoned)
    pair.run(0.2)
    request, _ = pair.submit(PROMPT)
    pair.run(TIMEOUT_S - 1)
    assert pair.held == (20, 8)
    pair.writes_land = True
    pair.run(2)
    assert is_correct(request)


def test_a_decode_request_that_outgrows_the_pages_outside_quarantine_fails():
    pair = Pair()
    growing, _ = pair.submit([1] * 8, count=240)
    pair.run(1)
    pair.writes_land = False
    pair.submit([2] * 100)
    pair.run(1)
    pair.prefill_frozen = True
    pair.run(3 * TIMEOUT_S)
    assert "does not fit while 25 KV pages on the decode worker wait" in pair.failure_of(growing).message
    assert pair.decode.scheduler.idle


@pytest.mark.parametrize(("role", "revocable"), [("decode", False), ("prefill", True)])
@pytest.mark.parametrize(
    ("stuck_tokens", "next_tokens", "problem"), [(80, 8, "is suspended"), (40, 230, "does not fit")]
)
def test_a_write_that_never_settles_leaves_no_later_request_waiting(
    role, revocable, stuck_tokens, next_tokens, problem
):
    pair = Pair(revocable=revocable)
    pair.writes_land = False
    pair.submit([1] * stuck_tokens)
    pair.run(1)
    for write in pair.writes:
        write.report(WriteResult("the connection was reset", settled=False))
    pair.writes, pair.writes_land = [], True
    pair.run(0.5)
    (first, _), (behind, _) = pair.submit([2] * next_tokens), pair.submit(PROMPT)
    pair.run(TIMEOUT_S + 3)
    expected = f"{problem} while {stuck_tokens // 4} KV pages on the {role} worker"
    assert expected in pair.failure_of(first).message
    assert is_correct(behind) if problem == "does not fit" else pair.failure_of(behind)


def test_a_lost_abort_is_repeated():
    pair, request = stalled_transfer()
    drops = iter([False] * 2)
    pair.delivers = lambda body: not isinstance(body, Abort) or next(drops, True)
    pair.cancel_on_decode(request)
    pair.run(2)
    assert pair.prefill.scheduler.stats.kv_pages_quarantined == 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_silent_prefill_worker_is_fenced_only_a_grace_period_after_all_its_ranks_exit(ranks):
    pair, request = stalled_transfer(sizes=(ranks, 1))
    pair.prefill_frozen = True
    for rank in range(ranks):
        pair.run(10 * TIMEOUT_S)
        assert pair.failure_of(request).status == 504 and pair.held[1] == 8
        pair.exited.add(f"prefill {rank}")
    pair.run(GRACE_S - 0.1)
    assert pair.held[1] == 8
    pair.run(1.5)
    assert pair.held[1] == 0


def test_a_failure_that_has_not_settled_fails_the_request_and_frees_no_page():
    pair, request = stalled_transfer(sizes=(2, 2))
    pair.writes[-1].report(WriteResult("no progress", settled=False))
    pair.run(0.2)
    assert "no progress" in pair.failure_of(request).message
    while pair.writes:
        pair.run(2 * TIMEOUT_S)
        assert pair.held[0] > 0 and pair.held[1] == 8
        pair.writes.pop(0)()
    pair.run(0.2)
    assert pair.held == (0, 0) and request.tokens == PROMPT


def test_source_pages_are_freed_once_every_rank_of_a_silent_decode_worker_has_exited():
    pair, _ = stalled_transfer(sizes=(1, 2))
    pair.decode_frozen = True
    for rank in range(2):
        pair.run(10 * TIMEOUT_S)
        assert pair.held[0] == 8 and not pair.forgotten
        pair.exited.add(f"decode {rank}")
    pair.run(GRACE_S - 0.1)
    assert pair.held[0] == 8
    pair.run(1.5)
    assert pair.held[0] == 0 and pair.forgotten == 2


def test_a_pair_with_too_much_in_quarantine_is_suspended_until_its_fence():
    pair, request = stalled_transfer(decode_pages=24)
    pair.prefill_frozen = True
    pair.cancel_on_decode(request)
    pair.run(2)
    refused = pair.submit_decode([1, 2])
    pair.run(0.1)
    assert "is suspended while 8 KV pages" in pair.failure_of(refused).message
    pair.prefill_frozen, pair.writes_land = False, True
    pair.run(2)
    request, _ = pair.submit([1, 2])
    pair.run(2)
    assert is_correct(request)
