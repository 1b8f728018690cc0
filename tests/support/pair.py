"""The real exporter, importer, shards and schedulers, on a virtual clock and a network that a test steers."""

import itertools
from collections import deque
from functools import partial
from types import SimpleNamespace

import msgspec

from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import Export, Import, Sampling, encode
from twostroke.decode.importer import Importer
from twostroke.decode.peer import LocalWorker
from twostroke.deploy.simulator.model import IDENTITY, VOCAB_SIZE, stand_in_specs
from twostroke.engine.event_loop import TICK_S
from twostroke.engine.handoff_accounting import HandoffAccounting
from twostroke.engine.request import Request
from twostroke.prefill.exporter import Exporter
from twostroke.prefill.peers import DecodePeers
from twostroke.transfer.bootstrap import Route
from twostroke.transfer.protocol import Body, Endpoint, Target, Witness
from twostroke.transfer.transports.interface import REVOKED, WriteResult

from .simulation.model import expected_tokens
from .simulation.ranks import RankPools, create_coordinator
from .stand_ins import StandInConstraint, stand_in_engine

TIMEOUT_S = 10.0
PROMPT = list(range(30))  # eight pages, the last one partly full
SIZES = [(1, 2), (2, 1), (2, 2), (4, 2), (1, 4), (4, 1), (4, 4)]  # ranks of each side, for two KV heads
# Those, and each side's stages, for three layers.
STAGED = [((2, 2), (2, 1)), ((1, 3), (1, 3)), ((4, 3), (2, 3)), ((3, 8), (3, 2)), ((8, 4), (2, 2))]


def over_the_wire(message, kind):
    return msgspec.msgpack.decode(encode(message), type=kind)


class Side:
    """One worker's engine and ranks. What ranks send each other waits in order until `relay`."""

    def __init__(self, name, engine, size, stages, transport_of, clock):
        self.engine, self.scheduler, self.executor = engine, engine.scheduler, engine.executor
        self.accounting = HandoffAccounting(self.scheduler, clock, TIMEOUT_S)
        self.pools = RankPools(self.executor, size, stages)
        self.witnesses = [Witness(Address("::1", 2), f"{name} {rank}") for rank in range(size)]
        self._queued = deque()
        transports = list(map(transport_of, range(size)))
        self.shards = create_coordinator(self.pools, transports, self._queued.append)

    def relay(self):
        while self._queued:
            self._queued.popleft()()


