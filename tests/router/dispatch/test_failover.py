"""Tests where a request is retried when its worker or its hand-off fails, in virtual time and without I/O."""

import pytest

from support.harness.dispatcher import DispatchHarness, pools, worker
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


def test_a_retry_resumes_after_the_tokens_that_were_delivered():
    harness = DispatchHarness(workers := pools(1, 2))
    prefill, first = harness.submit()
    for token in (7, 8):
        harness.emit(first, token, cached_tokens=3)
    harness.lose(first)
    assert harness.latest() == (prefill, workers[2])
    (_, imported), (_, exported) = harness.submits()[2:]
    assert (imported.prompt, imported.resume, imported.attempt) == ([1, 7, 8], Resume(0, 2), 1)
    assert (exported.prompt, exported.resume, exported.sampling) == ([1, 7, 8], Resume(0, 2), Sampling(40))
    harness.emit(first, 66)  # it was only frozen
    harness.emit(workers[2], 66, position=1)
    harness.emit(workers[2], 9, cached_tokens=16, finish="stop")
    assert [(e.request_id, e.token, e.cached_tokens) for e in harness.events] == [
        ("0", 7, 3),
        ("0", 8, 3),
        ("0", 9, 0),
    ]
    assert [each.load for each in workers] == [0, 0, 0]
    assert harness.dispatcher.failover.retries == {"worker_lost": 1}


def test_each_unfinished_sample_is_resumed_separately():
    harness = DispatchHarness(workers := pools(1, 2))
    prefill, first = harness.submit(samples=4)
    harness.emit(first, 5, sample=0, finish="stop")
    harness.emit(first, 6, sample=1)
    harness.emit(first, 7, sample=2)
    harness.lose(first)
    resumed = [submit for receiver, submit in harness.submits() if receiver is workers[2]]
    assert [(each.prompt, each.resume) for each in resumed] == [
        ([1, 6], Resume(1, 1)),
        ([1, 7], Resume(2, 1)),
        ([1], Resume(3, 0)),
    ]
    harness.dispatcher.cancel("0", 2)
    assert harness.sent[-2:] == [(each, Cancel(resumed[1].request_id)) for each in (workers[2], prefill)]
    for sample in (1, 3):
        harness.emit(workers[2], sample=sample, finish="stop")
    assert [event.sample for event in harness.events] == [0, 1, 2, 1, 3]
    assert [each.load for each in workers] == [0, 0, 0]


def test_a_cancelled_sample_stays_cancelled_in_a_retry():
    harness = DispatchHarness(workers := pools(1, 2))
    _, first = harness.submit(samples=3)
    harness.dispatcher.cancel("0", 1)
    harness.lose(first)
    assert harness.sent[-1] == (workers[2], Cancel(harness.submits()[-1][1].request_id, 1))


def test_a_missing_token_causes_a_retry_on_another_worker():
    harness = DispatchHarness(workers := pools(1, 2))
    harness.emit(harness.submit()[1], position=1)
    harness.wait(1)
    assert (harness.events, harness.latest()[1]) == ([], workers[2])


def test_a_request_that_is_cancelled_between_attempts_is_not_retried():
    harness = DispatchHarness(workers := pools(1, 2))
    harness.dispatcher.on_health(harness.submit()[1], "gone")
    harness.dispatcher.cancel("0")
    harness.wait(60)
    assert (len(harness.submits()), harness.events, [each.load for each in workers]) == (2, [], [0, 0, 0])


def test_a_request_with_output_is_retried_only_on_the_same_weights():
    old, new = ([worker(role, fingerprint=name) for role in ("prefill", "decode")] for name in ("old", "new"))
    harness = DispatchHarness(old + new)
    harness.emit(harness.submit()[1])
    harness.lose(old[1])
    assert harness.latest() == (None, old[0])
    harness.lose(old[0])
    harness.wait(NO_WORKER_TIMEOUT_S)
    assert [failure.status for failure in harness.failures] == [503]


