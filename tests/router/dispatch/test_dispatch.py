"""Tests the dispatcher and the routing policies in virtual time, without I/O."""

import itertools
from collections import Counter

import pytest

from support.harness.dispatcher import DispatchHarness, worker
from twostroke.common.api.errors import ApiError
from twostroke.common.protocol.engine import Cancel, Failure, Sampling, Submit

STEPS = {
    "prefill finishes": lambda harness, prefill, _: harness.emit(prefill, 99, finish="length"),
    "prefill fails": lambda harness, prefill, _: harness.emit(prefill, None, failure=Failure(500, "no")),
    "prefill dies": lambda harness, prefill, _: harness.dispatcher.on_health(prefill, "gone"),
    "token": lambda harness, _, decode: harness.emit(decode),
    "decode finishes": lambda harness, _, decode: harness.emit(decode, finish="length"),
    "decode fails": lambda harness, _, decode: harness.emit(decode, None, failure=Failure(500, "no")),
    "decode dies": lambda harness, _, decode: harness.dispatcher.on_health(decode, "gone"),
    "client leaves": lambda harness, *_: harness.dispatcher.cancel("0"),
}


def test_every_order_of_events_ends_once_and_releases_load_once():
    for steps in itertools.product(STEPS, repeat=4):
        prefill, decode = worker("prefill"), worker("decode")
        harness = DispatchHarness([prefill, decode], disable_retries=True)
        harness.submit()
        ending, tokens, prefill_is_busy = None, 0, True
        for step in steps:
            STEPS[step](harness, prefill, decode)
            if not ending:
                tokens += step in ("token", "decode finishes")
                prefill_is_busy &= not step.startswith("prefill")
                survives = step in ("token", "prefill finishes") or (step.startswith("prefill") and tokens)
                ending = None if survives else step
            assert (prefill.load, decode.load) == ((0, 0) if ending else (prefill_is_busy, 1)), steps
        cancelled = ending not in (None, "decode finishes")
        failed = cancelled and ending != "client leaves"
        assert [event.token for event in harness.events] == [7] * tokens + [None] * failed, steps
        assert harness.receivers(Cancel) == ([decode, prefill] if cancelled else []), steps


@pytest.mark.parametrize("last_is_cancelled", [False, True])
def test_a_request_lasts_until_each_sample_has_finished_or_is_cancelled(last_is_cancelled):
    prefill, decode = worker("prefill"), worker("decode")
    harness = DispatchHarness([prefill, decode])
    harness.submit(samples=3)
    harness.emit(decode, sample=1, finish="stop")
    for sample in (0, 0, 1):
        harness.dispatcher.cancel("0", sample)
    harness.emit(decode, sample=0, finish="stop")
    assert (harness.sent[2:], decode.load) == ([(decode, Cancel("0", 0))], 1)
    if last_is_cancelled:
        harness.dispatcher.cancel("0", 2)
        assert harness.sent[3:] == [(decode, Cancel("0")), (prefill, Cancel("0"))]
    harness.emit(decode, sample=2, finish="length")
    assert [event.sample for event in harness.events] == ([1] if last_is_cancelled else [1, 2])
    assert (prefill.load, decode.load) == (0, 0)


def test_an_embedding_goes_to_a_prefill_worker_alone():
    prefill, decode = worker("prefill"), worker("decode")
    harness, request = DispatchHarness([prefill, decode]), Submit("0", [1], Sampling(1), embed=True)
    harness.dispatcher.submit(request, harness.events.append)
    assert (prefill.load, decode.load) == (1, 0)
    harness.emit(prefill, None, embedding=[0.5])
    assert (harness.sent, harness.events[0].embedding, prefill.load) == ([(prefill, request)], [0.5], 0)


def test_the_decode_worker_gets_its_submit_before_the_prefill_worker():
    prefill, decode = worker("prefill"), worker("decode")
    harness = DispatchHarness([prefill, decode])
    harness.submit()
    assert harness.receivers(Submit) == [decode, prefill]


def test_a_lost_worker_does_not_affect_the_requests_of_other_workers():
    harness = DispatchHarness(
        [worker(role) for role in ("prefill", "prefill", "decode", "decode")], disable_retries=True
    )
    (_, doomed), (prefill, decode) = harness.submit(), harness.submit()
    harness.dispatcher.on_health(doomed, "gone")
    assert [event.request_id for event in harness.events] == ["0"]
    assert (prefill.load, decode.load) == (1, 1)
    assert {harness.submit()[1] for _ in range(4)} == {decode}


@pytest.mark.parametrize(
    ("policy", "spread"), [("cache_aware", 0), ("round_robin", 0), ("power_of_two", 4), ("random", 60)]
)
def test_policies_spread_requests(policy, spread):
    workers = [worker(role) for role in ("prefill", "decode") for _ in range(3)]
    harness = DispatchHarness(workers, policy)
    for _ in range(300):
        harness.submit()
    assert all(abs(each.load - 100) <= spread / 2 for each in workers)


def test_power_of_two_avoids_the_busier_worker():
    busy, idle = worker("prefill"), worker("prefill")
    busy.load = 10
    harness = DispatchHarness([busy, idle, worker("decode")], "power_of_two")
    assert {harness.submit()[0] for _ in range(10)} == {idle}


def test_each_role_may_have_a_policy_of_its_own():
    workers = [worker(role) for role in ("prefill", "prefill", "decode", "decode")]
    workers[0].load = workers[2].load = 10
    harness = DispatchHarness(workers, "random", prefill_policy="power_of_two", decode_policy="round_robin")
    assert [harness.submit() for _ in range(4)] == [(workers[1], workers[2]), (workers[1], workers[3])] * 2


def test_workers_pair_only_within_their_version_and_all_are_used():
    roles = ("prefill", "decode", "decode")
    workers = [worker(role, fingerprint=revision) for revision in ("old", "new") for role in roles]
    harness = DispatchHarness(workers)
    pairs = Counter(harness.submit() for _ in range(8))
    assert all(prefill.info.fingerprint == decode.info.fingerprint for prefill, decode in pairs)
    assert list(pairs.values()) == [2] * 4


def test_the_context_is_the_smallest_among_the_decode_workers_that_serve():
    unpaired = worker("decode", fingerprint="other", context_length=10)
    decodes = [worker("decode", context_length=length) for length in (120, 90)]
    harness = DispatchHarness([worker("prefill", context_length=50), *decodes, unpaired])
    assert harness.dispatcher.model().context_length == 90


def test_a_refused_request_leaves_no_state():
    decode = worker("decode")
    harness = DispatchHarness([decode])
    with pytest.raises(ApiError, match="no prefill worker"):
        harness.submit()
    assert (harness.sent, decode.load) == ([], 0)
