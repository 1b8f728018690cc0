"""Where a request goes when its worker or its hand-off fails, stepped by hand with no I/O."""

import pytest

from support.dispatching import Desk, pools, worker
from twostroke.common.api.errors import ApiError
from twostroke.common.protocol.engine import Cancel, Resume, Sampling, Submit
from twostroke.router.dispatch.attempts import TOKENS_TO_CLEAR_FAILURES
from twostroke.router.dispatch.failover import (
    NO_WORKER_TIMEOUT_S,
    QUARANTINE_TIMEOUT_S,
    RESTART_TIMEOUT_S,
    SPARE_WORKER_TIMEOUT_S,
)
from twostroke.router.routing.placement import COLD_START_S, QUEUE_FULL_S


def test_a_stream_goes_on_from_the_tokens_that_were_delivered():
    desk = Desk(workers := pools(1, 2))
    prefill, first = desk.submit()
    for token in (7, 8):
        desk.tell(first, token, cached_tokens=3)
    desk.lose(first)
    assert desk.latest() == (prefill, workers[2])
    (_, imported), (_, exported) = desk.submits()[2:]
    assert (imported.prompt, imported.resume, imported.attempt) == ([1, 7, 8], Resume(0, 2), 1)
    assert (exported.prompt, exported.resume, exported.sampling) == ([1, 7, 8], Resume(0, 2), Sampling(40))
    desk.tell(first, 66)  # it was only frozen
    desk.tell(workers[2], 66, position=1)
    desk.tell(workers[2], 9, cached_tokens=16, finish="stop")
    assert [(e.request_id, e.token, e.cached_tokens) for e in desk.heard] == [
        ("0", 7, 3),
        ("0", 8, 3),
        ("0", 9, 0),
    ]
    assert [each.load for each in workers] == [0, 0, 0]
    assert desk.dispatcher.failover.retries == {"worker_lost": 1}


def test_each_open_sample_is_resumed_by_itself():
    desk = Desk(workers := pools(1, 2))
    prefill, first = desk.submit(samples=4)
    desk.tell(first, 5, sample=0, finish="stop")
    desk.tell(first, 6, sample=1)
    desk.tell(first, 7, sample=2)
    desk.lose(first)
    resumed = [submit for receiver, submit in desk.submits() if receiver is workers[2]]
    assert [(each.prompt, each.resume) for each in resumed] == [
        ([1, 6], Resume(1, 1)),
        ([1, 7], Resume(2, 1)),
        ([1], Resume(3, 0)),
    ]
    desk.dispatcher.cancel("0", 2)
    assert desk.sent[-2:] == [(each, Cancel(resumed[1].request_id)) for each in (workers[2], prefill)]
    for sample in (1, 3):
        desk.tell(workers[2], sample=sample, finish="stop")
    assert [event.sample for event in desk.heard] == [0, 1, 2, 1, 3]
    assert [each.load for each in workers] == [0, 0, 0]


def test_a_sample_that_was_cancelled_stays_so_when_the_request_starts_again():
    desk = Desk(workers := pools(1, 2))
    _, first = desk.submit(samples=3)
    desk.dispatcher.cancel("0", 1)
    desk.lose(first)
    assert desk.sent[-1] == (workers[2], Cancel(desk.submits()[-1][1].request_id, 1))


def test_a_gap_in_a_stream_is_filled_by_another_worker():
    desk = Desk(workers := pools(1, 2))
    desk.tell(desk.submit()[1], position=1)
    desk.wait(1)
    assert (desk.heard, desk.latest()[1]) == ([], workers[2])


def test_a_client_that_leaves_between_attempts_starts_no_other():
    desk = Desk(workers := pools(1, 2))
    desk.dispatcher.on_health(desk.submit()[1], "gone")
    desk.dispatcher.cancel("0")
    desk.wait(60)
    assert (len(desk.submits()), desk.heard, [each.load for each in workers]) == (2, [], [0, 0, 0])


