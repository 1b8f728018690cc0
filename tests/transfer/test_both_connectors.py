"""Tests two workers that have switched roles, so that each exports and imports from one page pool."""

import random

import pytest

from support.harness import handoff_pair as pairs
from support.harness.handoff_pair import TIMEOUT_S, Pair, is_correct
from support.harness.simulated_engine import simulated_engine
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.request import Request
from twostroke.transfer.protocol import Abort, Closed, Done, Reserve

PAGES = 64
LARGE = 160  # tokens; two such prompts do not fit in one pool


class BothWays:
    """Two engines. `old` hands requests from the first to the second, and `new` hands them back."""

    def __init__(self, monkeypatch):
        self.engines = first, second = simulated_engine(PAGES), simulated_engine(PAGES)
        engines = iter([first, second, second, first])
        monkeypatch.setattr(pairs, "simulated_engine", lambda *_, **__: next(engines))
        self.old, self.new = Pair(), Pair()
        for exporting, importing in ((self.old, self.new), (self.new, self.old)):
            importing.importer._accounting = exporting.exporter._accounting
            exporting.prefill.other_connectors = [importing.importer]
            importing.decode.other_connectors = [exporting.exporter]

    def run(self, duration_s):
        for _ in range(round(duration_s / 0.05)):
            self.old.run(0.05), self.new.run(0.05)


@pytest.fixture
def workers(monkeypatch):
    return BothWays(monkeypatch)


def test_a_new_reservation_leaves_enough_pages_for_an_older_export(workers):
    workers.old.delivers = lambda body: not isinstance(body, Reserve)
    older = workers.old.submit([1] * LARGE)[0]
    workers.run(1)
    newer = workers.new.submit([3] * LARGE)[0]
    workers.run(2)
    workers.old.delivers = lambda body: True
    workers.run(TIMEOUT_S - 3)
    assert all(map(is_correct, [older, newer])) and workers.old.held == (0, 0)


@pytest.mark.parametrize("seed", range(6))
def test_requests_in_both_directions_all_finish_correctly(workers, seed):
    rng, requests = random.Random(seed), []
    for _ in range(14):
        prompt = rng.choices(range(40), k=rng.choice([9, 60, LARGE, 240]))
        request, _ = rng.choice([workers.old, workers.new]).submit(prompt)
        requests.append(request)
        workers.run(rng.choice([0, 0, 0.2]))
    workers.run(2 * TIMEOUT_S)
    assert all(map(is_correct, requests)) and workers.old.held == (0, 0)


@pytest.mark.parametrize("num_ahead", [0, 3], ids=["first in the queue", "behind other requests"])
def test_reservations_that_precede_both_exports_do_not_deadlock(workers, num_ahead):
    both = workers.old, workers.new
    requests = [pair.submit_decode([n] * LARGE) for n, pair in enumerate(both)]
    workers.run(1)
    for engine in workers.engines * num_ahead:
        engine.scheduler.add(Request("local", [7] * LARGE, Sampling(1)))
    for n, (pair, request) in enumerate(zip(both, requests, strict=True)):
        pair.submit_prefill([n] * LARGE, request.request_id)
    workers.run(TIMEOUT_S + 4)
    failures = [failure for each in requests if (failure := workers.old.failure_of(each))]
    assert failures and all("does not fit beside 40 pages" in failure.message for failure in failures)
    assert all(each.finished for each in requests) and workers.old.held == (0, 0)


def test_exports_that_precede_both_reservations_do_not_deadlock(workers):
    both = workers.old, workers.new
    for room, pair in enumerate(both, 1):
        pair.submit_prefill([room] * 9, room)
    requests = [pair.submit_decode([room] * 9, room=room) for room, pair in enumerate(both, 1)]
    workers.run(TIMEOUT_S - 1)
    assert not any(each.finished for each in requests)
    workers.run(4)
    assert all(map(is_correct, requests)) and workers.old.held == (0, 0)


@pytest.mark.parametrize("quarantined", [[40, 0], [0, 40]], ids=["by the exporter", "by the importer"])
def test_the_quarantine_of_one_connector_limits_the_requests_of_the_other(workers, quarantined):
    old = workers.old
    old.writes_land, old._revocable = False, bool(quarantined[0])
    stalled, _ = old.submit([1] * LARGE)
    workers.run(2)
    old.cancel_on_decode(stalled)
    if quarantined[1]:  # the writes land, but no fence reaches the importer
        old.writes_land, old.delivers = True, lambda body: not isinstance(body, Abort | Closed | Done)
    too_large = workers.new.submit([2] * LARGE)[0]
    workers.run(2)
    small = workers.new.submit([3] * 9)[0]
    workers.run(TIMEOUT_S + 4)
    assert [engine.scheduler.stats.kv_pages_quarantined for engine in workers.engines] == quarantined
    assert "may never end" in workers.new.failure_of(too_large).message and is_correct(small)
    old.writes_land, old.delivers = True, lambda body: True
    workers.run(2)
    assert old.held == (0, 0)