@pytest.mark.parametrize(("mode", "has_moved"), [(None, False), ("H200, TP 1", True)])
def test_a_request_without_output_moves_to_another_version_only_in_its_deterministic_mode(mode, has_moved):
    old = [worker(role, fingerprint="old", deterministic="H100, TP 1") for role in ("prefill", "decode")]
    new = [worker(role, fingerprint="new", deterministic=mode) for role in ("prefill", "decode")]
    harness = DispatchHarness(old + new)
    assert harness.submit() == tuple(old)
    harness.lose(old[1]), harness.lose(old[0])
    harness.wait(NO_WORKER_TIMEOUT_S)
    assert (harness.latest() == tuple(new)) == has_moved
    assert [failure.status for failure in harness.failures] == ([] if has_moved else [503])


def test_the_decode_worker_prefills_a_retry_that_exceeds_the_prefill_workers_context():
    harness = DispatchHarness(
        workers := [worker("prefill", context_length=3), worker("decode"), worker("decode")]
    )
    _, first = harness.submit()
    harness.emit(first), harness.emit(first)
    harness.lose(first)
    assert harness.latest() == (None, workers[2])


@pytest.mark.parametrize("then", ["it stops", "a larger one returns", "none returns"])
def test_a_retry_on_a_worker_with_a_shorter_context_runs_until_that_is_full(then):
    small, large = worker("prefill", context_length=4), worker("decode")
    harness = DispatchHarness([small, large], retry_max_retries=2)  # Only the lost worker uses up an attempt.
    harness.emit(harness.submit()[1])
    harness.lose(large)
    assert harness.latest() == (None, small) and harness.sent[-1][1].sampling.max_new_tokens == 3
    harness.emit(small)
    if then == "a larger one returns":
        harness.dispatcher.on_health(large, None)
    harness.emit(small, finish="stop" if then == "it stops" else "length")
    harness.wait(NO_WORKER_TIMEOUT_S + 1)
    assert [event.finish for event in harness.events[:3]] == [
        None,
        None,
        "stop" if then == "it stops" else None,
    ]
    assert [failure.status for failure in harness.failures] == [503] * (then == "none returns")
    if then == "a larger one returns":
        receiver, submit = harness.sent[-1]
        assert (receiver, submit.resume, submit.sampling) == (large, Resume(0, 3), Sampling(40))


def test_a_prompt_that_was_accepted_is_not_moved_to_a_prefill_worker_that_would_refuse_it():
    harness = DispatchHarness(
        workers := [worker("prefill"), worker("prefill", context_length=1), worker("decode")]
    )
    harness.lose(harness.submit()[0])
    assert harness.latest() == (None, workers[2])


def test_a_failed_hand_off_is_retried_with_another_prefill_worker_and_then_on_decode_alone():
    harness = DispatchHarness(workers := pools(3, 1))
    tried = [harness.submit()]
    for _ in range(2):
        harness.fail(workers[3], 502)
        harness.wait(0.5)
        tried.append(harness.latest())
    assert [prefill for prefill, _ in tried] == [workers[0], workers[1], None]
    assert (harness.dispatcher.failover.retries, harness.dispatcher.attempts.num_unsplit) == (
        {"handoff_failed": 2},
        1,
    )


@pytest.mark.parametrize("names_its_source", [False, True])
def test_a_prefill_worker_runs_a_request_that_failed_on_every_decode_worker(names_its_source):
    harness = DispatchHarness(pools(1, 1))
    prefill, decode = harness.submit()
    while harness.latest()[1] is decode:
        harness.fail(decode, 503, source=decode if names_its_source else None)
        harness.wait(0.5)
        assert not harness.failures
    assert harness.latest() == (None, prefill)


def test_a_circuit_opens_for_longer_after_each_half_open_failure_and_closes_on_success():
    harness = DispatchHarness(pools(1, 1))
    prefill, decode = harness.submit()
    harness.submit()
    for request_id in "01":
        harness.fail(decode, 503, request_id)
    for open_s in (1, 2, 4):
        harness.wait(open_s - 0.1)
        assert harness.submit() == (None, decode) and "every pair" in harness.dispatcher.placer.degradation()
        harness.wait(0.2)
        assert harness.submit() == (prefill, decode)
        probe = harness.sent[-1][1].request_id
        assert harness.submit() == (None, decode)
        if open_s < 4:
            harness.fail(decode, 503, probe)
    harness.emit(decode, request_id=probe)
    assert harness.submit() == (prefill, decode) and not harness.dispatcher.placer.degradation()
    assert not harness.failures