def test_an_answer_that_has_begun_keeps_to_its_weights():
    old, new = ([worker(role, fingerprint=name) for role in ("prefill", "decode")] for name in ("old", "new"))
    desk = Desk(old + new)
    desk.tell(desk.submit()[1])
    desk.lose(old[1])
    assert desk.latest() == (None, old[0])
    desk.lose(old[0])
    desk.wait(NO_WORKER_TIMEOUT_S)
    assert [failure.status for failure in desk.failures] == [503]


def test_decode_reads_a_stream_that_has_outgrown_prefill():
    desk = Desk(workers := [worker("prefill", context_length=3), worker("decode"), worker("decode")])
    _, first = desk.submit()
    desk.tell(first), desk.tell(first)
    desk.lose(first)
    assert desk.latest() == (None, workers[2])


@pytest.mark.parametrize("then", ["it stops", "a larger one returns", "none returns"])
def test_a_worker_with_too_short_a_context_takes_a_stream_as_far_as_it_can(then):
    desk = Desk([small := worker("prefill", context_length=4), large := worker("decode")])
    desk.tell(desk.submit()[1])
    desk.lose(large)
    assert desk.latest() == (None, small) and desk.sent[-1][1].sampling.max_new_tokens == 3
    desk.tell(small)
    if then == "a larger one returns":
        desk.dispatcher.on_health(large, None)
    desk.tell(small, finish="stop" if then == "it stops" else "length")
    desk.wait(NO_WORKER_TIMEOUT_S + 1)
    assert [event.finish for event in desk.heard[:3]] == [None, None, "stop" if then == "it stops" else None]
    assert [failure.status for failure in desk.failures] == [503] * (then == "none returns")
    if then == "a larger one returns":
        receiver, submit = desk.sent[-1]
        assert (receiver, submit.resume, submit.sampling) == (large, Resume(0, 3), Sampling(40))


def test_a_prompt_that_was_accepted_is_not_moved_to_a_prefill_worker_that_would_refuse_it():
    desk = Desk(workers := [worker("prefill"), worker("prefill", context_length=1), worker("decode")])
    desk.lose(desk.submit()[0])
    assert desk.latest() == (None, workers[2])


def test_a_broken_hand_off_is_tried_with_another_prefill_and_then_left_to_decode():
    desk = Desk(workers := pools(3, 1))
    tried = [desk.submit()]
    for _ in range(2):
        desk.fail(workers[3], 502)
        desk.wait(0.5)
        tried.append(desk.latest())
    assert [prefill for prefill, _ in tried] == [workers[0], workers[1], None]
    assert (desk.dispatcher.failover.retries, desk.dispatcher.attempts.num_unsplit) == (
        {"handoff_failed": 2},
        1,
    )


@pytest.mark.parametrize("is_own_verdict", [False, True])
def test_prefill_serves_what_no_decode_worker_can(is_own_verdict):
    desk = Desk(pools(1, 1))
    prefill, decode = desk.submit()
    while desk.latest()[1] is decode:
        desk.fail(decode, 503, source=decode if is_own_verdict else None)
        desk.wait(0.5)
        assert not desk.failures
    assert desk.latest() == (None, prefill)


def test_a_failed_pair_rests_longer_after_each_failed_trial_and_returns_with_a_success():
    desk = Desk(pools(1, 1))
    prefill, decode = desk.submit()
    desk.submit()
    for request_id in "01":
        desk.fail(decode, 503, request_id)
    for rest_s in (1, 2, 4):
        desk.wait(rest_s - 0.1)
        assert desk.submit() == (None, decode) and "every pair" in desk.dispatcher.placer.degradation()
        desk.wait(0.2)
        assert desk.submit() == (prefill, decode)
        trial = desk.sent[-1][1].request_id
        assert desk.submit() == (None, decode)
        if rest_s < 4:
            desk.fail(decode, 503, trial)
    desk.tell(decode, request_id=trial)
    assert desk.submit() == (prefill, decode) and not desk.dispatcher.placer.degradation()
    assert not desk.failures


