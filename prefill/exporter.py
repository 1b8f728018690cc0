"""The prefill worker's `KvConnector`, which runs the state machine in `transfer/sender_states.py`.

A hand-off starts when both the request, from the router, and the `Reserve`, from the decode worker, have
arrived under one room. They may come in either order. The exporter then gives the request to the scheduler,
writes each page as soon as a step has completed it, and sends `Done` with the first tokens after the last
write has landed.

The request comes from `engine/intake.py` through `submit`. The messages of `decode/importer.py` come from the
`ControlServer` (`transfer/control.py`) through `receive`. `KvWrites` issues the writes.

A hand-off that has ended leaves a tombstone, so that a late request or message gets the same outcome.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from ..common.page_hashes import prompt_hash
from ..common.protocol.engine import Export, Failure, Logprobs
from ..engine.handoff import PrefillResult, SchedulerInterface
from ..engine.handoff_accounting import CANCELLED, HandoffAccounting, quarantine_failure
from ..engine.request import Request
from ..transfer.protocol import Abort, Accepted, Body, Closed, Done, Hello, Reserve, Room
from ..transfer.rank_coordinator import RankCoordinator
from ..transfer.sender_states import Action, Event, State, step
from ..transfer.transports.interface import REVOKED
from .kv_writes import KvWrites, is_valid_reservation
from .peers import DecodePeers

log = logging.getLogger(__name__)

MAX_ROOMS = 65_536
MAX_TOMBSTONES = 16_384
_REPEATED_LOGPROBS_PER_S = 2**18  # a large `Done` repeats less often, or it would fill the connection


@dataclass(eq=False)
class _Export:
    """The state of one hand-off on the prefill worker."""

    room: Room
    heard_at: float  # when the request arrived, or a heartbeat of the peer last listed the room
    state: State = State.NEW
    changed_at: float = 0.0  # when it entered the state
    request: Request | None = None
    peer: str | None = None  # the name of the decode worker's control connection
    reserve: Reserve | None = None
    prompt_hash: str = ""
    kv_writes: KvWrites | None = None
    result: PrefillResult | None = None
    next_done_at: float = 0.0  # `Done` is not repeated before this time
    failure: Failure | None = None

    def owned_pages(self) -> Iterator[int]:
        """Yields the source pages of the writes in flight."""
        return self.kv_writes.owned_pages() if self.kv_writes else iter(())

    def is_overdue(self, cutoff: float) -> bool:
        return self.changed_at < cutoff


class Exporter:
    """Prefills requests for decode workers, and sends them the KV pages. It implements `KvConnector`."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        accounting: HandoffAccounting,
        coordinator: RankCoordinator,
        peers: DecodePeers,
        clock: Callable[[], float],
        timeout_s: float,
        checksum: bool,
    ) -> None:
        self._scheduler = scheduler
        self._accounting = accounting
        self._coordinator = coordinator
        self._peers = peers
        self._clock = clock
        self._timeout_s = timeout_s
        self._checksum = checksum
        self._exports: dict[Room, _Export] = {}
        self._by_request: dict[Request, _Export] = {}
        self._starting: list[_Export] = []  # the exports that `admit` has yet to give to the scheduler
        self._tombstones: OrderedDict[Room, Failure | None] = OrderedDict()

    @property
    def is_idle(self) -> bool:
        return all(export.state is State.DRAINING for export in self._by_request.values())

    def submit(self, request: Request, handoff: Export) -> None:
        export = self._find_export(Room(handoff.room, request.attempt))
        if export.request is not None:
            self._scheduler.abort(
                request, Failure(409, f"bootstrap_room {handoff.room} is in use; give each request its own")
            )
            return
        export.request, export.heard_at = request, self._clock()
        self._by_request[request] = export
        self._accounting.exports[request] = None
        self._scheduler.stages.enter(request, "reservation")
        request.callbacks.on_progress = partial(self._on_progress, export)
        export.prompt_hash = prompt_hash(request.tokens, request.hash_seed, request.images)
        self._validate_and_fire(export, Event.REQUEST)
        if export.state is State.AWAITING_RESERVE:  # hash now, which keeps that work out of the TTFT
            self._scheduler.allocator.prefix_lookup.hash_pages(request)

    def refuse(self, handoff: Export, failure: Failure) -> None:
        if (export := self._find_export(Room(handoff.room, 0))).request is None:
            self._fire(export, Event.FAIL, failure)

    def cancel(self, request: Request, failure: Failure | None) -> None:
        if export := self._by_request.get(request):
            self._fire(export, Event.FAIL, failure)

    def receive(self, peer: str, body: Body) -> None:
        """Handles a control message from a decode worker."""
        if isinstance(body, Hello):
            if self._peers.on_hello(peer, body):
                self._on_rooms_listed(peer, body.rooms)
            return
        # An `Abort` is answered even if the peer has been dropped, because that peer still needs its fence.
        is_known = peer in self._peers.known
        if not (isinstance(body, Abort) or (isinstance(body, Reserve | Closed) and is_known)):
            return
        export = self._find_export(body.room)
        if export.peer not in (None, peer):
            reason = f"bootstrap_room {body.room.number} is in use by another decode worker"
            self._peers.send(peer, Closed(body.room, Failure(409, reason)))
            return
        export.peer = peer
        if isinstance(body, Reserve):
            export.reserve = export.reserve or body
            self._validate_and_fire(export, Event.RESERVE)
        else:
            self._fire(export, Event.ABORT if isinstance(body, Abort) else Event.CLOSED, body.failure)

    def admit(self) -> None:
        """Gives started hand-offs to the scheduler, except those of a suspended peer.

        A peer is suspended while too many pages are in quarantine for it.
        """
        if not self._starting:
            return
        suspended = self._accounting.suspended_peers()
        starting, self._starting = self._starting, []
        for export in starting:
            if export.state is not State.COMPUTING or export.request is None:
                continue
            if export.peer in suspended:
                self._starting.append(export)
            else:
                self._scheduler.add(export.request)

    def tick(self) -> None:
        lost = self._peers.send_heartbeats(
            lambda room: room in self._exports and self._exports[room].request is not None
        )
        cutoff = self._clock() - self._timeout_s
        for export in list(self._exports.values()):
            if export.peer in lost:
                self._fire(export, Event.FAIL, Failure(503, "the prefill worker lost the decode worker"))
            elif export.heard_at < cutoff:
                missing = "the request" if export.request is None else "a heartbeat from the decode worker"
                failure = Failure(504, f"the prefill worker waited {self._timeout_s:g} s for {missing}")
                self._fire(export, Event.FAIL, failure)
            elif export.state is State.AWAITING_RESERVE:
                continue  # such an export has no message to resend, and there may be thousands
            self._fire(export, Event.TICK)
        self._accounting.break_deadlock(self)
        suspended = self._accounting.suspended_peers()
        for export in self._starting:
            if pages := suspended.get(export.peer):
                problem = "KV transfer to this decode worker is suspended"
                self._fire(export, Event.FAIL, quarantine_failure(problem, pages, "prefill"))
        self._accounting.fail_oversized(self, "prefill", queued=())

    def owned_pages(self) -> Iterator[int]:
        return chain.from_iterable(export.owned_pages() for export in self._exports.values())

    def _find_export(self, room: Room) -> _Export:
        """Returns the room's export. A new one is stored only when an event moves it out of NEW."""
        if room in self._tombstones:
            return _Export(room, 0.0, State.ENDED, failure=self._tombstones[room])
        return self._exports.get(room) or _Export(room, self._clock())

    def _on_rooms_listed(self, peer: str, rooms: list[Room]) -> None:
        """Restarts the time-out of each room in a peer's `Hello`, or repeats the outcome if it has ended.

        A request may wait in a healthy peer's queue for any length of time. A room whose request has not
        arrived here still times out.
        """
        for room in rooms:
            if room in self._tombstones:
                self._peers.send(peer, Closed(room, self._tombstones[room]))
            elif (export := self._exports.get(room)) and export.request is not None:
                export.heard_at = self._clock()

    def _validate_and_fire(self, export: _Export, event: Event) -> None:
        """Fires REQUEST or RESERVE. It fails the hand-off instead if the two do not match."""
        problem = None
        if export.state is State.NEW and len(self._exports) >= MAX_ROOMS:
            problem = f"the prefill worker has reached its limit of {MAX_ROOMS} hand-offs"
        elif Action.START in step(export.state, event)[1]:
            problem = self._describe_mismatch(export)
        if problem is None:
            self._fire(export, event)
        else:
            self._fire(export, Event.FAIL, Failure(503, problem))

    def _describe_mismatch(self, export: _Export) -> str | None:
        assert export.request is not None and export.reserve is not None and export.peer is not None
        ours, theirs = export.request.adapter or "none", export.reserve.adapter or "none"
        if ours != theirs:
            return f"the adapters differ: the digest is {ours} on prefill and {theirs} on decode"
        ours, theirs = export.prompt_hash, export.reserve.prompt_hash
        if ours != theirs:
            cause = "the prompts differ, or their salts or images"
            return f"{cause}: the hash is {ours} on prefill and {theirs} on decode"
        specs = self._scheduler.config.kv_specs
        if not is_valid_reservation(export.reserve, export.request.prompt_length, specs):
            return "the reservation does not end with the prompt, or lists pages outside a sliding window"
        if max(export.reserve.pages, default=0) >= self._peers.known[export.peer].pool_pages:
            return "the reservation does not lie within the decode worker's pool"
        return None

    def _on_progress(self, export: _Export, tokens: list[int], logprobs: list[Logprobs]) -> None:
        """Handles the end of one of the request's steps. Only the last prefill chunk has `tokens`."""
        request = export.request
        assert request is not None
        if tokens:
            prompt_logprobs, cached_tokens = request.prompt_logprobs or [], request.cached_tokens or 0
            export.result = PrefillResult(
                tokens, logprobs, prompt_logprobs, cached_tokens, request.draft_state
            )
        self._fire(export, Event.PROMPT_COMPUTED if tokens else Event.CHUNK_COMPUTED)

    def _on_layer_slices(self, export: _Export, tokens: int, slices: int) -> None:
        """Sends the layers that a running step has finished. It is used only on a slow network."""
        assert export.kv_writes is not None
        export.kv_writes.on_layer_slices(tokens, slices)
        self._fire(export, Event.CHUNK_COMPUTED)

    def _on_write_failed(self, export: _Export, error: str) -> None:
        failure = None if error == REVOKED else Failure(503, f"the KV transfer failed: {error}")
        self._fire(export, Event.FAIL, failure)

    def _fire(self, export: _Export, event: Event, failure: Failure | None = None) -> None:
        """Applies an event to the state machine, and runs the actions of the transition."""
        before = export.state
        export.state, actions = step(before, event)
        if export.state is not before:
            log.debug("room %d: %s", export.room.number, export.state.name)
            export.changed_at = self._clock()
            self._update_quarantine(export)
            if export.request is not None and State.FLUSHING in (before, export.state):
                self._record_transfer_time(export, export.request)
            if failure is not None:
                export.failure = failure
                rid = export.request.rid if export.request else ""
                self._accounting.record_failure(export.room.number, rid, failure)
        for action in actions:
            self._run_action(export, action)
        if export.state is State.ENDED:
            self._leave_tombstone(export)
        elif export.state is not State.NEW:
            self._exports[export.room] = export
            if not (export.kv_writes and export.kv_writes.writes) and event is not Event.NO_WRITES:
                self._fire(export, Event.NO_WRITES)

    def _on_write_settled(self, export: _Export) -> None:
        self._update_quarantine(export)
        if not (export.kv_writes and export.kv_writes.writes):
            self._fire(export, Event.NO_WRITES)

    def _update_quarantine(self, export: _Export) -> None:
        pages = set(export.owned_pages()) if export.state is State.DRAINING else ()
        self._accounting.set_quarantined(export, len(pages))

    def _record_transfer_time(self, export: _Export, request: Request) -> None:
        """Times the part of the transfer that follows the last step, and records the bandwidth."""
        if export.state is State.FLUSHING:
            self._scheduler.stages.enter(request, "transfer")
            return
        self._scheduler.stages.leave(request)
        if export.state is State.CONFIRMING and (kv_writes := export.kv_writes) and kv_writes.busy_s:
            self._scheduler.stats.timings.transfers_gb_s.add(kv_writes.landed_bytes / kv_writes.busy_s / 1e9)

    def _run_action(self, export: _Export, action: Action) -> None:
        request, room, kv_writes = export.request, export.room, export.kv_writes
        match action:
            case Action.START:
                self._start(export)
            case Action.WRITE if kv_writes is not None:
                kv_writes.write()
            case Action.END_REQUEST if request is not None:
                self._scheduler.abort(request, export.failure or CANCELLED)
            case Action.SEND_ACCEPTED:
                self._send(export, Accepted(room))
            case Action.SEND_DONE if self._clock() >= export.next_done_at:
                self._send_done(export)
            case Action.SEND_ABORT:
                self._send(export, Abort(room, export.failure))
            case Action.SEND_CLOSED:
                self._send(export, Closed(room, export.failure))

    def _send(self, export: _Export, body: Body) -> None:
        if export.peer is not None:  # otherwise the tombstone answers the peer's first message
            self._peers.send(export.peer, body)

    def _send_done(self, export: _Export) -> None:
        request, reserve, kv_writes, result = export.request, export.reserve, export.kv_writes, export.result
        assert request is not None and reserve is not None and kv_writes is not None and result is not None
        if request.sampling.scoring is not None:
            values = len(result.prompt_logprobs) * request.sampling.scoring.values
            export.next_done_at = self._clock() + values / _REPEATED_LOGPROBS_PER_S
        done = Done(
            export.room,
            reserve.ticket,
            result.first_tokens,
            result.cached_tokens,
            kv_writes.checksums,
            list(result.logprobs),
            list(result.prompt_logprobs),
            result.draft_state,
        )
        self._send(export, done)

    def _start(self, export: _Export) -> None:
        assert export.request is not None and export.reserve is not None and export.peer is not None
        export.kv_writes = KvWrites(
            export.request,
            export.reserve,
            self._peers.known[export.peer],
            self._checksum or export.reserve.checksum,
            self._scheduler,
            self._coordinator,
            on_failed=partial(self._on_write_failed, export),
            on_settled=partial(self._on_write_settled, export),
        )
        if export.kv_writes.is_slow:
            export.request.callbacks.on_layer_slices = partial(self._on_layer_slices, export)
        self._starting.append(export)

    def _leave_tombstone(self, export: _Export) -> None:
        self._exports.pop(export.room, None)
        export.kv_writes = None  # breaks a reference cycle that would keep the prompt in memory
        if export.request is not None:
            self._by_request.pop(export.request, None)
            self._accounting.exports.pop(export.request, None)
            export.request.callbacks.on_progress = export.request.callbacks.on_layer_slices = None
        self._tombstones[export.room] = export.failure
        if len(self._tombstones) > MAX_TOMBSTONES:
            self._tombstones.popitem(last=False)