@pytest.mark.parametrize("status", [400, 413])
def test_a_4xx_error_is_not_retried_and_counts_against_no_worker(status):
    harness = DispatchHarness(pools(1, 1))
    prefill, decode = harness.submit()
    harness.fail(decode, status, source=prefill)
    assert [failure.status for failure in harness.failures] == [status]
    assert harness.submit() == (prefill, decode) and not harness.dispatcher.failover.retries


def test_the_worker_at_fault_is_avoided_whichever_worker_reports_the_failure():
    harness = DispatchHarness(workers := pools(2, 2), policy="power_of_two")
    for request_id in map(str, range(10)):
        prefill, decode = harness.submit()
        harness.fail(prefill, 500, request_id, source=decode)
        harness.wait(1)
        assert harness.latest(request_id)[1] in set(workers[2:]) - {decode}
    assert not harness.dispatcher.placer.breaker


@pytest.mark.parametrize("tries", [1, 3])
def test_retries_are_limited(tries):
    harness = DispatchHarness(pools(1, 1), retry_max_retries=tries, disable_single_role_fallback=True)
    _, decode = harness.submit()
    for _ in range(tries):
        assert not harness.failures
        harness.fail(decode, 500, source=decode)
        harness.wait(1)
    assert [failure.status for failure in harness.failures] == [500]
    assert harness.receivers(Submit).count(decode) == tries


def test_a_nan_failure_is_retried_on_one_other_worker_and_counts_against_none():
    harness = DispatchHarness(workers := pools(1, 3))
    _, first = harness.submit()
    harness.fail(first, 400, source=first, is_nan=True)
    harness.wait(1)
    _, second = harness.latest()
    assert second is not first and not harness.failures
    harness.fail(second, 400, source=second, is_nan=True)
    harness.wait(10)
    assert [failure.status for failure in harness.failures] == [400] and len(harness.submits()) == 4
    assert not any(each.is_failing or each.load for each in workers)


def test_a_nan_is_reported_as_one_when_retries_are_disabled():
    harness = DispatchHarness(pools(1, 1), disable_retries=True)
    _, decode = harness.submit()
    harness.fail(decode, 400, source=decode, is_nan=True)
    assert [(failure.status, failure.is_nan) for failure in harness.failures] == [(400, True)]


@pytest.mark.parametrize("statuses", [(400, 500, 400), (500, 400, 400)])
def test_the_retry_after_a_nan_uses_up_no_attempt(statuses):
    harness = DispatchHarness(pools(1, 3), retry_max_retries=2)
    harness.submit()
    for status in statuses:
        assert not harness.failures
        _, decode = harness.latest()
        harness.fail(decode, status, source=decode, is_nan=status == 400)
        harness.wait(1)
    assert [(failure.status, failure.is_nan) for failure in harness.failures] == [(400, True)]


def refuse_for_quarantine(harness, until):
    """Every worker that gets the request refuses it, until `until` accepts the worker that has it."""
    while not harness.failures and not until(decode_worker := harness.latest()[1]):
        harness.fail(decode_worker, 503, is_quarantine=True)
        harness.wait(2.5)


@pytest.mark.parametrize("recovers", range(4))
def test_a_request_waits_for_any_pool_to_leave_quarantine_without_using_its_retries(recovers):
    harness = DispatchHarness(workers := pools(2, 2), retry_max_retries=2)
    harness.submit()
    refuse_for_quarantine(harness, until=lambda each: harness.now > 35 and each is workers[recovers])
    assert not harness.failures and harness.now < QUARANTINE_TIMEOUT_S
    harness.fail(workers[recovers], 500, source=workers[recovers])
    harness.wait(2.5)
    harness.emit(harness.latest()[1], 7, finish="stop")
    assert [(event.token, event.failure) for event in harness.events] == [(7, None)]