class Pair:
    """Stands in for the dialer, the connection and the transports all at once."""

    def __init__(
        self,
        revocable=False,
        decode_pages=64,
        decode_identity=IDENTITY,
        sizes=(1, 1),
        stages=(1, 1),
        checksums=(False, False),
        **decode_limits,
    ):
        self.now = 0.0
        self.messages = []  # (body, delivery) in flight, in both directions
        self.writes = []  # calls that make a write land and settle
        self.mask_jobs = []  # calls that make a grammar's next mask ready
        self.masks_come = True
        self.passes = lambda body: True  # False drops a message
        self.writes_land = True
        self.prefill_frozen = self.decode_frozen = False
        self.ended = set()  # the boot ids of processes that are known to have ended
        self.forgotten = 0  # channels
        self._revocable, self._tickets = revocable, set()
        self._rooms, self._next_tick, self._lookups = itertools.count(1), 0.0, []
        self._to_decode = None
        clock = lambda: self.now  # noqa: E731
        groups = decode_limits.get("kv_specs", stand_in_specs())
        engine = stand_in_engine(64, clock, kv_specs=groups)
        self.prefill = Side("prefill", engine, sizes[0], stages[0], self._transport, clock)
        engine = stand_in_engine(decode_pages, clock, **decode_limits)
        self.decode = Side("decode", engine, sizes[1], stages[1], self._transport, clock)
        self.route = Route("prefill 0", IDENTITY, "::1", 1, witnesses=self.prefill.witnesses[1:])
        peers = DecodePeers(IDENTITY, self.prefill.shards, self, self._send_to_decode, clock, TIMEOUT_S)
        self.exporter = Exporter(
            self.prefill.scheduler,
            self.prefill.accounting,
            self.prefill.shards,
            peers,
            clock,
            TIMEOUT_S,
            checksums[0],
        )
        page_bytes = self.decode.pools.page_bytes
        targets = [
            Target(
                Endpoint(engine.scheduler.pool.capacity * page_bytes[rank], details=bytes([rank])), witness
            )
            for rank, witness in enumerate(self.decode.witnesses)
        ]
        local = LocalWorker(decode_identity, targets, stages[1], self, clock)
        self.importer = Importer(
            self.decode.scheduler,
            self.decode.accounting,
            self.decode.shards,
            local,
            VOCAB_SIZE,
            TIMEOUT_S,
            checksums[1],
        )

    def submit_decode(self, prompt, count=5, room=None, boot_id=None, **wishes):
        request = self._request(room or next(self._rooms), prompt, Sampling(count, **wishes))
        self.importer.submit(request, Import(int(request.request_id), Address("::1", 1), boot_id=boot_id))
        return request

    def submit_prefill(self, prompt, room, **wishes):
        request = self._request(room, prompt, Sampling(1, **wishes))
        self.exporter.submit(request, Export(int(room)))
        return request

    def submit(self, prompt, count=5, **wishes):
        """Returns the request as decode has it, and as prefill has it."""
        request = self.submit_decode(prompt, count, **wishes)
        return request, self.submit_prefill(prompt, request.request_id, **wishes)

    def _request(self, room, prompt, sampling):
        constraint = StandInConstraint(self.mask_jobs) if sampling.grammar else None
        return Request(str(room), list(prompt), sampling, constraint=constraint)

    def events_of(self, request):
        outboxes = self.decode.scheduler.outbox + self.prefill.scheduler.outbox
        return [event for owner, event in outboxes if owner.samples is request.samples]

    def cancel_on_decode(self, request):
        self.decode.scheduler.abort(request)
        self.importer.cancel(request, None)

    def cancel_on_prefill(self, request):
        self.prefill.scheduler.abort(request)
        self.exporter.cancel(request, None)

    def failure_of(self, request):
        return next((event.failure for event in self.events_of(request) if event.failure), None)

    def run(self, duration_s):
        for _ in range(round(duration_s / 0.05)):
            self.now += 0.05
            lookups, self._lookups = self._lookups, []
            for finish in lookups:
                finish()
            messages, self.messages = self.messages, []
            for body, deliver in messages:
                if self.passes(body) and not self.prefill_frozen and not self.decode_frozen:
                    deliver(over_the_wire(body, Body))
            while self.writes and self.writes_land:
                self.writes.pop(0)()
            while self.mask_jobs and self.masks_come:
                self.mask_jobs.pop()()
            if ticks := self.now >= self._next_tick:
                self._next_tick = self.now + TICK_S
            if not self.decode_frozen:
                self._turn(self.decode, self.importer, ticks)
            if not self.prefill_frozen:
                self._turn(self.prefill, self.exporter, ticks)

    @staticmethod
    def _turn(side, handoffs, ticks):
        if ticks:
            handoffs.tick()
        handoffs.admit()
        side.relay()  # a rank reads its commands before the step that was sent after them
        side.engine.turn()
        if side.scheduler.idle:
            side.scheduler.pool.audit(handoffs.owned_pages())

    @property
    def held(self):
        return self.prefill.scheduler.pool.held, self.decode.scheduler.pool.held

    def look_up(self, address, done):
        self._lookups.append(lambda: done(self.route))

    def has_exited(self, address, boot_id, done):
        self._lookups.append(lambda: done(boot_id in self.ended))

    def resolve_targets(self, targets, done):
        self._lookups.append(lambda: done(targets))

    def connect(self, route, receive):
        self._to_decode = receive
        return self

    def send(self, body):
        self.messages.append((body, partial(self.exporter.receive, "decode")))

    def close(self):
        pass

    def _send_to_decode(self, peer, body):
        self.messages.append((body, self._to_decode))
        return True

    def write(self, source, target, ticket, ranges, report):
        """From one rank to another."""

        def land():
            if self._revocable and (target, ticket) not in self._tickets:
                return report(WriteResult(REVOKED))
            for each in ranges:
                self.decode.pools.write(
                    target, each.target, self.prefill.pools.read(source, each.source, each.size)
                )
            return report(WriteResult())

        land.report = report
        self.writes.append(land)

    def _transport(self, rank):
        def revoke(ticket):
            self._tickets.discard((rank, ticket))
            return self._revocable

        def forget():
            self.forgotten += 1
            while self.writes:
                self.writes.pop().report(WriteResult("the peer has ended"))

        return SimpleNamespace(
            open=lambda endpoint: SimpleNamespace(
                write=lambda *rest: self.write(rank, endpoint.details[0], *rest),
                close=self.close,
                forget=forget,
            ),
            allow=lambda ticket, extents: self._tickets.add((rank, ticket)),
            revoke=revoke,
        )


def is_right(request):
    prompt = request.tokens[: request.prompt_length]
    return request.finished and request.tokens[len(prompt) :] == expected_tokens(prompt, request.sampling)


def stalled_transfer(**options):
    pair = Pair(**options)
    pair.writes_land = False
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    assert pair.writes and pair.held == (8, 8)
    return pair, request
