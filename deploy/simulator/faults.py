"""Chooses each fault, within what the run's climate allows, and brings it about."""

from collections.abc import Callable
from functools import partial

from ...common.net.address import Address
from ...common.protocol.engine import (
    CLIENT_TIMEOUT_S,
    Assign,
    Export,
    Failure,
    Import,
    Refuse,
    Sampling,
    Submit,
)
from ...common.protocol.registration import WorkerRole
from .handoff import PORT
from .router import SimulatedRouter
from .worker import Fleet, SimulatedWorker
from .world import Trouble

_MILD_LOSSES = 2
_OTHER: dict[WorkerRole, WorkerRole] = {"prefill": "decode", "decode": "prefill"}

Fault = Callable[[SimulatedWorker], None]


class Faults:
    def __init__(
        self, fleet: Fleet, routers: list[SimulatedRouter], replace: Callable[[SimulatedRouter], None]
    ) -> None:
        """`replace` is told of a router that has died."""
        self._world, self._random = fleet.world, fleet.world.random
        self._fleet = fleet
        self._routers = routers
        self._replace = replace
        self._stalls_until = 0.0
        scenario = self._world.scenario
        self._losses_left = {"mild": _MILD_LOSSES, "poisoned": 0, "harsh": 1_000}[scenario.climate]
        troubles: list[Trouble] = ["messages delayed", "messages repeated", "messages dropped"]
        troubles += ["writes late", "writes fail", "hand-off link cut"]
        troubles += ["writes damaged"] if scenario.has_checksums else []
        self._harmless: list[Fault] = [partial(self._cast, trouble) for trouble in troubles]
        self._harmless += [self._slow_down, self._switch]
        # A stall hides a loss, and a suspect that is then sent to the lost worker may fail in its innocence.
        self._harmless += [self._stall_briefly] if scenario.climate != "poisoned" else []
        self._losses: list[Fault] = [self._kill, self._freeze, self._drain] * 2
        self._losses += [self._vanish, self._reset, self._stall, self._hang, self._cordon, self._kill_router]
        self._losses += [self._freeze_router] if scenario.climate == "harsh" else []

    def strike(self) -> None:
        random = self._random
        workers = [worker for worker in self._fleet.latest.values() if worker.is_alive]
        if not workers:
            return
        worker = random.choice([worker for worker in workers if any(worker.requests())] or workers)
        if random.random() < 0.1:
            self._refuse()
        if self._losses_left and random.random() < 0.5:
            self._losses_left -= 1
            random.choice(self._losses)(worker)
        else:
            random.choice(self._harmless)(worker)

    def swap_roles(self) -> None:
        """Every pair then sends both ways, while the requests from before are still open."""
        self._world.tally.effects["swaps of all roles"] += 1
        for worker in self._fleet.latest.values():
            self._turn_round(worker)

    def _cast(self, trouble: Trouble, worker: SimulatedWorker) -> None:
        share = 1.0 if trouble == "hand-off link cut" else self._random.choice([0.2, 0.5, 0.9])
        host = self._random.choice([worker.host, None])
        self._world.cast(trouble, host, share, 0.05 + self._world.outage_s())

    def _stall_briefly(self, worker: SimulatedWorker) -> None:
        """Too briefly for a router to give the worker up, so never straight after another."""
        world = self._world
        if world.now > self._stalls_until + 0.1:
            duration_s = self._random.uniform(
                0, 0.8 * world.scenario.router_settings.health_check_timeout_secs
            )
            self._stalls_until = world.now + duration_s
            world.cast("token link stalled", worker.host, 1.0, duration_s)

    def _slow_down(self, worker: SimulatedWorker) -> None:
        """A step may outlast the router's time-out, and the worker is only busy."""
        duration_s = self._random.uniform(0, 0.9 * self._world.scenario.watchdog_s)
        self._world.cast("step slow", worker.host, 1.0, duration_s)

    def _refuse(self) -> None:
        """Behind a proxy, each worker's API gets the request itself, and prefill's turns it down."""
        prefill, decode = (
            self._random.choice(
                [worker for worker in self._fleet.latest.values() if worker.plan.role == role]
            )
            for role in ("prefill", "decode")
        )
        room, failure = self._random.getrandbits(63), Failure(400, "the body is not valid")
        half = Import(room, Address(prefill.host, PORT))
        is_taken = self._random.random() < 0.5
        decode.tell(Submit(f"{room}", [1, 2], Sampling(1), half) if is_taken else Refuse(half, failure))
        self._world.later(self._random.uniform(0, 0.1), partial(prefill.tell, Refuse(Export(room), failure)))

    def _switch(self, worker: SimulatedWorker) -> None:
        self._world.count_fault("role switched", worker)
        self._turn_round(worker)

    def _turn_round(self, worker: SimulatedWorker) -> None:
        self._assign(worker, Assign(0, _OTHER[worker.role]), Assign(0, worker.plan.role))

    def _cordon(self, worker: SimulatedWorker) -> None:
        self._world.count_fault("worker cordoned", worker)
        self._assign(worker, Assign(0, is_cordoned=True), Assign(0, is_cordoned=False))

    def _assign(self, worker: SimulatedWorker, order: Assign, undoing: Assign) -> None:
        """The routers hear of it only from the worker, as they do of another router's order."""
        worker.tell(order)
        self._world.disturb(duration_s := self._world.outage_s())
        worker.later(duration_s, partial(worker.tell, undoing))

    def _kill(self, worker: SimulatedWorker) -> None:
        self._world.count_fault("worker killed", worker)
        worker.kill()

    def _freeze(self, worker: SimulatedWorker) -> None:
        self._world.count_fault("worker frozen", worker)
        self._world.disturb(duration_s := self._world.outage_s())
        worker.freeze(duration_s)

    def _vanish(self, worker: SimulatedWorker) -> None:
        """Nothing tells its peers that it has ended, until its host is back."""
        self._world.count_fault("host vanished", worker)
        self._world.disturb(duration_s := self._world.outage_s())
        worker.freeze(2 * duration_s)
        self._world.later(duration_s, worker.kill)

    def _drain(self, worker: SimulatedWorker) -> None:
        if not worker.is_draining:
            self._world.count_fault("worker drained", worker)
            worker.drain(self._world.outage_s())

    def _reset(self, worker: SimulatedWorker) -> None:
        for client in self._random.choice(self._routers).clients.values():
            if client.worker is worker and client.name in worker.socket.clients:
                self._world.count_fault("token link reset", worker)
                client.reset()

    def _stall(self, worker: SimulatedWorker) -> None:
        self._world.cast("token link stalled", worker.host, 1.0, self._world.outage_s())

    def _hang(self, worker: SimulatedWorker) -> None:
        self._world.cast("step hung", worker.host, 1.0, 0.1)

    def _kill_router(self, _: SimulatedWorker) -> None:
        if not (router := self._random.choice(self._routers)).is_alive:
            return
        is_heard = self._random.random() < 0.97
        self._world.count_fault("router killed" if is_heard else "router's host vanished", router)
        router.kill()
        for client in router.clients.values():
            client.close(is_heard)
        self._replace(router)

    def _freeze_router(self, _: SimulatedWorker) -> None:
        if (router := self._random.choice(self._routers)).is_alive:
            duration_s = self._world.outage_s() + CLIENT_TIMEOUT_S * (self._random.random() < 0.03)
            self._world.count_fault("router frozen", router)
            self._world.disturb(duration_s)
            router.freeze(duration_s)
