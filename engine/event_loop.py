"""The main loop of an engine process, which runs on rank 0.

Each iteration reads the sockets, lets the KV connectors admit requests, advances the engine, and sends the
new token events to their clients. A client is an API server or a router. The loop also answers the clients'
commands, such as `Ping`, `Flush` and `Drain`. `deploy/worker/build_engine.py` builds it.

A `Submit` goes to `OpenRequests` in `intake.py`, which passes the request on to the `Scheduler`, or to a KV
connector if the request has a hand-off. The connector is the `Exporter` (`prefill/exporter.py`) on a prefill
worker, and the `Importer` (`decode/importer.py`) on a decode worker. `Engine` in `core.py` runs the steps.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Protocol

from msgspec.structs import replace

from ..common.config.server import WorkerSettings
from ..common.net.reactor import Reactor
from ..common.protocol.engine import (
    CLIENT_TIMEOUT_S,
    Assign,
    Cancel,
    Drain,
    Duty,
    Events,
    Flush,
    FromEngine,
    Ping,
    Refuse,
    ResetStats,
    Settle,
    Status,
    Submit,
)
from ..common.protocol.image_files import ImageFileReceiver
from ..common.protocol.images import ImageFile
from ..common.protocol.shared_sampling import SharedSamplingReceiver
from .core import Engine
from .handoff import KvConnector
from .hicache.controller import HiCacheController
from .intake import OpenRequests
from .kv_cache.events import KvEventPublisher
from .pdmux.engine import PdmuxEngine
from .sampling.grammar import Grammars
from .scheduler.batch import ScheduledBatch
from .token_socket import TokenSocket

TICK_S = 0.5  # the interval of heartbeats, time-outs and page audits
_QUIET_S = 1.0  # a client that has sent nothing for this long is probed
# A loop that polls a GPU goes on polling for this long after a step. A core that has slept wakes late and
# with cold caches, which would add to the TTFT of the next request.
_IDLE_POLL_S = 0.5


class RoleController(Protocol):
    """Holds the worker's role and whether it is cordoned. The loop passes `Assign` commands to it.

    `RoleSwitch` in `deploy/worker/role_switch.py` implements it. A colocated worker has none.
    """

    duty: Duty  # the current role and cordon, which every `Status` reports to the routers

    def assign(self, command: Assign, done: Callable[[str | None], None]) -> None:
        """Applies the command, and calls `done` now or later, with None or the reason for a refusal."""


class EngineLoop:
    """Connects the token socket, the KV connectors and the cache tiers to the engine, on one thread."""

    def __init__(
        self,
        engine: Engine | PdmuxEngine,
        connectors: Mapping[type, KvConnector],  # by `Export` or `Import`; a role switch may add one
        grammars: Grammars,
        socket: TokenSocket,
        reactor: Reactor,
        clock: Callable[[], float],
        settings: WorkerSettings,
        boot_id: str,
        vocab_size: int,
        role_controller: RoleController | None = None,
        tiers: HiCacheController | None = None,
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._connectors = connectors
        self._socket = socket
        self._reactor = reactor
        self._clock = clock
        self._settings = settings
        self._boot_id = boot_id
        self._role_controller = role_controller
        self._tiers = tiers
        self._requests = OpenRequests(self._scheduler, connectors, grammars, settings, boot_id, vocab_size)
        self._heard_at: dict[bytes, float] = {}
        # The number of token events that each client has not acknowledged. A drain waits for them, because
        # they may still be in a socket buffer that would be lost if the process exited.
        self._unread_events: dict[bytes, int] = {}
        self._holds_drain: dict[bytes, bool] = {}  # whether each client asks a drain to wait for it
        self._shared_sampling: dict[bytes, SharedSamplingReceiver] = defaultdict(SharedSamplingReceiver)
        self._image_files = ImageFileReceiver()
        self._kv_events = KvEventPublisher(
            self._scheduler.pool, self._send, clock, shares_keys=self._scheduler.config.has_draft_head
        )
        # After a cancellation, a router sends `Settle` to learn when the steps now in flight have ended. Each
        # entry is an unanswered one: its client, its serial number, and those steps.
        self._settles: deque[tuple[bytes, int, tuple[ScheduledBatch, ...]]] = deque()
        self._made_progress = self._draining = False
        self._next_tick = self._poll_until = 0.0
        reactor.watch(socket.sock, self._on_messages)

    def run(self) -> None:
        while True:
            self.run_once()

    def run_once(self) -> None:
        """Runs one iteration.

        It sleeps until the next event or deadline, unless the last iteration made progress, or a GPU has a
        step in flight or has just had one.
        """
        engine, tiers = self._engine, self._tiers
        if engine.busy and engine.executor.needs_polling:
            self._poll_until = self._clock() + _IDLE_POLL_S
        must_poll = self._made_progress or self._clock() < self._poll_until
        due_at = min(self._next_tick, tiers.due_at) if tiers else self._next_tick
        changed = self._reactor.poll(0 if must_poll else due_at - self._clock()) or self._made_progress
        if self._clock() >= self._next_tick:
            self._tick()
            changed, self._next_tick = True, self._clock() + TICK_S
        if tiers and (changed := changed or self._clock() >= due_at):
            tiers.advance()
        if changed:
            for connector in self._connectors.values():
                connector.admit()
            if self._scheduler.outbox:  # an imported first token need not wait for the next launch
                self._send_events()
        self._made_progress = engine.advance(may_schedule=changed)
        if self._scheduler.outbox:
            self._send_events()
        elif must_poll and not (changed or self._made_progress):
            time.sleep(0)  # yields the GIL, which a bare spin would keep from the transports' threads
        if self._settles:
            self._answer_settles()
        self._kv_events.publish(engine.busy)  # last, so that it delays no step or token

    def _on_messages(self) -> None:
        for client, message in self._socket.receive():
            if client not in self._heard_at:
                # The client may have reconnected under a new id. The probe drops its old connection and
                # cancels the old requests, which must not keep running after the answer to a `Settle`.
                self._probe_clients()
            self._heard_at[client] = self._clock()
            match message:
                case Submit():
                    submit = self._image_files.restore(client, message)
                    self._requests.submit(client, self._shared_sampling[client].restore(submit))
                case ImageFile():
                    self._image_files.add(client, message)
                case Refuse(handoff, failure) if type(handoff) in self._connectors:
                    self._connectors[type(handoff)].refuse(handoff, failure)
                case Cancel(request_id, sample):
                    self._requests.cancel((client, request_id), sample)
                case Settle(serial):
                    self._settles.append((client, serial, self._scheduler.steps_in_flight))
                case Flush(serial) if self._tiers:
                    self._tiers.flush(partial(self._on_flushed, client, serial))
                case Flush(serial):
                    self._on_flushed(client, serial, self._scheduler.pool.flush())
                case Ping(serial, events_read, watch, holds_drain):
                    self._holds_drain[client] = holds_drain
                    self._image_files.forget(client)
                    unread = self._unread_events.pop(client, 0)
                    if events_read is not None and unread > events_read:
                        self._unread_events[client] = unread - events_read
                    self._kv_events.on_ping(client, watch)
                    spans = self._scheduler.stages.pop_spans(client)
                    self._send(client, replace(self._status(serial), spans=spans))
                case ResetStats():
                    self._scheduler.stats.reset()
                case Drain():
                    self._draining = True
                    self._broadcast_status()
                case Assign(serial) if self._role_controller:
                    self._role_controller.assign(message, partial(self._on_assigned, client, serial))
                case Assign(serial):
                    refusal = "the worker has no role to switch; start it with a --disaggregation-mode"
                    self._on_assigned(client, serial, refusal)

    def _answer_settles(self) -> None:
        """Answers each `Settle` whose steps have ended. A client's last serial covers its earlier ones."""
        answers, in_flight = {}, set(self._scheduler.steps_in_flight)
        while self._settles and in_flight.isdisjoint(self._settles[0][2]):
            client, serial, _ = self._settles.popleft()
            answers[client] = serial
        for client, serial in answers.items():
            self._send(client, replace(self._status(0), settled=serial))

    def _on_flushed(self, client: bytes, serial: int, flushed: bool) -> None:
        if flushed and self._scheduler.images:
            self._scheduler.images.flush()
        self._send(client, self._status(serial, flushed))

    def _on_assigned(self, client: bytes, serial: int, refusal: str | None) -> None:
        self._broadcast_status()
        self._send(client, replace(self._status(serial), refusal=refusal))

    def _broadcast_status(self) -> None:
        for client in list(self._heard_at):
            self._send(client, self._status(0))

    def _probe_clients(self, quiet_s: float = 0.0) -> None:
        """Sends an empty message to each client that has been quiet, to find out whether it has gone."""
        for client, heard_at in list(self._heard_at.items()):
            if self._clock() - heard_at >= quiet_s:
                self._send(client, Events([]))

    def _send_events(self) -> None:
        for client, events in self._requests.pop_events().items():
            if client in self._heard_at:
                self._unread_events[client] = self._unread_events.get(client, 0) + len(events)
            self._send(client, Events(events))

    def _send(self, client: bytes, message: FromEngine) -> None:
        if not self._socket.send(client, message):
            self._drop_client(client)

    def _drop_client(self, client: bytes) -> None:
        self._heard_at.pop(client, None)
        self._unread_events.pop(client, None)
        self._holds_drain.pop(client, None)
        self._shared_sampling.pop(client, None)
        self._image_files.forget(client)
        self._kv_events.unsubscribe(client)
        self._requests.drop_client(client)

    def _status(self, serial: int, flushed: bool = False) -> Status:
        stats = self._scheduler.stats
        stats.kv_pages_held = self._scheduler.pool.held
        stats.kv_usage = stats.kv_pages_held / self._scheduler.pool.capacity
        self._scheduler.stages.update_gauges()
        stats.num_running_reqs = len(self._scheduler.running)
        stats.num_queue_reqs = self._requests.count_queued()
        has_work = self._requests.live or self._unread_events or self._scheduler.outbox
        may_stop = self._draining and not any(self._holds_drain.values())
        drained = may_stop and not has_work and all(each.is_idle for each in self._connectors.values())
        if self._tiers:
            stats.hicache_pending_pages, drained = self._tiers.pending_pages, drained and self._tiers.is_idle
        return Status(
            serial,
            self._boot_id,
            stepping=self._engine.step_age_s < self._settings.watchdog_timeout,
            stats=stats,
            flushed=flushed,
            draining=self._draining,
            drained=drained,
            duty=self._role_controller.duty if self._role_controller else None,
            pressed=self._scheduler.prefill_budget.is_decode_saturated,
            keeps_shared_sampling=True,
        )

    def _tick(self) -> None:
        """Drops silent clients, ticks the owners of pages, and audits the page pool if the engine is idle."""
        for client, heard_at in list(self._heard_at.items()):
            if self._clock() - heard_at > CLIENT_TIMEOUT_S:
                self._drop_client(client)
        self._probe_clients(_QUIET_S)
        self._socket.tick()
        self._scheduler.stages.keep_spans_of(self._heard_at)
        owners: list[KvConnector | HiCacheController] = list(self._connectors.values())
        owners += filter(None, [self._tiers])
        for owner in owners:
            owner.tick()
        if self._scheduler.idle:
            self._scheduler.pool.audit(chain.from_iterable(owner.owned_pages() for owner in owners))
