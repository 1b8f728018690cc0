"""Dispatch and the policies, stepped by hand with no I/O."""

import itertools
from collections import Counter

import pytest

from support.dispatching import Desk, worker
from twostroke.common.api.errors import ApiError
from twostroke.common.protocol.engine import Cancel, Failure, Sampling, Submit

STEPS = {
    "prefill finishes": lambda desk, prefill, _: desk.tell(prefill, 99, finish="length"),
    "prefill fails": lambda desk, prefill, _: desk.tell(prefill, None, failure=Failure(500, "no")),
    "prefill dies": lambda desk, prefill, _: desk.dispatcher.on_health(prefill, "gone"),
    "token": lambda desk, _, decode: desk.tell(decode),
    "decode finishes": lambda desk, _, decode: desk.tell(decode, finish="length"),
    "decode fails": lambda desk, _, decode: desk.tell(decode, None, failure=Failure(500, "no")),
    "decode dies": lambda desk, _, decode: desk.dispatcher.on_health(decode, "gone"),
    "client leaves": lambda desk, *_: desk.dispatcher.cancel("0"),
}


def test_every_order_of_events_ends_once_and_releases_load_once():
    for steps in itertools.product(STEPS, repeat=4):
        prefill, decode = worker("prefill"), worker("decode")
        desk = Desk([prefill, decode], disable_retries=True)
        desk.submit()
        ending, tokens, prefill_is_busy = None, 0, True
        for step in steps:
            STEPS[step](desk, prefill, decode)
            if not ending:
                tokens += step in ("token", "decode finishes")
                prefill_is_busy &= not step.startswith("prefill")
                survives = step in ("token", "prefill finishes") or (step.startswith("prefill") and tokens)
                ending = None if survives else step
            assert (prefill.load, decode.load) == ((0, 0) if ending else (prefill_is_busy, 1)), steps
        cancelled = ending not in (None, "decode finishes")
        failed = cancelled and ending != "client leaves"
        assert [event.token for event in desk.heard] == [7] * tokens + [None] * failed, steps
        assert desk.receivers(Cancel) == ([decode, prefill] if cancelled else []), steps


@pytest.mark.parametrize("last_is_cancelled", [False, True])
def test_a_request_lasts_until_each_sample_has_finished_or_is_cancelled(last_is_cancelled):
    prefill, decode = worker("prefill"), worker("decode")
    desk = Desk([prefill, decode])
    desk.submit(samples=3)
    desk.tell(decode, sample=1, finish="stop")
    for sample in (0, 0, 1):
        desk.dispatcher.cancel("0", sample)
    desk.tell(decode, sample=0, finish="stop")
    assert (desk.sent[2:], decode.load) == ([(decode, Cancel("0", 0))], 1)
    if last_is_cancelled:
        desk.dispatcher.cancel("0", 2)
        assert desk.sent[3:] == [(decode, Cancel("0")), (prefill, Cancel("0"))]
    desk.tell(decode, sample=2, finish="length")
    assert [event.sample for event in desk.heard] == ([1] if last_is_cancelled else [1, 2])
    assert (prefill.load, decode.load) == (0, 0)


def test_an_embedding_goes_to_a_prefill_worker_alone():
    prefill, decode = worker("prefill"), worker("decode")
    desk, request = Desk([prefill, decode]), Submit("0", [1], Sampling(1), embed=True)
    desk.dispatcher.submit(request, desk.heard.append)
    assert (prefill.load, decode.load) == (1, 0)
    desk.tell(prefill, None, embedding=[0.5])
    assert (desk.sent, desk.heard[0].embedding, prefill.load) == ([(prefill, request)], [0.5], 0)


def test_decode_hears_first():
    prefill, decode = worker("prefill"), worker("decode")
    desk = Desk([prefill, decode])
    desk.submit()
    assert desk.receivers(Submit) == [decode, prefill]


def test_a_death_spares_the_requests_of_other_workers():
    desk = Desk([worker(role) for role in ("prefill", "prefill", "decode", "decode")], disable_retries=True)
    (_, doomed), (prefill, decode) = desk.submit(), desk.submit()
    desk.dispatcher.on_health(doomed, "gone")
    assert [event.request_id for event in desk.heard] == ["0"]
    assert (prefill.load, decode.load) == (1, 1)
    assert {desk.submit()[1] for _ in range(4)} == {decode}


@pytest.mark.parametrize(
    ("policy", "spread"), [("cache_aware", 0), ("round_robin", 0), ("power_of_two", 4), ("random", 60)]
)
def test_policies_spread_requests(policy, spread):
    workers = [worker(role) for role in ("prefill", "decode") for _ in range(3)]
    desk = Desk(workers, policy)
    for _ in range(300):
        desk.submit()
    assert all(abs(each.load - 100) <= spread / 2 for each in workers)


def test_power_of_two_avoids_the_busier_worker():
    busy, idle = worker("prefill"), worker("prefill")
    busy.load = 10
    desk = Desk([busy, idle, worker("decode")], "power_of_two")
    assert {desk.submit()[0] for _ in range(10)} == {idle}


def test_each_role_may_have_a_policy_of_its_own():
    workers = [worker(role) for role in ("prefill", "prefill", "decode", "decode")]
    workers[0].load = workers[2].load = 10
    desk = Desk(workers, "random", prefill_policy="power_of_two", decode_policy="round_robin")
    assert [desk.submit() for _ in range(4)] == [(workers[1], workers[2]), (workers[1], workers[3])] * 2


def test_two_revisions_each_keep_to_their_own_and_all_are_used():
    roles = ("prefill", "decode", "decode")
    workers = [worker(role, fingerprint=revision) for revision in ("old", "new") for role in roles]
    desk = Desk(workers)
    pairs = Counter(desk.submit() for _ in range(8))
    assert all(prefill.info.fingerprint == decode.info.fingerprint for prefill, decode in pairs)
    assert list(pairs.values()) == [2] * 4


def test_the_context_is_the_smallest_among_the_decode_workers_that_serve():
    unpaired = worker("decode", fingerprint="other", context_length=10)
    decodes = [worker("decode", context_length=length) for length in (120, 90)]
    desk = Desk([worker("prefill", context_length=50), *decodes, unpaired])
    assert desk.dispatcher.model().context_length == 90


def test_a_refused_request_leaves_nothing_behind():
    decode = worker("decode")
    desk = Desk([decode])
    with pytest.raises(ApiError, match="no prefill worker"):
        desk.submit()
    assert (desk.sent, decode.load) == ([], 0)
