"""Dispatch and the policies, stepped by hand with no I/O."""

import itertools
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from support.fake_engine import worker_info
from twostroke.common.address import Address
from twostroke.common.api.backend import ServedModel
from twostroke.common.api.errors import ApiError
from twostroke.common.http_client import Origin
from twostroke.common.messages import Cancel, Failure, Sampling, Submit, TokenEvent
from twostroke.common.settings import RouterSettings
from twostroke.router.dispatch import Dispatcher
from twostroke.router.policies import Policies
from twostroke.router.workers import Life, Worker

NO_TOKENS = SimpleNamespace(vocab_size=0)  # dispatch does no text work


def worker(role, **fields):
    info = worker_info(role, **fields)
    return Worker(
        role, Origin(Address("127.0.0.1", 1)), life=Life(info, ServedModel.of(info, NO_TOKENS)), problem=None
    )


class Bench:
    def __init__(self, workers, policy="round_robin", **settings):
        self.sent, self.heard = [], []
        policies = Policies.of(RouterSettings(policy=policy, **settings), Random(0))
        self.dispatcher = Dispatcher(workers, policies, lambda *message: self.sent.append(message), Random(0))
        self._ids = map(str, itertools.count())

    def submit(self, samples=1):
        """Returns the prefill and the decode worker that were chosen."""
        self.dispatcher.submit(Submit(next(self._ids), [1], Sampling(8, samples=samples)), self.heard.append)
        return self.sent[-1][0], self.sent[-2][0]

    def tell(self, sender, token=7, request_id="0", **fields):
        self.dispatcher.take_events(sender, [TokenEvent(request_id, 0, 0, token, **fields)])

    def receivers(self, kind):
        return [receiver for receiver, message in self.sent if isinstance(message, kind)]


STEPS = {
    "prefill finishes": lambda bench, prefill, _: bench.tell(prefill, 99, finish="length"),
    "prefill fails": lambda bench, prefill, _: bench.tell(prefill, None, failure=Failure(500, "no")),
    "prefill dies": lambda bench, prefill, _: bench.dispatcher.take_health(prefill, "gone"),
    "token": lambda bench, _, decode: bench.tell(decode),
    "decode finishes": lambda bench, _, decode: bench.tell(decode, finish="length"),
    "decode fails": lambda bench, _, decode: bench.tell(decode, None, failure=Failure(500, "no")),
    "decode dies": lambda bench, _, decode: bench.dispatcher.take_health(decode, "gone"),
    "client leaves": lambda bench, *_: bench.dispatcher.cancel("0"),
}


def test_every_order_of_events_ends_once_and_releases_load_once():
    for steps in itertools.product(STEPS, repeat=4):
        prefill, decode = worker("prefill"), worker("decode")
        bench = Bench([prefill, decode])
        bench.submit()
        ending, tokens, prefill_is_busy = None, 0, True
        for step in steps:
            STEPS[step](bench, prefill, decode)
            if not ending:
                tokens += step in ("token", "decode finishes")
                prefill_is_busy &= not step.startswith("prefill")
                survives = step in ("token", "prefill finishes") or (step == "prefill dies" and tokens)
                ending = None if survives else step
            assert (prefill.load, decode.load) == ((0, 0) if ending else (prefill_is_busy, 1)), steps
        cancelled = ending not in (None, "decode finishes")
        failed = cancelled and ending != "client leaves"
        assert [event.token for event in bench.heard] == [7] * tokens + [None] * failed, steps
        assert bench.receivers(Cancel) == ([decode, prefill] if cancelled else []), steps


@pytest.mark.parametrize("last_is_cancelled", [False, True])
def test_a_request_lasts_until_each_sample_has_finished_or_is_cancelled(last_is_cancelled):
    prefill, decode = worker("prefill"), worker("decode")
    bench = Bench([prefill, decode])
    bench.submit(samples=3)
    bench.tell(decode, sample=1, finish="stop")
    for sample in (0, 0, 1):
        bench.dispatcher.cancel("0", sample)
    bench.tell(decode, sample=0, finish="stop")
    assert (bench.sent[2:], decode.load) == ([(decode, Cancel("0", 0))], 1)
    if last_is_cancelled:
        bench.dispatcher.cancel("0", 2)
        assert bench.sent[3:] == [(decode, Cancel("0")), (prefill, Cancel("0"))]
    bench.tell(decode, sample=2, finish="length")
    assert [event.sample for event in bench.heard] == ([1] if last_is_cancelled else [1, 2])
    assert (prefill.load, decode.load) == (0, 0)


