"""Two workers that have switched roles, so that each both exports and imports, out of one pool."""

import random
from itertools import chain

import pytest

from support import pair as pairs
from support.pair import TIMEOUT_S, Pair, is_right
from support.stand_ins import stand_in_engine
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.request import Request
from twostroke.transfer.protocol import Abort, Closed, Done, Reserve

PAGES = 64
LARGE = 160  # tokens; two such prompts do not fit in one pool


class OneWay(Pair):
    @staticmethod
    def _turn(side, handoffs, ticks):
        if ticks:
            handoffs.tick()
        handoffs.admit()
        side.relay()
        side.engine.turn()


class BothWays:
    def __init__(self, monkeypatch):
        self.engines = first, second = stand_in_engine(PAGES), stand_in_engine(PAGES)
        engines = iter([first, second, second, first])
        monkeypatch.setattr(pairs, "stand_in_engine", lambda *_, **__: next(engines))
        self.old, self.new = OneWay(), OneWay()
        self._sides = (self.old.exporter, self.new.importer), (self.new.exporter, self.old.importer)
        for exporter, importer in self._sides:
            importer._accounting = exporter._accounting

    def run(self, duration_s):
        for _ in range(round(duration_s / 0.05)):
            self.old.run(0.05), self.new.run(0.05)
            for engine, sides in zip(self.engines, self._sides, strict=True):
                if engine.scheduler.idle:
                    engine.scheduler.pool.audit(chain.from_iterable(side.owned_pages() for side in sides))


@pytest.fixture
def workers(monkeypatch):
    return BothWays(monkeypatch)


def test_a_new_reservation_leaves_an_older_export_its_pages(workers):
    workers.old.passes = lambda body: not isinstance(body, Reserve)
    older = workers.old.submit([1] * LARGE)[0]
    workers.run(1)
    newer = workers.new.submit([3] * LARGE)[0]
    workers.run(2)
    workers.old.passes = lambda body: True
    workers.run(TIMEOUT_S - 3)
    assert all(map(is_right, [older, newer])) and workers.old.held == (0, 0)


@pytest.mark.parametrize("seed", range(6))
def test_requests_in_both_directions_all_end_well(workers, seed):
    rng, requests = random.Random(seed), []
    for _ in range(14):
        prompt = rng.choices(range(40), k=rng.choice([9, 60, LARGE, 240]))
        request, _ = rng.choice([workers.old, workers.new]).submit(prompt)
        requests.append(request)
        workers.run(rng.choice([0, 0, 0.2]))
    workers.run(2 * TIMEOUT_S)
    assert all(map(is_right, requests)) and workers.old.held == (0, 0)


@pytest.mark.parametrize("bystanders", [0, 3], ids=["first in line", "behind other requests"])
def test_reservations_that_came_before_both_exports_do_not_wait_for_ever(workers, bystanders):
    ways = workers.old, workers.new
    requests = [way.submit_decode([n] * LARGE) for n, way in enumerate(ways)]
    workers.run(1)
    for engine in workers.engines * bystanders:
        engine.scheduler.add(Request("whole", [7] * LARGE, Sampling(1)))
    for n, (way, request) in enumerate(zip(ways, requests, strict=True)):
        way.submit_prefill([n] * LARGE, request.request_id)
    workers.run(TIMEOUT_S + 4)
    failures = [failure for each in requests if (failure := workers.old.failure_of(each))]
    assert failures and all("does not fit beside 40 pages" in failure.message for failure in failures)
    assert all(each.finished for each in requests) and workers.old.held == (0, 0)


def test_exports_that_came_before_both_reservations_do_not_wait_for_ever(workers):
    ways = workers.old, workers.new
    for room, way in enumerate(ways, 1):
        way.submit_prefill([room] * 9, room)
    requests = [way.submit_decode([room] * 9, room=room) for room, way in enumerate(ways, 1)]
    workers.run(TIMEOUT_S - 1)
    assert not any(each.finished for each in requests)
    workers.run(4)
    assert all(map(is_right, requests)) and workers.old.held == (0, 0)


@pytest.mark.parametrize("quarantined", [[40, 0], [0, 40]], ids=["by the exporter", "by the importer"])
def test_one_side_s_quarantine_counts_on_the_other(workers, quarantined):
    old = workers.old
    old.writes_land, old._revocable = False, bool(quarantined[0])
    stalled, _ = old.submit([1] * LARGE)
    workers.run(2)
    old.cancel_on_decode(stalled)
    if quarantined[1]:  # the writes end, and no word of that comes
        old.writes_land, old.passes = True, lambda body: not isinstance(body, Abort | Closed | Done)
    too_large = workers.new.submit([2] * LARGE)[0]
    workers.run(2)
    small = workers.new.submit([3] * 9)[0]
    workers.run(TIMEOUT_S + 4)
    assert [engine.scheduler.stats.kv_pages_quarantined for engine in workers.engines] == quarantined
    assert "may never end" in workers.new.failure_of(too_large).message and is_right(small)
    old.writes_land, old.passes = True, lambda body: True
    workers.run(2)
    assert old.held == (0, 0)