def test_a_quarantine_that_never_ends_fails_the_request():
    harness = DispatchHarness(pools(1, 2), retry_max_retries=2)
    harness.submit()
    refuse_for_quarantine(harness, until=lambda _: harness.now > 2 * QUARANTINE_TIMEOUT_S)
    assert [failure.status for failure in harness.failures] == [503]
    assert QUARANTINE_TIMEOUT_S < harness.now < QUARANTINE_TIMEOUT_S + 10


def test_the_workers_of_a_vanished_host_count_as_one_crash_although_they_time_out_separately():
    harness = DispatchHarness(workers := pools(1, 4))
    harness.submit()
    for doomed in workers[1:4]:
        harness.report(doomed)  # its last `Status`
    harness.wait(5)
    for doomed in workers[1:4]:
        harness.dispatcher.on_health(doomed, "silent")
        harness.wait(0.2)
    harness.wait(1)
    assert not harness.failures and harness.latest()[1] is workers[4]


def test_a_request_that_makes_progress_survives_any_number_of_lost_workers():
    harness = DispatchHarness(pools(1, 2))
    harness.submit(count=200)
    for _ in range(10):
        _, decode = harness.latest()
        for _ in range(TOKENS_TO_CLEAR_FAILURES):
            harness.emit(decode)
        harness.lose(decode)
        harness.dispatcher.on_health(decode, None)
    assert not harness.failures and len(harness.submits()) == 22


def test_drained_workers_count_against_no_request():
    harness = DispatchHarness(pools(1, 2), retry_max_retries=1)
    harness.submit()
    for _ in range(6):
        _, decode = harness.latest()
        harness.report(decode, draining=True)
        assert harness.dispatcher.is_needed(decode)
        harness.lose(decode)
        harness.report(decode)
        harness.dispatcher.on_health(decode, None)
    assert not harness.failures and harness.dispatcher.failover.retries == {"worker_drained": 6}


def test_a_drained_worker_uses_no_retry_even_if_its_peer_reports_the_failure_first():
    harness = DispatchHarness(workers := pools(2, 1), retry_max_retries=1)
    prefill, decode = harness.submit()
    harness.report(prefill, draining=True)
    harness.fail(decode, 503)
    harness.lose(prefill)
    assert harness.latest() == (workers[1], decode) and harness.dispatcher.failover.retries == {
        "worker_drained": 1
    }


def test_one_token_for_each_of_many_samples_does_not_clear_a_requests_crashes():
    harness = DispatchHarness(workers := pools(1, 6))
    harness.submit(samples=TOKENS_TO_CLEAR_FAILURES)
    while not harness.failures:
        _, decode = harness.latest()
        for sample in range(TOKENS_TO_CLEAR_FAILURES):
            harness.emit(decode, sample=sample)
        harness.lose(decode)
        assert sum(bool(each.problem) for each in workers) <= 3


def test_replicas_that_die_together_count_as_one_crash():
    harness = DispatchHarness(
        workers := [*pools(1, 0), first := worker("decode"), worker("decode", replica_of=first)]
    )
    harness.submit()
    harness.lose(first), harness.lose(workers[2])
    assert harness.latest() == (None, workers[0])


def test_an_isolated_request_does_not_run_on_the_last_worker_however_many_replicas_it_has():
    harness = DispatchHarness(
        workers := [first := worker("prefill"), worker("prefill", replica_of=first), *pools(0, 2)]
    )
    harness.submit()
    harness.lose(workers[2]), harness.lose(workers[3])
    assert len(harness.submits()) == 4


@pytest.mark.parametrize("peer_reports_first", [False, True])
def test_a_request_that_crashes_its_workers_fails_after_three(peer_reports_first):
    harness = DispatchHarness(workers := pools(5, 5))
    harness.submit()
    while not harness.failures:
        prefill, decode = harness.latest()
        if peer_reports_first and prefill:
            harness.fail(decode, 503)
        harness.lose(prefill or decode)
    assert sum(bool(each.problem) for each in workers) == 3
    assert "may be the cause" in harness.failures[0].message