@pytest.mark.parametrize("status", [400, 413])
def test_a_clients_error_is_final_and_blames_nobody(status):
    desk = Desk(pools(1, 1))
    prefill, decode = desk.submit()
    desk.fail(decode, status, source=prefill)
    assert [failure.status for failure in desk.failures] == [status]
    assert desk.submit() == (prefill, decode) and not desk.dispatcher.failover.retries


def test_the_side_that_failed_is_avoided_whichever_side_tells():
    desk = Desk(workers := pools(2, 2), policy="power_of_two")
    for request_id in map(str, range(10)):
        prefill, decode = desk.submit()
        desk.fail(prefill, 500, request_id, source=decode)
        desk.wait(1)
        assert desk.latest(request_id)[1] in set(workers[2:]) - {decode}
    assert not desk.dispatcher.placer.breaker


@pytest.mark.parametrize("tries", [1, 3])
def test_tries_are_bounded(tries):
    desk = Desk(pools(1, 1), retry_max_retries=tries, disable_single_role_fallback=True)
    _, decode = desk.submit()
    for _ in range(tries):
        assert not desk.failures
        desk.fail(decode, 500, source=decode)
        desk.wait(1)
    assert [failure.status for failure in desk.failures] == [500]
    assert desk.receivers(Submit).count(decode) == tries


def test_a_request_that_turns_nan_is_tried_on_one_other_worker_and_blames_none():
    desk = Desk(workers := pools(1, 3))
    _, first = desk.submit()
    desk.fail(first, 400, source=first, is_nan=True)
    desk.wait(1)
    _, second = desk.latest()
    assert second is not first and not desk.failures
    desk.fail(second, 400, source=second, is_nan=True)
    desk.wait(10)
    assert [failure.status for failure in desk.failures] == [400] and len(desk.submits()) == 4
    assert not any(each.is_failing or each.load for each in workers)


def test_a_nan_on_the_last_try_is_still_reported_as_one():
    desk = Desk(pools(1, 1), retry_max_retries=1)
    _, decode = desk.submit()
    desk.fail(decode, 400, source=decode, is_nan=True)
    assert [(failure.status, failure.is_nan) for failure in desk.failures] == [(400, True)]


def refuse_for_quarantine(desk, until):
    """Every worker that gets the request refuses it, until `until` accepts the worker that has it."""
    while not desk.failures and not until(decode_worker := desk.latest()[1]):
        desk.fail(decode_worker, 503, is_quarantine=True)
        desk.wait(2.5)


@pytest.mark.parametrize("recovers", range(4))
def test_a_request_waits_for_whichever_pool_leaves_quarantine_and_keeps_all_its_tries(recovers):
    desk = Desk(workers := pools(2, 2), retry_max_retries=2)
    desk.submit()
    refuse_for_quarantine(desk, until=lambda each: desk.now > 35 and each is workers[recovers])
    assert not desk.failures and desk.now < QUARANTINE_TIMEOUT_S
    desk.fail(workers[recovers], 500, source=workers[recovers])
    desk.wait(2.5)
    desk.tell(desk.latest()[1], 7, finish="stop")
    assert [(event.token, event.failure) for event in desk.heard] == [(7, None)]


def test_a_quarantine_that_never_ends_fails_the_request():
    desk = Desk(pools(1, 2), retry_max_retries=2)
    desk.submit()
    refuse_for_quarantine(desk, until=lambda _: desk.now > 2 * QUARANTINE_TIMEOUT_S)
    assert [failure.status for failure in desk.failures] == [503]
    assert QUARANTINE_TIMEOUT_S < desk.now < QUARANTINE_TIMEOUT_S + 10


