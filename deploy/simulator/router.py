"""A router: the real dispatcher, joined to its workers as `router/workers/connections.py` does it."""

from array import array
from collections.abc import Sized
from dataclasses import dataclass, field
from functools import cache, partial
from random import Random
from typing import Any, cast

from ...common.api.backend import ServedModel
from ...common.net.http_client import Origin
from ...common.page_hashes import of_first_group, page_keys
from ...common.protocol.engine import Export, Submit, ToEngine, TokenEvent
from ...common.protocol.worker_info import WorkerInfo
from ...router.dispatch.dispatcher import Dispatcher
from ...router.workers.worker import Boot, Worker
from .handoff import PORT
from .model import LAYOUT, VOCAB_SIZE
from .oracle import Violation
from .timeline import Process
from .token_link import SimulatedClient
from .worker import Fleet, SimulatedWorker, api_id

_RETRY_S = 0.2


@dataclass
class History:
    """Of one request, as it can be told from the wire."""

    tries: set[int] = field(default_factory=set)
    losses: int = 0  # of workers that it had been sent to
    visited: set[Worker] = field(default_factory=set)  # and that have not been lost since
    sent: list[tuple[SimulatedClient, Submit]] = field(default_factory=list)  # in its latest try


class SimulatedRouter(Process):
    def __init__(self, fleet: Fleet, name: str) -> None:
        super().__init__(world := fleet.world)
        self.name = name
        self.workers = [Worker(plan.role, _origin(plan.host)) for plan in world.scenario.workers]
        self.clients: dict[Worker, SimulatedClient] = {}
        self.histories: dict[str, History] = {}  # of the open requests
        self.is_ready = False  # it has once had every worker
        self.refusals = 0  # by workers with a full queue
        self._world = world
        self._fleet = fleet
        self._settings = world.scenario.router_settings
        self._connections = 0
        random = Random(world.random.getrandbits(64))
        self.dispatcher = Dispatcher(
            self.workers, self._settings, self._send, random, world.clock, self.later
        )
        for worker in self.workers:
            self.post(partial(self._follow, worker))

    def __str__(self) -> str:
        return self.name

    def require_ended(self, history: History, sample: int | None = None) -> None:
        """Once a worker has read what was sent to it so far, it must have let go of this."""
        for client, submit in history.sent:
            if sample is None or not isinstance(submit.handoff, Export):  # samples share prefill's work
                client.then(partial(_require_gone, client, submit.request_id, sample))

    def tables(self) -> dict[str, Sized]:
        """All are empty when it is idle."""
        dispatcher = self.dispatcher
        return {
            "requests": [
                *dispatcher._requests,
                *dispatcher.attempts.by_engine_id,
                *dispatcher.failover.retrying,
            ],
            "suspects": [*filter(None, [dispatcher.failover.isolated_request])],
            "workers with a load": [
                worker for worker in self.workers if worker.load or worker.pending_prompt_tokens
            ],
            "workers out of use": [worker for worker in self.workers if worker.unavailable_reason],
            "workers in the wrong role": [w for w, to in self.clients.items() if w.role != to.worker.role],
            "caches that it is wrong about": [*filter(self._is_wrong_about, self.clients)],
        }

    def _is_wrong_about(self, worker: Worker) -> bool:
        index, pool = self.dispatcher.placer.index, self.clients[worker].worker.scheduler.pool
        cached = array("Q", page_keys(of_first_group(pool.cached_hashes())) if index.is_enabled() else b"")
        return index.worker_caches[worker].keys.keys() != set(cached)

    def _follow(self, worker: Worker) -> None:
        again = partial(self.later, _RETRY_S, partial(self._follow, worker))
        engine = self._fleet.latest[worker.http.host]
        if not engine.is_alive:
            self._take_health(worker, "it does not answer")
            again()
            return
        worker.boot = _life_of(engine)
        client = self.clients[worker] = SimulatedClient(
            partial(self._take_events, worker),
            partial(self._take_health, worker),
            self._settings.health_check_timeout_secs,
            partial(self._take_status, worker),
        )
        client.watcher = self.dispatcher.placer.index.watch(worker)
        self._connections += 1
        client.connect(self, engine, f"{self}.{self._connections}", again)

    def _send(self, worker: Worker, message: ToEngine) -> None:
        client = self.clients[worker]
        if isinstance(message, Submit):
            history = self.histories[api_id(message.request_id)]
            if message.attempt not in history.tries:
                self.require_ended(history)
                self._require_settled(history)
                history.sent.clear()
            history.tries.add(message.attempt)
            history.visited.add(worker)
            history.sent.append((client, message))
        client.send(message)

    def _require_settled(self, history: History) -> None:
        """No step of the last try may be left on a worker that has been in touch ever since."""
        in_touch = [self.clients[worker] for worker in history.visited]
        for client, submit in history.sent:
            for step in client.worker.scheduler._in_flight if client in in_touch else ():
                if any(
                    (each.client, each.request_id) == (client.name, submit.request_id)
                    for each in step.requests
                ):
                    raise Violation(f"{submit.request_id} was moved before {client.worker} had settled")

    def _take_events(self, worker: Worker, events: list[TokenEvent]) -> None:
        for event in events:
            if event.failure and event.failure.status == 429:
                self.refusals += 1
        self.dispatcher.on_events(worker, events)

    def _take_status(self, worker: Worker, is_draining: bool) -> None:
        if status := self.clients[worker].status:
            self.dispatcher.on_status(worker, status)

    def _take_health(self, worker: Worker, problem: str | None) -> None:
        self._world.note(self, f"{worker}: {problem or 'ready'}")
        for history in self.histories.values():
            if problem and worker in history.visited:
                history.visited.remove(worker)
                history.losses += 1
        self.dispatcher.on_health(worker, problem)
        self.is_ready = self.is_ready or not any(worker.problem for worker in self.workers)


def _require_gone(client: SimulatedClient, name: str, sample: int | None) -> None:
    for request in client.worker.requests():
        is_same = (request.client, request.request_id) == (client.name, name)
        if is_same and (request.samples if sample is None else sample in request.samples):
            raise Violation(f"a cancel was lost: {client.worker} still works on {name}")


@cache
def _origin(host: str) -> Origin:
    return Origin.parse(f"http://{host}:{PORT}", "a worker")


def _life_of(engine: SimulatedWorker) -> Boot:
    plan, name = engine.plan, "stand-in"
    info = WorkerInfo(
        version="0",
        boot_id=engine.boot_id,
        disaggregation_mode=plan.role,
        model_path=name,
        tokenizer_path=name,
        served_model_name=name,
        fingerprint=name,
        vocab_size=VOCAB_SIZE,
        context_length=plan.limits.context_length,
        eos_token_ids=[],
        device="cpu",
        dtype=LAYOUT.dtype,
        page_size=plan.limits.page_size,
        kv_page_bytes=LAYOUT.page_bytes,
        max_total_num_tokens=plan.limits.tokens_in(plan.pages),
        advertise_host=plan.host,
        token_port=PORT,
        disaggregation_transfer_backend=name,
        disaggregation_bootstrap_port=PORT if plan.role == "prefill" else None,
    )
    no_tokenizer = cast(Any, None)  # only the API handles text
    return Boot(
        info, ServedModel(name, no_tokenizer, VOCAB_SIZE, info.context_length, frozenset(), info.api, name)
    )