@pytest.mark.parametrize("earlier_crashes", [0, 1, 2])
@pytest.mark.parametrize("step_s", [0.2, 60])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_retry_waits_until_the_old_worker_has_survived_or_crashed_in_its_last_step(
    earlier_crashes, step_s, is_lost
):
    harness = DispatchHarness(workers := pools(5, 5), retry_max_retries=9)
    harness.submit()
    for _ in range(earlier_crashes):
        harness.lose(harness.latest()[0])
    (left, decode), sent = harness.latest(), len(harness.submits())
    harness.step_s[left] = step_s
    harness.fail(decode, 504)
    harness.wait(step_s - 0.01)
    assert len(harness.submits()) == sent and harness.dispatcher.count_unplaced() == 1
    assert harness.dispatcher.is_needed(left) and not harness.dispatcher.is_needed(decode)
    harness.lose(left) if is_lost else harness.wait(1)
    assert harness.dispatcher._requests["0"].num_crashes == earlier_crashes + is_lost
    while not harness.failures:
        prefill, decode = harness.latest()
        harness.lose(prefill or decode)
    assert sum(bool(each.problem) for each in workers) == 3


@pytest.mark.parametrize("decode_is_back", [False, True])
def test_both_workers_of_an_attempt_count_as_one_crash_even_if_one_was_only_frozen(decode_is_back):
    harness = DispatchHarness(pools(2, 2))
    prefill, decode = harness.submit()
    harness.step_s[prefill] = 5
    harness.lose(decode), harness.lose(prefill)
    if decode_is_back:
        harness.dispatcher.on_health(decode, None)
        harness.wait(1)
    assert len(harness.submits()) == 4 and harness.dispatcher._requests["0"].num_crashes == 1


def test_requests_that_may_crash_workers_run_one_at_a_time_so_that_only_the_cause_fails():
    harness = DispatchHarness(workers := pools(1, 1))
    harness.submit(), harness.submit()
    for spare in pools(0, 2):
        workers.append(spare)
        harness.lose(harness.latest()[1])
    workers += pools(0, 1)
    assert [len(harness.submits(request_id)) for request_id in "01"] == [6, 4]
    harness.lose(harness.latest()[1])
    harness.wait(NO_WORKER_TIMEOUT_S)
    assert [event.request_id for event in harness.events] == ["0"]
    assert harness.latest("1")[1] is workers[-1]


@pytest.mark.parametrize("was_restarted", [False, True])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_lost_worker_that_returns_with_the_same_boot_id_counts_as_no_crash(place, was_restarted):
    harness, lost = DispatchHarness(pools(1, 5)), []
    harness.submit()
    for _ in range(3):
        lost.append(harness.latest()[1])
        harness.lose(lost[-1])
    if was_restarted:
        lost[place].boot = worker("decode", boot_id="another").boot
    harness.dispatcher.on_health(lost[place], None)
    harness.wait(NO_WORKER_TIMEOUT_S)
    assert (len(harness.submits()), len(harness.failures)) == ((6, 1) if was_restarted else (8, 0))


def test_an_isolated_request_whose_hand_off_failed_is_retried_before_the_next_one_starts():
    harness = DispatchHarness(workers := pools(1, 1))
    harness.submit(), harness.submit()
    for spare in pools(0, 2):
        workers.append(spare)
        harness.lose(harness.latest()[1])
    harness.fail(workers[-1], 503)
    harness.wait(0.15)
    assert [len(harness.submits(request_id)) for request_id in "01"] == [6, 4]
    harness.wait(1)
    assert [len(harness.submits(request_id)) for request_id in "01"] == [7, 4]


@pytest.mark.parametrize("one_returns", [False, True])
def test_an_isolated_request_does_not_run_on_the_last_worker(one_returns):
    harness = DispatchHarness(workers := pools(1, 2))
    harness.submit()
    harness.lose(workers[1]), harness.lose(workers[2])
    harness.wait(SPARE_WORKER_TIMEOUT_S - 2)
    assert len(harness.submits()) == 4 and not harness.failures
    if one_returns:
        harness.dispatcher.on_health(workers[1], None)
    harness.wait(3)
    assert (len(harness.submits()), len(harness.failures)) == ((6, 0) if one_returns else (4, 1))