def test_the_workers_of_a_vanished_host_are_one_loss_though_each_is_missed_at_its_own_time():
    desk = Desk(workers := pools(1, 4))
    desk.submit()
    for doomed in workers[1:4]:
        desk.report(doomed)  # its last `Status`
    desk.wait(5)
    for doomed in workers[1:4]:
        desk.dispatcher.on_health(doomed, "silent")
        desk.wait(0.2)
    desk.wait(1)
    assert not desk.failures and desk.latest()[1] is workers[4]


def test_a_stream_that_gets_further_outlives_any_number_of_workers():
    desk = Desk(pools(1, 2))
    desk.submit(count=200)
    for _ in range(10):
        _, decode = desk.latest()
        for _ in range(TOKENS_TO_CLEAR_FAILURES):
            desk.tell(decode)
        desk.lose(decode)
        desk.dispatcher.on_health(decode, None)
    assert not desk.failures and len(desk.submits()) == 22


def test_drained_workers_count_against_no_request():
    desk = Desk(pools(1, 2), retry_max_retries=1)
    desk.submit()
    for _ in range(6):
        _, decode = desk.latest()
        desk.report(decode, draining=True)
        assert desk.dispatcher.is_needed(decode)
        desk.lose(decode)
        desk.report(decode)
        desk.dispatcher.on_health(decode, None)
    assert not desk.failures and desk.dispatcher.failover.retries == {"worker_drained": 6}


def test_a_move_from_a_draining_worker_is_free_if_its_partner_tells_first():
    desk = Desk(workers := pools(2, 1), retry_max_retries=1)
    prefill, decode = desk.submit()
    desk.report(prefill, draining=True)
    desk.fail(decode, 503)
    desk.lose(prefill)
    assert desk.latest() == (workers[1], decode) and desk.dispatcher.failover.retries == {"worker_drained": 1}


def test_a_token_for_each_of_many_samples_does_not_clear_a_request_that_kills_its_workers():
    desk = Desk(workers := pools(1, 6))
    desk.submit(samples=TOKENS_TO_CLEAR_FAILURES)
    while not desk.failures:
        _, decode = desk.latest()
        for sample in range(TOKENS_TO_CLEAR_FAILURES):
            desk.tell(decode, sample=sample)
        desk.lose(decode)
        assert sum(bool(each.problem) for each in workers) <= 3


def test_replicas_that_end_together_are_one_loss():
    desk = Desk(workers := [*pools(1, 0), first := worker("decode"), worker("decode", replica_of=first)])
    desk.submit()
    desk.lose(first), desk.lose(workers[2])
    assert desk.latest() == (None, workers[0])


def test_a_suspect_is_not_risked_on_the_last_worker_however_many_replicas_it_has():
    desk = Desk(workers := [first := worker("prefill"), worker("prefill", replica_of=first), *pools(0, 2)])
    desk.submit()
    desk.lose(workers[2]), desk.lose(workers[3])
    assert len(desk.submits()) == 4


@pytest.mark.parametrize("partner_tells_first", [False, True])
def test_a_request_that_kills_its_workers_gets_three(partner_tells_first):
    desk = Desk(workers := pools(5, 5))
    desk.submit()
    while not desk.failures:
        prefill, decode = desk.latest()
        if partner_tells_first and prefill:
            desk.fail(decode, 503)
        desk.lose(prefill or decode)
    assert sum(bool(each.problem) for each in workers) == 3
    assert "may be the cause" in desk.failures[0].message


@pytest.mark.parametrize("earlier_losses", [0, 1, 2])
@pytest.mark.parametrize("step_s", [0.2, 60])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_request_moves_only_when_it_is_known_whether_its_last_step_has_killed(
    earlier_losses, step_s, is_lost
):
    desk = Desk(workers := pools(5, 5), retry_max_retries=9)
    desk.submit()
    for _ in range(earlier_losses):
        desk.lose(desk.latest()[0])
    (left, decode), sent = desk.latest(), len(desk.submits())
    desk.step_s[left] = step_s
    desk.fail(decode, 504)
    desk.wait(step_s - 0.01)
    assert len(desk.submits()) == sent and desk.dispatcher.count_unplaced() == 1
    assert desk.dispatcher.is_needed(left) and not desk.dispatcher.is_needed(decode)
    desk.lose(left) if is_lost else desk.wait(1)
    assert desk.dispatcher._requests["0"].num_crashes == earlier_losses + is_lost
    while not desk.failures:
        prefill, decode = desk.latest()
        desk.lose(prefill or decode)
    assert sum(bool(each.problem) for each in workers) == 3


