"""The one loop of an engine process: take events, step the engine, send what came out.

Tells a client when the steps have ended that were launched before its `Settle`.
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
from ..common.protocol.shared_sampling import SharedSamplingReceiver
from .core import Engine
from .handoff import KvConnector
from .hicache.controller import HiCacheController
from .intake import OpenRequests
from .kv_cache.events import KvEventPublisher
from .pdmux.engine import PdmuxEngine
from .sampling.grammar import Grammars
from .scheduler.batch import ScheduledBatch
from .scheduler.scheduler import Scheduler
from .token_socket import TokenSocket


class Settling:
    def __init__(self, scheduler: Scheduler) -> None:
        self.asked: deque[tuple[bytes, int, tuple[ScheduledBatch, ...]]] = (
            deque()
        )  # client, serial, awaited steps
        self._scheduler = scheduler

    def ask(self, client: bytes, serial: int) -> None:
        self.asked.append((client, serial, self._scheduler.steps_in_flight))

    def take_answers(self) -> dict[bytes, int]:
        """Each client's last serial that is due, which stands for those before it."""
        answers, in_flight = {}, set(self._scheduler.steps_in_flight)
        while self.asked and in_flight.isdisjoint(self.asked[0][2]):
            client, serial, _ = self.asked.popleft()
            answers[client] = serial
        return answers


TICK_S = 0.5
_QUIET_S = 1.0  # without a ping, after which a client may have gone


class RoleController(Protocol):
    """Keeps the engine's duty, which the loop only passes on."""

    duty: Duty

    def assign(self, order: Assign, done: Callable[[str | None], None]) -> None:
        """Calls `done`, now or later, with why nothing has changed if the order is refused."""


