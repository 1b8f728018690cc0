"""The real exporter, importer and schedulers, on a virtual clock and over a network that a test steers."""

import itertools
from functools import partial

import msgspec

from twostroke.common.address import Address
from twostroke.common.kv_layout import Fingerprint, KvLayout
from twostroke.common.messages import Export, Import, Sampling, encode
from twostroke.decode.importer import Importer
from twostroke.decode.link import Local
from twostroke.engine.loop import TICK_S
from twostroke.engine.request import Request
from twostroke.prefill.exporter import Exporter
from twostroke.prefill.peers import Peers
from twostroke.transfer.bootstrap import Route
from twostroke.transfer.messages import Body, Endpoint, Identity
from twostroke.transfer.transports.interface import REVOKED, Outcome

from .stand_ins import PAGE_SIZE, VOCAB_SIZE, stand_in_engine

LAYOUT = KvLayout(1, 1, PAGE_SIZE, 1, "float32")
IDENTITY = Identity((1,), "stand-in", Fingerprint("config", "weights", LAYOUT))
TIMEOUT_S = 10.0
_decode_body = msgspec.msgpack.Decoder(Body).decode


class Pair:
    """Stands in for the dialer, the connection, the channel and the target all at once."""

    def __init__(self, revocable=False, decode_pages=64, decode_identity=IDENTITY, **decode_limits):
        self.now = 0.0
        self.messages = []  # (body, delivery) in flight, in both directions
        self.writes = []  # calls that make a write land and settle
        self.passes = lambda body: True  # False drops a message
        self.writes_land = True
        self.prefill_frozen = False
        self.route = Route("first life", IDENTITY, "::1", 1)  # what a look-up finds
        self.endpoint = Endpoint(decode_pages * LAYOUT.page_bytes)
        self._revocable, self._tickets = revocable, set()
        self._rooms, self._next_tick, self._lookups = itertools.count(1), 0.0, []
        self._to_decode = None
        clock = lambda: self.now  # noqa: E731
        self.prefill, self.decode = (
            stand_in_engine(64, clock),
            stand_in_engine(decode_pages, clock, **decode_limits),
        )
        peers = Peers(IDENTITY, lambda _: self, self._send_to_decode, clock, TIMEOUT_S)
        self.exporter = Exporter(self.prefill.scheduler, LAYOUT, peers, lambda call: call(), clock, TIMEOUT_S)
        local = Local(decode_identity, self.endpoint, self, clock)
        self.importer = Importer(self.decode.scheduler, self, local, VOCAB_SIZE, TIMEOUT_S)

    def submit_decode(self, prompt, count=5, room=None):
        request = Request(str(room or next(self._rooms)), list(prompt), Sampling(count))
        self.importer.submit(request, Import(int(request.request_id), Address("::1", 1)))
        return request

    def submit_prefill(self, prompt, room):
        request = Request(str(room), list(prompt), Sampling(1))
        self.exporter.submit(request, Export(int(room)))
        return request

    def submit(self, prompt, count=5):
        """Returns the request as decode has it, and as prefill has it."""
        request = self.submit_decode(prompt, count)
        return request, self.submit_prefill(prompt, request.request_id)

    def cancel_on_decode(self, request):
        self.decode.scheduler.abort(request)
        self.importer.cancel(request, None)

    def cancel_on_prefill(self, request):
        self.prefill.scheduler.abort(request)
        self.exporter.cancel(request, None)

    def failure_of(self, request):
        outboxes = self.decode.scheduler.outbox + self.prefill.scheduler.outbox
        return next((event.failure for owner, event in outboxes if owner is request and event.failure), None)

    def run(self, duration_s):
        for _ in range(round(duration_s / 0.05)):
            self.now += 0.05
            lookups, self._lookups = self._lookups, []
            for done in lookups:
                done(self.route)
            messages, self.messages = self.messages, []
            for body, deliver in messages:
                if self.passes(body) and not self.prefill_frozen:
                    deliver(_decode_body(encode(body)))
            while self.writes and self.writes_land:
                self.writes.pop(0)()
            if ticks := self.now >= self._next_tick:
                self._next_tick = self.now + TICK_S
            for engine, side in ((self.decode, self.importer), (self.prefill, self.exporter))[
                : 1 if self.prefill_frozen else 2
            ]:
                if ticks:
                    side.tick()
                side.admit()
                engine.turn()
                if engine.scheduler.idle:
                    engine.scheduler.pool.audit(side.owned_pages())

    @property
    def held(self):
        return self.prefill.scheduler.pool.held, self.decode.scheduler.pool.held

    def look_up(self, address, done):
        self._lookups.append(done)

    def connect(self, route, receive):
        self._to_decode = receive
        return self

    def send(self, body):
        self.messages.append((body, partial(self.exporter.receive, "decode")))

    def _send_to_decode(self, peer, body):
        self.messages.append((body, self._to_decode))
        return True

    def write(self, ticket, ranges, settled):
        def land():
            if self._revocable and ticket not in self._tickets:
                return settled(Outcome(REVOKED))
            for source, target, size in ranges:
                for offset in range(0, size, LAYOUT.page_bytes):
                    page = self.prefill.lane.memory[(source + offset) // LAYOUT.page_bytes]
                    self.decode.lane.memory[(target + offset) // LAYOUT.page_bytes][:] = page
            return settled(Outcome())

        self.writes.append(land)

    def close(self):
        pass

    def allow(self, ticket, extents):
        self._tickets.add(ticket)

    def revoke(self, ticket):
        self._tickets.discard(ticket)
        return self._revocable