@pytest.mark.parametrize("decode_is_back", [False, True])
def test_both_workers_of_a_try_are_one_loss_even_if_one_of_them_was_only_frozen(decode_is_back):
    desk = Desk(pools(2, 2))
    prefill, decode = desk.submit()
    desk.step_s[prefill] = 5
    desk.lose(decode), desk.lose(prefill)
    if decode_is_back:
        desk.dispatcher.on_health(decode, None)
        desk.wait(1)
    assert len(desk.submits()) == 4 and desk.dispatcher._requests["0"].num_crashes == 1


def test_suspects_run_one_at_a_time_so_that_the_innocent_are_cleared():
    desk = Desk(workers := pools(1, 1))
    desk.submit(), desk.submit()
    for spare in pools(0, 2):
        workers.append(spare)
        desk.lose(desk.latest()[1])
    workers += pools(0, 1)
    assert [len(desk.submits(request_id)) for request_id in "01"] == [6, 4]
    desk.lose(desk.latest()[1])
    desk.wait(NO_WORKER_TIMEOUT_S)
    assert [event.request_id for event in desk.heard] == ["0"]
    assert desk.latest("1")[1] is workers[-1]


@pytest.mark.parametrize("was_restarted", [False, True])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_lost_worker_that_is_back_in_the_same_life_was_not_killed(place, was_restarted):
    desk, lost = Desk(pools(1, 5)), []
    desk.submit()
    for _ in range(3):
        lost.append(desk.latest()[1])
        desk.lose(lost[-1])
    if was_restarted:
        lost[place].boot = worker("decode", boot_id="another").boot
    desk.dispatcher.on_health(lost[place], None)
    desk.wait(NO_WORKER_TIMEOUT_S)
    assert (len(desk.submits()), len(desk.failures)) == ((6, 1) if was_restarted else (8, 0))


def test_a_suspect_whose_handoff_broke_keeps_its_turn_or_it_would_be_blamed_for_the_next_ones_victim():
    desk = Desk(workers := pools(1, 1))
    desk.submit(), desk.submit()
    for spare in pools(0, 2):
        workers.append(spare)
        desk.lose(desk.latest()[1])
    desk.fail(workers[-1], 503)
    desk.wait(0.15)
    assert [len(desk.submits(request_id)) for request_id in "01"] == [6, 4]
    desk.wait(1)
    assert [len(desk.submits(request_id)) for request_id in "01"] == [7, 4]


@pytest.mark.parametrize("one_returns", [False, True])
def test_a_suspect_is_not_risked_on_the_last_worker(one_returns):
    desk = Desk(workers := pools(1, 2))
    desk.submit()
    desk.lose(workers[1]), desk.lose(workers[2])
    desk.wait(SPARE_WORKER_TIMEOUT_S - 2)
    assert len(desk.submits()) == 4 and not desk.failures
    if one_returns:
        desk.dispatcher.on_health(workers[1], None)
    desk.wait(3)
    assert (len(desk.submits()), len(desk.failures)) == ((6, 0) if one_returns else (4, 1))


@pytest.mark.parametrize("gone", [0, 1])
def test_with_one_role_gone_the_other_serves_whole_requests(gone):
    desk = Desk(workers := pools(1, 1))
    desk.submit()
    desk.lose(workers[gone])
    left = workers[1 - gone]
    assert desk.latest() == desk.submit() == (None, left)
    assert desk.sent[-1][1].handoff is None
    assert f"only {left.role} workers" in desk.dispatcher.placer.degradation()
    desk.dispatcher.submit(Submit("e", [1], Sampling(1), embed=True), desk.heard.append)
    assert desk.sent[-1][0] is left and desk.dispatcher.attempts.num_unsplit == 2


