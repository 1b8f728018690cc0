"""One run: bursts of requests with a fault in each, then a calm in which everything must come to rest."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from ...common.protocol.engine import Submit
from .client import Client
from .faults import Faults
from .oracle import Violation
from .router import SimulatedRouter
from .sides import TRANSITIONS
from .worker import Fleet, NanRequest, Poison, SimulatedWorker
from .workload import Workload
from .world import Tally, World

LEAST_REQUESTS = 20
LEAST_FAULTS = 3  # a cancel does not count

_PATIENCE_S = 60.0  # after the last fault; the longest time-out is half of it
_MOST_BURSTS = 1000
_LOOK_S = 0.1


def simulate(seed: int, trace: Callable[[str], None] | None = None) -> Tally:
    """Raises a `Violation`, or whatever the code under test has raised."""
    with logs_silenced():
        return _Run(World(seed, trace)).play(has_nan_request=seed % 4 == 0)


class _Run:
    def __init__(self, world: World) -> None:
        world.note("scenario", world.scenario)
        self._world = world
        self._fleet = Fleet(world)
        self._names = (f"router#{number}" for number in itertools.count())
        self._routers = [
            SimulatedRouter(self._fleet, next(self._names)) for _ in range(world.scenario.routers)
        ]
        self._faults = Faults(self._fleet, self._routers, self._replace_router)
        self._workload = Workload(world.random, fills_pools=world.scenario.swaps_roles)
        self._clients: list[Client] = []

    def play(self, has_nan_request: bool) -> Tally:
        world, random, tally = self._world, self._world.random, self._world.tally
        climate, faults = world.scenario.climate, LEAST_FAULTS + random.choice([0] * 7 + [1, 1, 4])
        is_poisoned = climate == "poisoned" or (climate == "harsh" and random.random() < 0.1)
        poisoned_burst = random.randrange(3) if is_poisoned else None
        nan_burst = random.randrange(3) if has_nan_request else None
        for burst in range(_MOST_BURSTS):
            if len(self._clients) >= LEAST_REQUESTS and tally.faults.total() >= faults:
                break
            self._burst(burst == poisoned_burst, burst == nan_burst)
        else:
            raise Violation("stuck: no router takes requests; " + "; ".join(self._leftovers()))
        self._come_to_rest()
        self._submit(self._workload.plain(2), may_fail=False)  # a cluster that has healed serves again
        self._come_to_rest()
        for worker in self._fleet.lives.values():
            tally.effects["tries that turned NaN"] += worker.scheduler.stats.nan_requests_total
            tally.effects["retractions"] += worker.scheduler.stats.num_retractions_total
            tally.effects["drafted tokens kept"] += worker.scheduler.stats.spec_accepted_tokens_total
            tally.effects["hand-offs failed"] += worker.scheduler.stats.kv_transfers_failed_total
        for router in self._routers:
            tally.effects["local prefills"] += router.dispatcher.attempts.num_local_prefills
        tally.transitions.intersection_update(TRANSITIONS)  # the other events changed nothing
        return tally

    def _burst(self, is_poisoned: bool, has_nan_request: bool) -> None:
        world, random, scenario = self._world, self._world.random, self._world.scenario
        while not self._ready_routers() and world.now < world.calm_at + _PATIENCE_S:
            world.run(_LOOK_S / 4)
        span_s = 4 * (scenario.step_s + scenario.message_s)
        for _ in range(max(2, min(random.randint(3, 7), LEAST_REQUESTS - len(self._clients)))):
            world.later(random.choice([0, span_s * random.random()]), self._submit_any)
        for _ in range(2 * scenario.swaps_roles):
            world.later(span_s * random.random(), self._faults.swap_roles)
        if is_poisoned:
            world.later(span_s * random.random(), self._submit_poison)
        if has_nan_request:
            world.later(span_s * random.random(), self._submit_nan_request)
        world.later(strikes_in_s := 2 * span_s * random.random(), self._faults.strike)
        world.run(max(span_s, strikes_in_s) + random.choice([0.01, 0.05, 0.2, 1.0]) * random.random())

    def _submit_any(self) -> None:
        client = self._submit(self._workload.any(), may_fail=self._world.scenario.climate == "harsh")
        if client and self._world.random.random() < 0.15:
            client.router.post(lambda: client.plan_cancel() if client.is_open else None)

    def _submit_poison(self) -> None:
        request = self._workload.plain(8)
        position = self._world.random.choice([0, len(request.prompt), len(request.prompt) + 4])
        self._fleet.poison = Poison(request.request_id, position)
        self._submit(request, may_fail=True)

    def _submit_nan_request(self) -> None:
        request = replace(self._workload.plain(8), hash_seed=b"NaN")
        position = self._world.random.randrange(len(request.prompt) + 5)  # in prefill or in decode
        self._fleet.nan_request = NanRequest(request, position)
        self._submit(request, may_fail=self._world.scenario.climate == "harsh", nan_position=position)

    def _submit(self, request: Submit, may_fail: bool, nan_position: int | None = None) -> Client | None:
        if not (routers := self._ready_routers()):
            return None
        self._clients.append(
            client := Client(self._world, self._world.random.choice(routers), request, may_fail, nan_position)
        )
        client.submit()
        return client

    def _ready_routers(self) -> list[SimulatedRouter]:
        return [
            router for router in self._routers if router.is_ready and router.is_alive and not router.is_frozen
        ]

    def _replace_router(self, router: SimulatedRouter) -> None:
        for client in self._clients:
            if client.is_open and client.router is router:
                client.end("ended with their router")
        self._world.disturb(delay_s := self._world.about(0.1))
        self._world.later(delay_s, partial(self._start_router, self._routers.index(router)))

    def _start_router(self, index: int) -> None:
        self._routers[index] = SimulatedRouter(self._fleet, next(self._names))

    def _come_to_rest(self) -> None:
        world, since = self._world, self._world.now
        while world.spells or world.now <= world.calm_at or world.open_requests or any(self._leftovers()):
            if not world.open_requests:
                world.spells.clear()  # they have nobody left to strike, and idle time is not free
            if world.now > max(since, world.calm_at) + _PATIENCE_S:
                raise Violation("stuck or leaked: " + "; ".join(self._leftovers()))
            world.run(_LOOK_S)

    def _leftovers(self) -> Iterator[str]:
        for worker in self._fleet.latest.values():
            if worker.is_draining or not worker.is_alive:
                yield f"{worker} has not been replaced"
            elif worker.role != worker.plan.role:
                yield f"{worker} has not been switched back"
        parts: list[SimulatedWorker | SimulatedRouter] = [*self._fleet.latest.values(), *self._routers]
        for part in parts:
            yield from (
                f"{part} has {len(table)} {name}" for name, table in part.tables().items() if len(table)
            )
        yield from (f"{client} is open" for client in self._clients if client.is_open)


@contextmanager
def logs_silenced() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
