"""Runs one seed: bursts of requests with a fault in each, and then a check that the cluster becomes idle."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from twostroke.common.protocol.engine import Submit
from twostroke.deploy.simulator.world import logs_silenced

from .client import Client
from .connectors import TRANSITIONS
from .faults import FaultInjector
from .images import with_images
from .oracle import Violation
from .router import CheckedRouter
from .worker import Fleet, NanRequest, PoisonRequest
from .workload import Workload
from .world import FaultyWorld, RunStats

_MIN_REQUESTS = 20
_MIN_FAULTS = 3  # A cancel does not count as a fault.
_RECOVERY_TIMEOUT_S = 60.0  # from the end of the last fault; this is twice the longest time-out
_MAX_BURSTS = 1000
_POLL_S = 0.1


def simulate(
    seed: int,
    trace: Callable[[str], None] | None = None,
    has_state: bool = False,
    has_images: bool = False,
    has_draft_head: bool = False,
    has_dp_attention: bool = False,
) -> RunStats:
    """Runs one seed. Raises a `Violation`, or whatever the code under test has raised."""
    with logs_silenced():
        world = FaultyWorld(seed, trace, has_state, has_images, has_draft_head, has_dp_attention)
        return _Run(world).play(has_nan_request=seed % 4 == 0)


class _Run:
    def __init__(self, world: FaultyWorld) -> None:
        world.log("scenario", world.scenario)
        self._world = world
        self._fleet = Fleet(world)
        self._names = (f"router#{number}" for number in itertools.count())
        self._routers = [CheckedRouter(world, next(self._names)) for _ in range(world.scenario.num_routers)]
        self._faults = FaultInjector(world, self._routers, self._replace_router)
        self._workload = Workload(world.random, fills_pools=world.scenario.swaps_roles)
        self._clients: list[Client] = []
        self._is_harsh = world.scenario.severity == "harsh"

    def play(self, has_nan_request: bool) -> RunStats:
        world, random, stats = self._world, self._world.random, self._world.stats
        num_faults = _MIN_FAULTS + random.choice([0] * 7 + [1, 1, 4])
        is_poisoned = world.scenario.severity == "poisoned" or (self._is_harsh and random.random() < 0.1)
        poisoned_burst = random.randrange(3) if is_poisoned else None
        nan_burst = random.randrange(3) if has_nan_request else None
        for burst in range(_MAX_BURSTS):
            if len(self._clients) >= _MIN_REQUESTS and stats.faults.total() >= num_faults:
                break
            self._burst(burst == poisoned_burst, burst == nan_burst)
        else:
            raise Violation("stuck: no router takes requests; " + "; ".join(self._leftovers()))
        self._run_until_idle()
        self._submit(self._workload.plain_request(2), may_fail=False)  # A recovered cluster must serve again.
        self._run_until_idle()
        for engine in (worker.scheduler.stats for worker in world.workers_by_boot_id.values()):
            stats.effects["attempts that met NaN"] += engine.nan_requests_total
            stats.effects["images encoded"] += engine.images_encoded_total
            stats.effects["encoder cache hits"] += engine.encoder_cache_hits_total
            stats.effects["retractions"] += engine.num_retractions_total
            stats.effects["draft tokens accepted"] += engine.spec_accepted_tokens_total
            stats.effects["hand-offs failed"] += engine.kv_transfers_failed_total
        for router in self._routers:
            stats.effects["local prefills"] += router.dispatcher.attempts.num_local_prefills
        stats.transitions.intersection_update(TRANSITIONS)  # The other events were ignored in their state.
        return stats

    def _burst(self, is_poisoned: bool, has_nan_request: bool) -> None:
        world, random, scenario = self._world, self._world.random, self._world.scenario
        while not self._ready_routers() and world.now < world.faults_end_at + _RECOVERY_TIMEOUT_S:
            world.run(_POLL_S / 4)
        span_s = 4 * (scenario.step_s + scenario.message_s)
        for _ in range(max(2, min(random.randint(3, 7), _MIN_REQUESTS - len(self._clients)))):
            world.later(random.choice([0, span_s * random.random()]), self._submit_random_request)
        for _ in range(2 * scenario.swaps_roles):
            world.later(span_s * random.random(), self._faults.swap_roles)
        if is_poisoned:
            world.later(span_s * random.random(), self._submit_poison_request)
        if has_nan_request:
            world.later(span_s * random.random(), self._submit_nan_request)
        world.later(fault_in_s := 2 * span_s * random.random(), self._faults.inject)
        world.run(max(span_s, fault_in_s) + random.choice([0.01, 0.05, 0.2, 1.0]) * random.random())

    def _submit_random_request(self) -> None:
        request = self._workload.random_request()
        if self._world.scenario.workers[0].config.images:
            request = with_images(request, self._world.random)
        client = self._submit(request, may_fail=self._is_harsh)
        if client and self._world.random.random() < 0.15:
            client.router.process.post(lambda: client.schedule_cancel() if client.is_open else None)

    def _submit_poison_request(self) -> None:
        request = self._workload.plain_request(8)
        position = self._world.random.choice([0, len(request.prompt), len(request.prompt) + 4])
        self._fleet.poison_request = PoisonRequest(request.request_id, position)
        self._submit(request, may_fail=True)

    def _submit_nan_request(self) -> None:
        request = replace(self._workload.plain_request(8), hash_seed=b"NaN")
        position = self._world.random.randrange(len(request.prompt) + 5)  # in prefill or in decode
        self._fleet.nan_request = NanRequest(request, position)
        self._submit(request, may_fail=self._is_harsh, nan_position=position)

    def _submit(self, request: Submit, may_fail: bool, nan_position: int | None = None) -> Client | None:
        if not (routers := self._ready_routers()):
            return None
        client = Client(self._world.random.choice(routers), request, may_fail, nan_position)
        self._clients.append(client)
        client.submit()
        return client

    def _ready_routers(self) -> list[CheckedRouter]:
        return [r for r in self._routers if r.is_ready and r.process.is_alive and not r.process.is_frozen]

    def _replace_router(self, router: CheckedRouter) -> None:
        for client in self._clients:
            if client.is_open and client.router is router:
                client.end("ended with their router")
        self._world.expect_effects_for(delay_s := self._world.jitter(0.1))
        self._world.later(delay_s, partial(self._start_router, self._routers.index(router)))

    def _start_router(self, index: int) -> None:
        self._routers[index] = CheckedRouter(self._world, next(self._names))

    def _run_until_idle(self) -> None:
        """Runs until all faults are over, all requests have ended and nothing is left over anywhere."""
        world, since = self._world, self._world.now
        while (
            world.active_faults
            or world.now <= world.faults_end_at
            or world.num_open_requests
            or any(self._leftovers())
        ):
            if not world.num_open_requests:
                world.active_faults.clear()  # They have no request left to hit, and idle time costs CPU.
            if world.now > max(since, world.faults_end_at) + _RECOVERY_TIMEOUT_S:
                raise Violation("stuck or leaked: " + "; ".join(self._leftovers()))
            world.run(_POLL_S)

    def _leftovers(self) -> Iterator[str]:
        workers = self._world.workers_by_host.values()
        for worker in workers:
            if worker.is_draining or not worker.is_alive:
                yield f"{worker} has not been replaced"
            elif worker.role != worker.spec.role:
                yield f"{worker} has not been switched back"
        for server in (*workers, *self._routers):
            yield from (
                f"{server} has {len(left)} {name}" for name, left in server.leftovers().items() if left
            )
        yield from (f"{client} is open" for client in self._clients if client.is_open)
