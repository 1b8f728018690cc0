"""Runs the receiving state machines: reserves pages for each prompt, and guards them until a fence.

Whether what prefill has sampled answers the request that decode was given.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from ..common.net.address import Address
from ..common.page_hashes import prompt_hash
from ..common.protocol.engine import Failure, Import, Sampling
from ..engine.handoff import PrefillResult, SchedulerInterface
from ..engine.handoff_accounting import HandoffAccounting, quarantine_failure
from ..engine.request import Request
from ..engine.request_queue import RequestQueue
from ..transfer.protocol import (
    CANCELLED,
    Abort,
    Accepted,
    Body,
    Closed,
    Done,
    Heartbeat,
    Reserve,
    Room,
    Slots,
    record_failure,
)
from ..transfer.rank_coordinator import CommandResult, RankCoordinator, in_rank_order
from ..transfer.receiver_states import Action, Event, State, step
from .admission import Admission
from .peer import LocalWorker, PrefillPeer


def misfit(done: Done, request: Request, vocab_size: int) -> str | None:
    """The two sides get their requests separately, so nothing else shows that they differ."""
    samples, scoring = request.sampling.samples, request.sampling.scoring
    counts = {
        "first tokens": (len(done.first_tokens), samples),
        "logprobs of first tokens": (len(done.logprobs), samples if scoring else 0),
        "prompt logprobs": (len(done.prompt_logprobs), request.prompt_length - request.next_scored),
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


log = logging.getLogger(__name__)

MAX_PEERS = 512
_RESERVED_STATES = (State.RESERVING, State.RECEIVING, State.CHECKING)


@dataclass(eq=False)
class _Import:
    room: Room
    request: Request
    link: PrefillPeer
    heard_at: float
    checksum: bool
    boot_id: str | None  # of the peer, if the router has named it
    state: State = State.QUEUED
    changed_at: float = 0.0  # when it entered the state
    pages: list[int] = field(default_factory=list)  # owned here, not by the request, until they are delivered
    reserve: Reserve | None = None
    allowed: bool = False  # every rank takes the reservation's writes
    done: Done | None = None
    failure: Failure | None = None

    @property
    def has_wrong_link(self) -> bool:
        """The peer has been restarted, and either the link or the router does not know that yet."""
        return self.link.is_to_another_life(self.boot_id)

    @property
    def peer(self) -> PrefillPeer:
        return self.link

    def is_overdue(self, cutoff: float) -> bool:
        return (self.link.is_silent or self.changed_at < cutoff) and not self.link.all_ranks_ended


class Importer:
    def __init__(
        self,
        scheduler: SchedulerInterface,
        accounting: HandoffAccounting,
        shards: RankCoordinator,
        local: LocalWorker,
        vocab_size: int,
        timeout_s: float,
        checksum: bool,
    ) -> None:
        self._scheduler = scheduler
        self._accounting = accounting
        self._shards = shards
        self._local = local
        self._page_bytes = shards.page_bytes
        self._vocab_size = vocab_size
        self._timeout_s = timeout_s
        self._checksum = checksum
        self._peers: dict[Address, PrefillPeer] = {}
        self._imports: dict[Room, _Import] = {}
        self._by_request: dict[Request, _Import] = {}  # until the request is delivered or ended
        self._queue: RequestQueue[_Import] = RequestQueue()  # the queued ones

    @property
    def is_idle(self) -> bool:
        return not self._by_request

    def submit(self, request: Request, handoff: Import) -> None:
        room, address = Room(handoff.room, request.attempt), handoff.bootstrap
        if room in self._imports:
            self._scheduler.abort(request, Failure(409, f"the room {handoff.room} is in use"))
            return
        if address not in self._peers and len(self._peers) >= MAX_PEERS:
            self._scheduler.abort(request, Failure(503, f"this worker has its limit of {MAX_PEERS} peers"))
            return
        now, checksum = self._local.clock(), self._checksum or handoff.checksum
        entry = _Import(room, request, self._link_to(address), now, checksum, handoff.boot_id, changed_at=now)
        if entry.has_wrong_link:
            entry.link.ask_if_ended()
        self._imports[room] = self._by_request[request] = entry
        self._scheduler.stages.enter(request, "admission")
        self._queue.add(entry, request.priority, is_retried=request.attempt > 0)

    def refuse(self, handoff: Import, failure: Failure) -> None:
        stand_in = Request("", [0], Sampling(1))
        self._scheduler.abort(stand_in)  # so that it has no client to tell
        self.submit(stand_in, handoff)
        self.cancel(stand_in, failure)

    def cancel(self, request: Request, failure: Failure | None) -> None:
        if entry := self._by_request.get(request):
            self._fire(entry, Event.FAIL, failure)

    def admit(self) -> None:
        """One that waits for its peer or its grammar holds up no other.

        An export here may be what a reservation elsewhere waits for. So no import that came after it takes
        the pages that it needs, and none keeps it from its turn. That ends with the time-out, since the
        export's own import may be held back in the same way.
        """
        self._scheduler.set_blocked_import(None)
        if not self._queue:
            return
        suspended = self._accounting.suspended_peers()
        for entry in list(self._queue) if any(suspended.values()) else ():
            if pages := suspended.get(entry.link):
                problem = f"the pair with the prefill worker at {entry.link.bootstrap} is suspended"
                self._fire(entry, Event.FAIL, quarantine_failure(problem, pages, "decode"))

        admission = Admission(self._scheduler, self._accounting.reservations)
        export, long_ago = self._accounting.oldest_export(), self._local.clock() - self._timeout_s

        def is_ready(entry: _Import) -> bool:
            request = entry.request
            gives_way = export and export.serial < request.serial and entry.changed_at > long_ago
            if gives_way and not admission.leaves_a_context(request):
                return False
            is_linked = entry.link.up and not entry.has_wrong_link
            return is_linked and entry.link not in suspended and not request.awaits_mask

        while entry := self._queue.first(is_ready):
            cached_pages = admission.reserve(entry.request)
            if cached_pages is None:
                self._scheduler.set_blocked_import(None if export else entry.request)
                return
            self._queue.serve(entry)
            self._reserve(entry, cached_pages)

    def tick(self) -> None:
        now, waiting = self._local.clock(), defaultdict(list)
        for entry in list(self._imports.values()):
            if entry.pages and entry.link.is_fenced():
                self._fire(entry, Event.FENCED)
            if now - entry.heard_at > self._timeout_s:
                reason = f"no word of the request from the prefill worker for {self._timeout_s:g} s"
                self._fire(entry, Event.FAIL, Failure(504, reason))
            if entry.state is not State.QUEUED:  # a full queue is thousands of those, which repeat nothing
                self._fire(entry, Event.TICK)
            if entry.request in self._by_request:
                waiting[entry.link].append(entry.room)
        self._accounting.fail_oversized(self, "decode", (entry.request for entry in self._queue))
        in_use = {entry.link for entry in self._imports.values()}
        for link in list(self._peers.values()):
            if link in in_use or now - link.heard_at <= self._timeout_s:
                link.beat(waiting[link])
            else:
                self._peers.pop(link.bootstrap).close()

    def owned_pages(self) -> Iterator[int]:
        return chain.from_iterable(entry.pages for entry in self._imports.values())

    def _reserve(self, entry: _Import, cached_pages: int) -> None:
        request, allocator = entry.request, self._scheduler.allocator
        slots = [
            Slots(group, *each) for group, each in enumerate(allocator.missing_pages(request, cached_pages))
        ]
        entry.pages = allocator.detach_pages(request)
        ticket, name = secrets.randbits(63), prompt_hash(request.tokens, request.hash_seed)
        entry.reserve = Reserve(entry.room, name, ticket, slots, entry.checksum, request.adapter)
        self._scheduler.stages.enter(request, "receive")
        self._fire(entry, Event.ADMITTED)
        self._shards.allow(ticket, entry.reserve.pages, partial(self._allowed, entry))
        allocator.prefix_lookup.hash_pages(request)  # while prefill computes, not when its answer is awaited

    def _allowed(self, entry: _Import, _: CommandResult) -> None:
        entry.allowed = True
        self._fire(entry, Event.TICK)

    def _receive(self, link: PrefillPeer, body: Body) -> None:
        if isinstance(body, Heartbeat):
            for room in body.rooms:
                if (entry := self._imports.get(room)) and entry.link is link:
                    entry.heard_at = self._local.clock()
        elif isinstance(body, Accepted | Done | Abort | Closed):
            entry = self._imports.get(body.room)
            if entry is not None and entry.link is link:
                self._answer(entry, body)
            elif isinstance(body, Done):  # it has ended here, and our acknowledgement was lost
                link.send(Closed(body.room))

    def _answer(self, entry: _Import, body: Accepted | Done | Abort | Closed) -> None:
        match body:
            case Accepted():
                self._fire(entry, Event.ACCEPTED)
            case Abort():
                self._fire(entry, Event.ABORT, body.failure)
            case Closed():
                self._fire(entry, Event.CLOSED, body.failure)
            case Done() if entry.reserve is not None and body.ticket == entry.reserve.ticket:
                if reason := misfit(body, entry.request, self._vocab_size):
                    self._fire(entry, Event.FAIL, Failure(502, reason))
                entry.done = body
                self._fire(entry, Event.DONE)

    def _link_to(self, address: Address) -> PrefillPeer:
        if address not in self._peers:
            self._peers[address] = PrefillPeer(address, self._local, self._receive, self._link_ended)
        return self._peers[address]

    def _link_ended(self, link: PrefillPeer, reason: str) -> None:
        del self._peers[link.bootstrap]
        for entry in [entry for entry in self._by_request.values() if entry.link is link]:
            if entry.has_wrong_link:  # so it is still queued
                entry.link, entry.boot_id = self._link_to(link.bootstrap), None
            else:
                self._fire(entry, Event.FAIL, Failure(503, reason))

    def _fire(self, entry: _Import, event: Event, failure: Failure | None = None) -> None:
        before, stats = entry.state, self._scheduler.stats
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
            self._accounting.set_quarantined(
                entry, len(entry.pages) if entry.state is State.QUARANTINED else 0
            )
        if failure is not None and Action.END_REQUEST in actions:
            entry.failure = failure
            record_failure(stats, entry.room, entry.request.rid, failure)
        for action in actions:
            self._act(entry, action)

    def _act(self, entry: _Import, action: Action) -> None:
        match action:
            case Action.CHECK:
                self._check(entry)
            case Action.DELIVER:
                self._deliver(entry)
            case Action.END_REQUEST:
                del self._by_request[entry.request]
                self._scheduler.abort(entry.request, entry.failure or CANCELLED)
            case Action.REVOKE:
                assert entry.reserve is not None
                if self._shards.revoke(entry.reserve.ticket):
                    self._fire(entry, Event.FENCED)
            case Action.FREE:
                self._scheduler.pool.release(entry.pages)
                entry.pages = []
            case Action.SEND_RESERVE if entry.allowed:
                assert entry.reserve is not None
                entry.link.send(entry.reserve)
            case Action.SEND_ABORT:
                entry.link.send(Abort(entry.room, entry.failure))
            case Action.SEND_CLOSED:
                entry.link.send(Closed(entry.room))

    def _check(self, entry: _Import) -> None:
        assert entry.reserve is not None and entry.done is not None
        slots, sent = entry.reserve.slots, entry.done.checksums

        def compare(tally: CommandResult) -> None:
            landed = in_rank_order(tally.checksums, self._shards.size)
            if landed == sent:
                self._fire(entry, Event.CHECKED)
            else:
                reason = f"KV pages were damaged on the way: the checksums were {sent}, and are {landed}"
                self._fire(entry, Event.FAIL, Failure(502, reason))

        if sent is None and not entry.checksum:
            self._fire(entry, Event.CHECKED)
        else:
            self._shards.checksum(slots, compare)

    def _deliver(self, entry: _Import) -> None:
        request, reserve, done = entry.request, entry.reserve, entry.done
        assert reserve is not None and done is not None
        del self._by_request[request]
        entry.pages = []
        self._scheduler.stats.kv_transfer_bytes_total += len(reserve.pages) * self._page_bytes
        result = PrefillResult(done.first_tokens, done.logprobs, done.prompt_logprobs, done.cached_tokens)
        self._scheduler.add_prefilled(request, result)
