"""Chooses and injects the faults of a run, within what the scenario's severity allows."""

from collections.abc import Callable
from functools import partial

from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import (
    CLIENT_TIMEOUT_S,
    Assign,
    Export,
    Failure,
    Import,
    Refuse,
    Sampling,
    Submit,
)
from twostroke.deploy.simulator.world import PORT

from .router import CheckedRouter
from .worker import FaultyWorker, open_requests
from .world import FaultyWorld, TransientFault

_MAX_LOSSES = {"mild": 2, "poisoned": 0, "harsh": 1_000}
_OTHER_ROLE = {"prefill": "decode", "decode": "prefill"}


class FaultInjector:
    """A fault is either harmless, or a loss: one that may make a router give up on a worker."""

    def __init__(
        self,
        world: FaultyWorld,
        routers: list[CheckedRouter],
        on_router_death: Callable[[CheckedRouter], None],
    ) -> None:
        self._world, self._random, self._workers = world, world.random, world.workers_by_host.values()
        self._routers = routers
        self._on_router_death = on_router_death
        self._stalls_until = 0.0
        scenario = world.scenario
        self._losses_left = _MAX_LOSSES[scenario.severity]
        kinds: list[TransientFault] = ["messages delayed", "messages repeated", "messages dropped"]
        kinds += ["writes late", "writes fail", "hand-off link cut"]
        kinds += ["writes damaged"] if scenario.has_checksums else []
        self._harmless = [partial(self._activate, kind) for kind in kinds]
        self._harmless += [self._slow_down, self._switch_role]
        # A stall hides a worker's crash. A suspected request that is then sent there would fail innocently.
        self._harmless += [self._stall_briefly] if scenario.severity != "poisoned" else []
        self._losses = [self._kill, self._freeze, self._drain] * 2
        self._losses += [self._vanish, self._reset, self._stall, self._hang, self._cordon, self._kill_router]
        self._losses += [self._freeze_router] if scenario.severity == "harsh" else []

    def inject(self) -> None:
        """Injects one random fault, at a busy worker if there is one."""
        random = self._random
        workers = [worker for worker in self._workers if worker.is_alive]
        if not workers:
            return
        worker = random.choice([worker for worker in workers if any(open_requests(worker))] or workers)
        if random.random() < 0.1:
            self._refuse_on_prefill()
        if self._losses_left and random.random() < 0.5:
            self._losses_left -= 1
            random.choice(self._losses)(worker)
        else:
            random.choice(self._harmless)(worker)

    def swap_roles(self) -> None:
        """Switches every worker, so that each pair sends KV both ways while earlier requests are open."""
        self._world.stats.effects["swaps of all roles"] += 1
        for worker in self._workers:
            self._switch_for_a_while(worker)

    def _activate(self, kind: TransientFault, worker: FaultyWorker) -> None:
        probability = 1.0 if kind == "hand-off link cut" else self._random.choice([0.2, 0.5, 0.9])
        host = self._random.choice([worker.host, None])
        self._world.activate(kind, host, probability, 0.05 + self._world.draw_outage_s())

    def _stall_briefly(self, worker: FaultyWorker) -> None:
        """The stall is too short for a router to give up on the worker, so it never follows another."""
        world = self._world
        if world.now > self._stalls_until + 0.1:
            silence_s = world.scenario.router_settings.health_check_timeout_secs
            duration_s = self._random.uniform(0, 0.8 * silence_s)
            self._stalls_until = world.now + duration_s
            world.activate("token link stalled", worker.host, 1.0, duration_s)

    def _slow_down(self, worker: FaultyWorker) -> None:
        """A step may outlast the router's time-out, although the worker is only busy."""
        duration_s = self._random.uniform(0, 0.9 * self._world.scenario.watchdog_s)
        self._world.activate("step slow", worker.host, 1.0, duration_s)

    def _refuse_on_prefill(self) -> None:
        """Behind `--mini-lb` both workers' APIs get a request, and here the prefill worker's refuses it."""
        prefill, decode = (
            self._random.choice([worker for worker in self._workers if worker.spec.role == role])
            for role in ("prefill", "decode")
        )
        room, failure = self._random.getrandbits(63), Failure(400, "the body is not valid")
        handoff = Import(room, Address(prefill.host, PORT))
        if self._random.random() < 0.5:
            decode.send_from_api(Submit(f"{room}", [1, 2], Sampling(1), handoff))
        else:
            decode.send_from_api(Refuse(handoff, failure))
        refuse = partial(prefill.send_from_api, Refuse(Export(room), failure))
        self._world.later(self._random.uniform(0, 0.1), refuse)

    def _switch_role(self, worker: FaultyWorker) -> None:
        self._world.record_fault("role switched", worker)
        self._switch_for_a_while(worker)

    def _switch_for_a_while(self, worker: FaultyWorker) -> None:
        self._assign(worker, Assign(0, _OTHER_ROLE[worker.role]), Assign(0, worker.spec.role))

    def _cordon(self, worker: FaultyWorker) -> None:
        self._world.record_fault("worker cordoned", worker)
        self._assign(worker, Assign(0, is_cordoned=True), Assign(0, is_cordoned=False))

    def _assign(self, worker: FaultyWorker, order: Assign, undo: Assign) -> None:
        """The routers learn of the order only from the worker, as if another router had given it."""
        worker.send_from_api(order)
        self._world.expect_effects_for(duration_s := self._world.draw_outage_s())
        worker.later(duration_s, partial(worker.send_from_api, undo))

    def _kill(self, worker: FaultyWorker) -> None:
        self._world.record_fault("worker killed", worker)
        worker.kill()

    def _freeze(self, worker: FaultyWorker) -> None:
        self._world.record_fault("worker frozen", worker)
        self._world.expect_effects_for(duration_s := self._world.draw_outage_s())
        worker.freeze(duration_s)

    def _vanish(self, worker: FaultyWorker) -> None:
        """The host loses power, so its peers cannot tell that the worker has ended until the host is back."""
        self._world.record_fault("host vanished", worker)
        self._world.expect_effects_for(duration_s := self._world.draw_outage_s())
        worker.freeze(2 * duration_s)
        self._world.later(duration_s, worker.kill)

    def _drain(self, worker: FaultyWorker) -> None:
        if not worker.is_draining:
            self._world.record_fault("worker drained", worker)
            worker.drain(self._world.draw_outage_s())

    def _reset(self, worker: FaultyWorker) -> None:
        link = self._random.choice(self._routers).links.get(worker.host)
        if link and link.name in worker.socket.clients:
            self._world.record_fault("token link reset", worker)
            link.reset()

    def _stall(self, worker: FaultyWorker) -> None:
        self._world.activate("token link stalled", worker.host, 1.0, self._world.draw_outage_s())

    def _hang(self, worker: FaultyWorker) -> None:
        self._world.activate("step hung", worker.host, 1.0, 0.1)

    def _kill_router(self, _: FaultyWorker) -> None:
        if not (router := self._random.choice(self._routers)).process.is_alive:
            return
        closes_sockets = self._random.random() < 0.97
        self._world.record_fault("router killed" if closes_sockets else "router's host vanished", router)
        router.process.kill()
        for link in router.links.values():
            link.close(notifies_worker=closes_sockets)
        self._on_router_death(router)

    def _freeze_router(self, _: FaultyWorker) -> None:
        if (router := self._random.choice(self._routers)).process.is_alive:
            duration_s = self._world.draw_outage_s() + CLIENT_TIMEOUT_S * (self._random.random() < 0.03)
            self._world.record_fault("router frozen", router)
            self._world.expect_effects_for(duration_s)
            router.process.freeze(duration_s)
