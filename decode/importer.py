"""The decode worker's `KvConnector`, which runs the state machine in `transfer/receiver_states.py`.

A request waits in the importer's own queue until `Admission` gives it pages for its prompt. The importer then
sends `Reserve` to the prefill worker, which writes into those pages. When `Done` arrives, the importer gives
the request, its pages and its first tokens to the scheduler.

`PrefillPeer` sends each message over ZMQ to the prefill worker's `ControlServer` (`transfer/control.py`),
which passes it to `Exporter.receive` in `prefill/exporter.py`. The replies arrive in `Importer._receive`.

Each reservation has a ticket: a random number that every write into its pages must present, like an RDMA
rkey. If a hand-off fails, a write may still be in flight. So its pages stay in quarantine until a fence.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from ..common.net.address import Address
from ..common.page_hashes import prompt_hash
from ..common.protocol.engine import Failure, Import, Sampling
from ..engine.handoff import PrefillResult, SchedulerInterface
from ..engine.handoff_accounting import CANCELLED, HandoffAccounting, quarantine_failure
from ..engine.request import Request
from ..engine.request_queue import RequestQueue
from ..transfer.protocol import Abort, Accepted, Body, Closed, Done, Heartbeat, Reserve, Room, Slots
from ..transfer.rank_coordinator import CommandResult, RankCoordinator, in_rank_order
from ..transfer.receiver_states import Action, Event, State, step
from .admission import Admission
from .peer import LocalWorker, PrefillPeer

log = logging.getLogger(__name__)

MAX_PEERS = 512
_RESERVED_STATES = (State.RESERVING, State.RECEIVING, State.CHECKING)


def _validate_done(done: Done, request: Request, vocab_size: int, draft_state_bytes: int) -> str | None:
    """Returns why the first tokens in `done` do not answer this request, or None if they do.

    The two workers receive the request separately, so nothing else would show that its sampling parameters
    differ.
    """
    samples, scoring = request.sampling.samples, request.sampling.scoring
    counts = {
        "first tokens": (len(done.first_tokens), samples),
        "logprobs of first tokens": (len(done.logprobs), samples if scoring else 0),
        "prompt logprobs": (len(done.prompt_logprobs), request.prompt_length - request.next_scored),
        "bytes of the draft head's input": (len(done.draft_state), draft_state_bytes),
    }
    if scoring and done.logprobs:
        counts["top logprobs"] = len(done.logprobs[0].top), min(scoring.top, vocab_size)
        counts["logprobs of named tokens"] = len(done.logprobs[0].of_token_ids), len(scoring.token_ids)
    for name, (sent, wanted) in counts.items():
        if sent != wanted:
            return f"the requests differ: prefill sent {sent} {name}, and decode was asked for {wanted}"
    mask = request.constraint and request.constraint.mask
    for token in done.first_tokens:
        if token >= vocab_size:
            return f"the first token {token} is outside the vocabulary of {vocab_size}"
        if mask and not mask[token // 8] >> token % 8 & 1:
            return f"the requests differ: decode's grammar does not allow prefill's first token {token}"
    return None


@dataclass(eq=False)
class _Import:
    """The state of one hand-off on the decode worker."""

    room: Room
    request: Request
    peer: PrefillPeer
    heard_at: float  # when the request arrived, or a heartbeat of the peer last listed the room
    checksum: bool
    boot_id: str | None  # the prefill worker's boot id, if the router has given it
    state: State = State.QUEUED
    changed_at: float = 0.0  # when it entered the state
    pages: list[int] = field(default_factory=list)  # the import owns them until `_deliver`
    reserve: Reserve | None = None
    writes_allowed: bool = False  # whether every rank accepts writes with the reservation's ticket
    done: Done | None = None
    failure: Failure | None = None

    @property
    def has_boot_id_mismatch(self) -> bool:
        """Whether the router gave another boot id for the prefill worker than the connected process has.

        The prefill worker has then restarted, and either the router or this worker has not noticed yet.
        """
        return self.peer.has_other_boot_id(self.boot_id)

    def is_overdue(self, cutoff: float) -> bool:
        """Whether the fence for this import's quarantined pages may never come.

        That is so if the peer is silent, or if the quarantine began before `cutoff`, since a peer that sends
        heartbeats can still have a stuck write. Once the peer has exited, the fence is sure to come.
        """
        return (self.peer.is_silent or self.changed_at < cutoff) and not self.peer.all_ranks_exited


class Importer:
    """Reserves pages for requests that are prefilled elsewhere. It implements `KvConnector`."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        accounting: HandoffAccounting,
        coordinator: RankCoordinator,
        local: LocalWorker,
        vocab_size: int,
        timeout_s: float,
        checksum: bool,
    ) -> None:
        self._scheduler = scheduler
        self._accounting = accounting
        self._coordinator = coordinator
        self._local = local
        self._vocab_size = vocab_size
        self._timeout_s = timeout_s
        self._checksum = checksum
        self._peers: dict[Address, PrefillPeer] = {}
        self._imports: dict[Room, _Import] = {}
        self._by_request: dict[Request, _Import] = {}  # until the request is delivered or ended
        self._queue: RequestQueue[_Import] = RequestQueue()  # the imports in QUEUED

    @property
    def is_idle(self) -> bool:
        return not self._by_request

    def submit(self, request: Request, handoff: Import) -> None:
        room, address = Room(handoff.room, request.attempt), handoff.bootstrap
        if room in self._imports:
            self._scheduler.abort(
                request, Failure(409, f"bootstrap_room {handoff.room} is in use; give each request its own")
            )
            return
        if address not in self._peers and len(self._peers) >= MAX_PEERS:
            self._scheduler.abort(
                request, Failure(503, f"the decode worker has reached its limit of {MAX_PEERS} peers")
            )
            return
        now, checksum = self._local.clock(), self._checksum or handoff.checksum
        entry = _Import(room, request, self._peer_at(address), now, checksum, handoff.boot_id, changed_at=now)
        if entry.has_boot_id_mismatch:
            entry.peer.check_if_exited()
        self._imports[room] = self._by_request[request] = entry
        self._scheduler.stages.enter(request, "admission")
        self._queue.add(entry, request.priority, is_retried=request.attempt > 0)

    def refuse(self, handoff: Import, failure: Failure) -> None:
        placeholder = Request("", [0], Sampling(1))
        self._scheduler.abort(placeholder)  # so that it produces no event for a client
        self.submit(placeholder, handoff)
        self.cancel(placeholder, failure)

    def cancel(self, request: Request, failure: Failure | None) -> None:
        if entry := self._by_request.get(request):
            self._fire(entry, Event.FAIL, failure)

    def admit(self) -> None:
        """Reserves pages for queued imports in order. It skips those that wait for their peer or grammar.

        A worker that both imports and exports could deadlock with a peer, if each filled its pool with
        reservations that wait for the other's prefill. Two rules prevent that while an export is open here.
        First, an import that arrived after the oldest export must leave enough pages for that export. Second,
        an import that does not fit does not block the scheduler's queue.

        The first rule stops applying to an import that has waited for the time-out, because the peer may be
        delaying its own import by the same rule.
        """
        self._scheduler.set_blocked_import(None)
        if not self._queue:
            return
        suspended = self._accounting.suspended_peers()
        if any(suspended.values()):
            self._fail_suspended(suspended)

        admission = Admission(self._scheduler, self._accounting.reservations)
        export, cutoff = self._accounting.oldest_export(), self._local.clock() - self._timeout_s

        def is_ready(entry: _Import) -> bool:
            request = entry.request
            yields_to_export = export and export.serial < request.serial and entry.changed_at > cutoff
            if yields_to_export and not admission.leaves_room_for_any_request(request):
                return False
            is_paired = entry.peer.is_paired and not entry.has_boot_id_mismatch
            return is_paired and entry.peer not in suspended and not request.awaits_mask

        while entry := self._queue.first(is_ready):
            cached_pages = admission.reserve(entry.request)
            if cached_pages is None:
                self._scheduler.set_blocked_import(None if export else entry.request)
                return
            self._queue.mark_admitted(entry)
            self._reserve(entry, cached_pages)

    def tick(self) -> None:
        now, rooms_by_peer = self._local.clock(), defaultdict(list)
        for entry in list(self._imports.values()):
            if entry.pages and entry.peer.is_fenced():
                self._fire(entry, Event.FENCED)
            if now - entry.heard_at > self._timeout_s:
                reason = (
                    f"no heartbeat from the prefill worker has listed the request for {self._timeout_s:g} s"
                )
                self._fire(entry, Event.FAIL, Failure(504, reason))
            if entry.state is not State.QUEUED:  # a queued import has no message to resend
                self._fire(entry, Event.TICK)
            if entry.request in self._by_request:
                rooms_by_peer[entry.peer].append(entry.room)
        self._accounting.fail_oversized(self, "decode", (entry.request for entry in self._queue))
        in_use = {entry.peer for entry in self._imports.values()}
        for peer in list(self._peers.values()):
            if peer in in_use or now - peer.heard_at <= self._timeout_s:
                peer.send_hello(rooms_by_peer[peer])
            else:
                self._peers.pop(peer.bootstrap).close()

    def owned_pages(self) -> Iterator[int]:
        return chain.from_iterable(entry.pages for entry in self._imports.values())

    def _fail_suspended(self, overdue_pages: dict[Hashable, int]) -> None:
        for entry in list(self._queue):
            if pages := overdue_pages.get(entry.peer):
                problem = f"KV transfer from the prefill worker at {entry.peer.bootstrap} is suspended"
                self._fire(entry, Event.FAIL, quarantine_failure(problem, pages, "decode"))

    def _reserve(self, entry: _Import, cached_pages: int) -> None:
        """Takes over the request's new pages, and opens them to the prefill worker's writes.

        `Reserve` is sent once every rank has allowed the writes. It lists only the pages that are not cached
        here.
        """
        request, allocator = entry.request, self._scheduler.allocator
        missing = allocator.missing_pages(request, cached_pages)
        slots = [Slots(group, *pages) for group, pages in enumerate(missing)]
        entry.pages = allocator.detach_pages(request)
        ticket, digest = secrets.randbits(63), prompt_hash(request.tokens, request.hash_seed, request.images)
        entry.reserve = Reserve(entry.room, digest, ticket, slots, entry.checksum, request.adapter)
        self._scheduler.stages.enter(request, "receive")
        self._fire(entry, Event.ADMITTED)
        self._coordinator.allow(ticket, entry.reserve.pages, partial(self._on_writes_allowed, entry))
        allocator.prefix_lookup.hash_pages(request)  # hashing now keeps that work out of the TTFT

    def _on_writes_allowed(self, entry: _Import, _: CommandResult) -> None:
        entry.writes_allowed = True
        self._fire(entry, Event.TICK)

    def _receive(self, peer: PrefillPeer, body: Body) -> None:
        """Handles a control message from a prefill worker."""
        if isinstance(body, Heartbeat):
            for room in body.rooms:
                if (entry := self._imports.get(room)) and entry.peer is peer:
                    entry.heard_at = self._local.clock()
        elif isinstance(body, Accepted | Done | Abort | Closed):
            entry = self._imports.get(body.room)
            if entry is not None and entry.peer is peer:
                self._on_room_message(entry, body)
            elif isinstance(body, Done):  # the import has ended, but the peer missed the `Closed`
                peer.send(Closed(body.room))

    def _on_room_message(self, entry: _Import, body: Accepted | Done | Abort | Closed) -> None:
        match body:
            case Accepted():
                self._fire(entry, Event.ACCEPTED)
            case Abort():
                self._fire(entry, Event.ABORT, body.failure)
            case Closed():
                self._fire(entry, Event.CLOSED, body.failure)
            case Done() if entry.reserve is not None and body.ticket == entry.reserve.ticket:
                state_bytes = self._scheduler.config.draft_state_bytes
                if reason := _validate_done(body, entry.request, self._vocab_size, state_bytes):
                    self._fire(entry, Event.FAIL, Failure(502, reason))
                entry.done = body
                self._fire(entry, Event.DONE)

    def _peer_at(self, address: Address) -> PrefillPeer:
        if address not in self._peers:
            self._peers[address] = PrefillPeer(address, self._local, self._receive, self._on_peer_lost)
        return self._peers[address]

    def _on_peer_lost(self, peer: PrefillPeer, reason: str) -> None:
        del self._peers[peer.bootstrap]
        for entry in [entry for entry in self._by_request.values() if entry.peer is peer]:
            if entry.has_boot_id_mismatch:  # it is still queued, and can move to the new process
                entry.peer, entry.boot_id = self._peer_at(peer.bootstrap), None
            else:
                self._fire(entry, Event.FAIL, Failure(503, reason))

    def _fire(self, entry: _Import, event: Event, failure: Failure | None = None) -> None:
        """Applies an event to the state machine, and runs the actions of the transition."""
        before = entry.state
        entry.state, actions = step(before, event)
        if entry.state is not before:
            log.debug("room %d: %s", entry.room.number, entry.state.name)
            entry.changed_at = self._local.clock()
            self._queue.remove(entry)
            if entry.state is State.ENDED:
                del self._imports[entry.room]
            if entry.state in _RESERVED_STATES:
                self._accounting.reservations[entry.request] = len(entry.pages)
            else:
                self._accounting.reservations.pop(entry.request, None)
            quarantined = entry.pages if entry.state is State.QUARANTINED else ()
            self._accounting.set_quarantined(entry, len(quarantined))
        if failure is not None and Action.END_REQUEST in actions:
            entry.failure = failure
            self._accounting.record_failure(entry.room.number, entry.request.rid, failure)
        for action in actions:
            self._run_action(entry, action)

    def _run_action(self, entry: _Import, action: Action) -> None:
        match action:
            case Action.CHECK:
                self._verify_checksums(entry)
            case Action.DELIVER:
                self._deliver(entry)
            case Action.END_REQUEST:
                del self._by_request[entry.request]
                self._scheduler.abort(entry.request, entry.failure or CANCELLED)
            case Action.REVOKE:
                assert entry.reserve is not None
                if self._coordinator.revoke(entry.reserve.ticket):
                    self._fire(entry, Event.FENCED)
            case Action.FREE:
                self._scheduler.pool.release(entry.pages)
                entry.pages = []
            case Action.SEND_RESERVE if entry.writes_allowed:
                assert entry.reserve is not None
                entry.peer.send(entry.reserve)
            case Action.SEND_ABORT:
                entry.peer.send(Abort(entry.room, entry.failure))
            case Action.SEND_CLOSED:
                entry.peer.send(Closed(entry.room))

    def _verify_checksums(self, entry: _Import) -> None:
        """Fires CHECKED, after comparing checksums if either worker asked for them."""
        assert entry.reserve is not None and entry.done is not None
        slots, sent = entry.reserve.slots, entry.done.checksums

        def compare(result: CommandResult) -> None:
            landed = in_rank_order(result.checksums, self._coordinator.size)
            if landed == sent:
                self._fire(entry, Event.CHECKED)
            else:
                reason = f"KV pages were damaged on the way: the checksums were {sent}, and are {landed}"
                self._fire(entry, Event.FAIL, Failure(502, reason))

        if sent is None and not entry.checksum:
            self._fire(entry, Event.CHECKED)
        else:
            self._coordinator.checksum(slots, compare)

    def _deliver(self, entry: _Import) -> None:
        request, reserve, done = entry.request, entry.reserve, entry.done
        assert reserve is not None and done is not None
        del self._by_request[request]
        entry.pages = []
        self._scheduler.stats.kv_transfer_bytes_total += self._coordinator.received_bytes(reserve.slots)
        result = PrefillResult(
            done.first_tokens, done.logprobs, done.prompt_logprobs, done.cached_tokens, done.draft_state
        )
        request.draft_state = result.draft_state
        self._scheduler.add_prefilled(request, result)