class EngineLoop:
    def __init__(
        self,
        engine: Engine | PdmuxEngine,
        sides: Mapping[type, KvConnector],  # by the kind of hand-off that each takes; a roster may add one
        grammars: Grammars,
        socket: TokenSocket,
        reactor: Reactor,
        clock: Callable[[], float],
        settings: WorkerSettings,
        boot_id: str,
        vocab_size: int,
        roster: RoleController | None = None,
        tiers: HiCacheController | None = None,
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._sides = sides
        self._socket = socket
        self._reactor = reactor
        self._clock = clock
        self._settings = settings
        self._boot_id = boot_id
        self._roster = roster
        self._tiers = tiers
        self._requests = OpenRequests(self._scheduler, sides, grammars, settings, boot_id, vocab_size)
        self._heard_at: dict[bytes, float] = {}
        self._unread_events: dict[bytes, int] = {}  # events that the end of this process could still lose
        self._holds_drain: dict[bytes, bool] = {}  # as each client's last ping said
        self._shared_sampling: dict[bytes, SharedSamplingReceiver] = defaultdict(SharedSamplingReceiver)
        self._feed = KvEventPublisher(self._scheduler.pool, self._send, clock)
        self._settling = Settling(self._scheduler)
        self._made_progress = self._draining = False
        self._next_tick = 0.0
        reactor.watch(socket.sock, self._read)

    def run(self) -> None:
        while True:
            self.run_once()

    def run_once(self) -> None:
        """Waits only when nothing has changed since the last turn, and the lane will say when it has."""
        engine, tiers = self._engine, self._tiers
        hurry = self._made_progress or (engine.busy and engine.executor.needs_polling)
        due_at = min(self._next_tick, tiers.due_at) if tiers else self._next_tick
        changed = self._reactor.poll(0 if hurry else due_at - self._clock()) or self._made_progress
        if self._clock() >= self._next_tick:
            self._tick()
            changed, self._next_tick = True, self._clock() + TICK_S
        if tiers and (changed := changed or self._clock() >= due_at):
            tiers.turn()
        if changed:
            for side in self._sides.values():
                side.admit()
            if self._scheduler.outbox:  # an imported first token need not wait for a step's launch
                self._send_events()
        self._made_progress = engine.turn(may_plan=changed)
        if self._scheduler.outbox:
            self._send_events()
        elif hurry and not (changed or self._made_progress):
            time.sleep(0)  # a bare spin takes the GIL back before a transport's thread has woken to take it
        if self._settling.asked:
            for client, serial in self._settling.take_answers().items():
                self._send(client, replace(self._status(0), settled=serial))
        self._feed.publish(engine.busy)  # last, so that it delays neither a step nor a token

    def _read(self) -> None:
        for client, message in self._socket.receive():
            if client not in self._heard_at:
                self._knock()  # it may replace a broken one, whose requests must not outlive a `Settle`
            self._heard_at[client] = self._clock()
            match message:
                case Submit():
                    self._requests.submit(client, self._shared_sampling[client].restore(message))
                case Refuse(handoff, failure) if type(handoff) in self._sides:
                    self._sides[type(handoff)].refuse(handoff, failure)
                case Cancel(request_id, sample):
                    self._requests.cancel((client, request_id), sample)
                case Settle(serial):
                    self._settling.ask(client, serial)
                case Flush(serial) if self._tiers:
                    self._tiers.flush(partial(self._flushed, client, serial))
                case Flush(serial):
                    self._flushed(client, serial, self._scheduler.pool.flush())
                case Ping(serial, events_read, watch, holds_drain):
                    self._holds_drain[client] = holds_drain
                    unread = self._unread_events.pop(client, 0)
                    if events_read is not None and unread > events_read:
                        self._unread_events[client] = unread - events_read
                    self._feed.on_ping(client, watch)
                    spans = self._scheduler.stages.take_spans(client)
                    self._send(client, replace(self._status(serial), spans=spans))
                case ResetStats():
                    self._scheduler.stats.reset()
                case Drain():
                    self._draining = True
                    self._tell_all()
                case Assign(serial) if self._roster:
                    self._roster.assign(message, partial(self._assigned, client, serial))
                case Assign(serial):
                    self._assigned(client, serial, "it has no role")

    def _flushed(self, client: bytes, serial: int, flushed: bool) -> None:
        self._send(client, self._status(serial, flushed))

    def _assigned(self, client: bytes, serial: int, refusal: str | None) -> None:
        self._tell_all()
        self._send(client, replace(self._status(serial), refusal=refusal))

    def _tell_all(self) -> None:
        for client in list(self._heard_at):
            self._send(client, self._status(0))

    def _knock(self, quiet_s: float = 0.0) -> None:
        """A send finds out whether a client has gone."""
        for client, heard_at in list(self._heard_at.items()):
            if self._clock() - heard_at >= quiet_s:
                self._send(client, Events([]))

    def _send_events(self) -> None:
        for client, events in self._requests.take_events().items():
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
        self._feed.unsubscribe(client)
        self._requests.drop(client)

    def _status(self, serial: int, flushed: bool = False) -> Status:
        stats = self._scheduler.stats
        stats.kv_pages_held = self._scheduler.pool.held
        stats.kv_usage = stats.kv_pages_held / self._scheduler.pool.capacity
        self._scheduler.stages.count()
        stats.num_running_reqs = len(self._scheduler.running)
        stats.num_queue_reqs = self._requests.count_queued()
        stepping = self._engine.step_age_s < self._settings.watchdog_timeout
        is_needed = self._requests.live or self._unread_events or self._scheduler.outbox
        may_stop = self._draining and not any(self._holds_drain.values())
        drained = may_stop and not is_needed and all(side.is_idle for side in self._sides.values())
        if self._tiers:
            stats.hicache_pending_pages, drained = self._tiers.pending_pages, drained and self._tiers.is_idle
        duty = self._roster.duty if self._roster else None
        pressed = self._scheduler.pace.is_pressed
        return Status(
            serial,
            self._boot_id,
            stepping,
            stats,
            flushed,
            self._draining,
            drained,
            duty=duty,
            pressed=pressed,
            keeps_shared_sampling=True,
        )

    def _tick(self) -> None:
        for client, heard_at in list(self._heard_at.items()):
            if self._clock() - heard_at > CLIENT_TIMEOUT_S:
                self._drop_client(client)
        self._knock(_QUIET_S)
        self._socket.tick()
        self._scheduler.stages.keep_spans_of(self._heard_at)
        owners: list[KvConnector | HiCacheController] = [*self._sides.values(), *filter(None, [self._tiers])]
        for owner in owners:
            owner.tick()
        if self._scheduler.idle:
            self._scheduler.pool.audit(chain.from_iterable(owner.owned_pages() for owner in owners))