def test_an_embedding_goes_to_a_prefill_worker_alone():
    prefill, decode = worker("prefill"), worker("decode")
    bench, request = Bench([prefill, decode]), Submit("0", [1], Sampling(1), embed=True)
    bench.dispatcher.submit(request, bench.heard.append)
    assert (prefill.load, decode.load) == (1, 0)
    bench.tell(prefill, None, embedding=[0.5])
    assert (bench.sent, bench.heard[0].embedding, prefill.load) == ([(prefill, request)], [0.5], 0)


def test_decode_hears_first():
    prefill, decode = worker("prefill"), worker("decode")
    bench = Bench([prefill, decode])
    bench.submit()
    assert bench.receivers(Submit) == [decode, prefill]


def test_a_death_spares_the_requests_of_other_workers():
    bench = Bench([worker(role) for role in ("prefill", "prefill", "decode", "decode")])
    (_, doomed), (prefill, decode) = bench.submit(), bench.submit()
    bench.dispatcher.take_health(doomed, "gone")
    assert [event.request_id for event in bench.heard] == ["0"]
    assert (prefill.load, decode.load) == (1, 1)
    assert {bench.submit()[1] for _ in range(4)} == {decode}


@pytest.mark.parametrize(("policy", "spread"), [("round_robin", 0), ("power_of_two", 4), ("random", 60)])
def test_policies_spread_requests(policy, spread):
    workers = [worker(role) for role in ("prefill", "decode") for _ in range(3)]
    bench = Bench(workers, policy)
    for _ in range(300):
        bench.submit()
    assert all(abs(each.load - 100) <= spread / 2 for each in workers)


def test_power_of_two_avoids_the_busier_worker():
    busy, idle = worker("prefill"), worker("prefill")
    busy.load = 10
    bench = Bench([busy, idle, worker("decode")], "power_of_two")
    assert {bench.submit()[0] for _ in range(10)} == {idle}


def test_each_role_may_have_a_policy_of_its_own():
    workers = [worker(role) for role in ("prefill", "prefill", "decode", "decode")]
    workers[0].load = workers[2].load = 10
    bench = Bench(workers, "random", prefill_policy="power_of_two", decode_policy="round_robin")
    assert [bench.submit() for _ in range(4)] == [(workers[1], workers[2]), (workers[1], workers[3])] * 2


def test_two_revisions_each_keep_to_their_own_and_all_are_used():
    roles = ("prefill", "decode", "decode")
    workers = [worker(role, fingerprint=revision) for revision in ("old", "new") for role in roles]
    bench = Bench(workers)
    pairs = Counter(bench.submit() for _ in range(8))
    assert all(prefill.info.fingerprint == decode.info.fingerprint for prefill, decode in pairs)
    assert list(pairs.values()) == [2] * 4


def test_a_pair_with_another_vocabulary_gets_no_requests():
    ours = worker("prefill"), worker("decode")
    others = [worker(role, fingerprint="other", vocab_size=9) for role in ("prefill", "decode")]
    bench = Bench([*ours, *others])
    assert {bench.submit() for _ in range(4)} == {ours}


def test_the_context_is_the_smallest_among_the_decode_workers_that_serve():
    unpaired = worker("decode", fingerprint="other", context_length=10)
    decodes = [worker("decode", context_length=length) for length in (120, 90)]
    bench = Bench([worker("prefill", context_length=50), *decodes, unpaired])
    assert bench.dispatcher.model().context_length == 90


def test_a_refused_request_leaves_nothing_behind():
    decode = worker("decode")
    bench = Bench([decode])
    with pytest.raises(ApiError, match="no prefill worker"):
        bench.submit()
    assert (bench.sent, decode.load) == ([], 0)