@pytest.mark.parametrize("gone", [0, 1])
def test_with_one_role_gone_the_other_serves_whole_requests(gone):
    harness = DispatchHarness(workers := pools(1, 1))
    harness.submit()
    harness.lose(workers[gone])
    left = workers[1 - gone]
    assert harness.latest() == harness.submit() == (None, left)
    assert harness.sent[-1][1].handoff is None
    assert f"only {left.role} workers" in harness.dispatcher.placer.degradation()
    harness.dispatcher.submit(Submit("e", [1], Sampling(1), embed=True), harness.events.append)
    assert harness.sent[-1][0] is left and harness.dispatcher.attempts.num_unsplit == 2


def test_without_the_fallback_a_lost_role_gives_a_503_at_once():
    harness = DispatchHarness(workers := pools(1, 1), disable_single_role_fallback=True)
    harness.submit()
    harness.lose(workers[0])
    with pytest.raises(ApiError, match=r"prefill worker .*: gone"):
        harness.submit()
    harness.wait(NO_WORKER_TIMEOUT_S)
    assert [failure.status for failure in harness.failures] == [503]


def test_a_role_that_was_never_seen_is_waited_for_at_first():
    harness = DispatchHarness([decode := worker("decode")])
    for _ in range(2):
        with pytest.raises(ApiError, match="no prefill worker"):
            harness.submit()
        harness.wait(COLD_START_S / 2)
    assert harness.submit() == (None, decode)


def test_a_role_whose_workers_were_all_switched_is_not_taken_to_be_starting():
    workers = pools(1, 1)
    workers[0].role = "decode"
    assert DispatchHarness(workers).submit()[0] is None


def test_a_role_that_was_seen_only_while_it_drained_is_not_taken_to_be_starting():
    harness = DispatchHarness(workers := pools(1, 1))
    harness.report(workers[1], draining=True)
    harness.dispatcher.on_health(workers[1], "gone")
    assert harness.submit() == (None, workers[0])


def test_a_request_gets_a_429_only_after_every_workers_queue_was_full():
    harness = DispatchHarness(workers := pools(2, 1))
    full, decode = harness.submit()
    harness.fail(decode, 429, source=full)
    assert harness.latest() == (workers[1], decode)
    assert harness.sent[-1][1].attempt == 0  # so that it skips no queue
    harness.fail(workers[1], 429, source=workers[1])
    assert [failure.status for failure in harness.failures] == [429]
    assert not harness.dispatcher.failover.retries and [each.load for each in workers] == [0, 0, 0]


@pytest.mark.parametrize("relief", ["time passes", "a request ends"])
def test_a_full_worker_is_not_asked_again_until_something_has_changed(relief):
    harness = DispatchHarness(pools(1, 1))
    _, decode = harness.submit()
    harness.submit()
    harness.fail(decode, 429, "1", source=decode)
    with pytest.raises(ApiError) as refusal:
        harness.submit()
    assert refusal.value.status == 429 and not harness.submits("2")
    harness.wait(QUEUE_FULL_S) if relief == "time passes" else harness.emit(decode, finish="stop")
    assert harness.submit()[1] is decode


def test_a_worker_that_other_routers_have_filled_is_asked_by_one_request_at_a_time():
    harness = DispatchHarness(pools(1, 1))
    _, decode = harness.submit()
    harness.fail(decode, 429, source=decode)
    assert harness.submit()[1] is decode
    with pytest.raises(ApiError, match="queue is full"):
        harness.submit()


@pytest.mark.parametrize("count", [0, 1], ids=["removed", "not yet found"])
def test_the_error_of_an_unsplit_router_does_not_ask_for_a_prefill_worker(count):
    workers = pools(0, count)
    for each in workers:
        each.boot, each.problem = None, "it has not answered yet"
    with pytest.raises(ApiError, match=r"^no worker can serve: \w") as refusal:
        DispatchHarness(workers, unsplit=True).submit()
    assert "prefill" not in str(refusal.value)


def test_a_stream_waits_for_the_restart_of_the_single_worker_but_not_for_ever():
    harness = DispatchHarness(pools(0, 1), unsplit=True, frozen_after_s=300)
    harness.lose(harness.submit()[1])
    harness.wait(300 + RESTART_TIMEOUT_S - 2)
    assert not harness.failures
    harness.wait(2)
    assert [failure.status for failure in harness.failures] == [503]