def test_without_the_fallback_a_lost_role_is_a_prompt_503():
    desk = Desk(workers := pools(1, 1), disable_single_role_fallback=True)
    desk.submit()
    desk.lose(workers[0])
    with pytest.raises(ApiError, match=r"prefill worker .*: gone"):
        desk.submit()
    desk.wait(NO_WORKER_TIMEOUT_S)
    assert [failure.status for failure in desk.failures] == [503]


def test_a_role_that_was_never_seen_is_waited_for_at_first():
    desk = Desk([decode := worker("decode")])
    for _ in range(2):
        with pytest.raises(ApiError, match="no prefill worker"):
            desk.submit()
        desk.wait(COLD_START_S / 2)
    assert desk.submit() == (None, decode)


def test_a_role_whose_workers_were_all_switched_is_not_taken_to_be_starting():
    workers = pools(1, 1)
    workers[0].role = "decode"
    assert Desk(workers).submit()[0] is None


def test_a_role_that_was_seen_only_while_it_drained_is_not_taken_to_be_starting():
    desk = Desk(workers := pools(1, 1))
    desk.report(workers[1], draining=True)
    desk.dispatcher.on_health(workers[1], "gone")
    assert desk.submit() == (None, workers[0])


def test_a_full_worker_passes_a_request_on_and_only_then_is_it_a_429():
    desk = Desk(workers := pools(2, 1))
    full, decode = desk.submit()
    desk.fail(decode, 429, source=full)
    assert desk.latest() == (workers[1], decode)
    assert desk.sent[-1][1].attempt == 0  # so that it skips no queue
    desk.fail(workers[1], 429, source=workers[1])
    assert [failure.status for failure in desk.failures] == [429]
    assert not desk.dispatcher.failover.retries and [each.load for each in workers] == [0, 0, 0]


@pytest.mark.parametrize("relief", ["time passes", "a request ends"])
def test_a_full_worker_is_not_asked_again_until_something_has_changed(relief):
    desk = Desk(pools(1, 1))
    _, decode = desk.submit()
    desk.submit()
    desk.fail(decode, 429, "1", source=decode)
    with pytest.raises(ApiError) as refusal:
        desk.submit()
    assert refusal.value.status == 429 and not desk.submits("2")
    desk.wait(QUEUE_FULL_S) if relief == "time passes" else desk.tell(decode, finish="stop")
    assert desk.submit()[1] is decode


def test_a_worker_that_other_routers_have_filled_is_asked_by_one_request_at_a_time():
    desk = Desk(pools(1, 1))
    _, decode = desk.submit()
    desk.fail(decode, 429, source=decode)
    assert desk.submit()[1] is decode
    with pytest.raises(ApiError, match="queue is full"):
        desk.submit()


@pytest.mark.parametrize("count", [0, 1], ids=["removed", "not yet found"])
def test_a_router_without_pools_asks_for_no_prefill_worker(count):
    workers = pools(0, count)
    for each in workers:
        each.boot, each.problem = None, "it has not answered yet"
    with pytest.raises(ApiError, match=r"^no worker can serve: \w") as refusal:
        Desk(workers, unsplit=True).submit()
    assert "prefill" not in str(refusal.value)


def test_a_stream_waits_for_the_restart_of_the_single_worker_but_not_for_ever():
    desk = Desk(pools(0, 1), unsplit=True, frozen_after_s=300)
    desk.lose(desk.submit()[1])
    desk.wait(300 + RESTART_TIMEOUT_S - 2)
    assert not desk.failures
    desk.wait(2)
    assert [failure.status for failure in desk.failures] == [503]
