"""A prefill worker and a decode worker in one process, with a virtual clock and a scripted network.

The exporter, the importer, the rank agents and the schedulers are real. The model is simulated. Its tokens
depend on the contents of its KV pages, so a wrong page gives a wrong token.
"""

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

from ..simulation.model import expected_tokens
from ..simulation.ranks import RankPools, create_coordinator
from .simulated_engine import ManualConstraint, simulated_engine

TIMEOUT_S = 10.0
PROMPT = list(range(30))  # eight pages, the last one partly full
# (prefill ranks, decode ranks), for 2 KV heads.
SIZES = [(1, 2), (2, 1), (2, 2), (4, 2), (1, 4), (4, 1), (4, 4)]
# ((prefill ranks, decode ranks), (prefill stages, decode stages)), for a model of three layers.
PIPELINED = [((2, 2), (2, 1)), ((1, 3), (1, 3)), ((4, 3), (2, 3)), ((3, 8), (3, 2)), ((8, 4), (2, 2))]


class Worker:
    """One worker's engine and ranks. Messages between its ranks wait until `deliver_rank_messages`."""

    def __init__(self, name, engine, pools, create_transport, clock):
        self.engine, self.scheduler, self.executor = engine, engine.scheduler, engine.executor
        self.pools, size = pools, pools.size
        self.witnesses = [Witness(Address("::1", 2), f"{name} {rank}") for rank in range(size)]
        self.other_connectors = []  # those of other pairs that share this engine
        self._queued = deque()
        transports = list(map(create_transport, range(size)))
        self.coordinator = create_coordinator(self.pools, transports, self._queued.append)
        accounting = HandoffAccounting(self.scheduler, clock, TIMEOUT_S)
        self.connector_args = self.scheduler, accounting, self.coordinator

    def deliver_rank_messages(self):
        while self._queued:
            self._queued.popleft()()


class Pair:
    """The two workers. It also acts as their control client, their control connection and their transports.

    `sizes`, `stages` and `checksums` are (prefill, decode) pairs of rank counts, pipeline stages and checksum
    flags. `revocable` makes the transport able to revoke a ticket, as tcp can. A test injects faults through
    the public attributes, and then calls `run`.
    """

    identity, vocab_size = IDENTITY, VOCAB_SIZE

    def __init__(
        self,
        revocable=False,
        decode_pages=64,
        decode_identity=IDENTITY,
        sizes=(1, 1),
        stages=(1, 1),
        checksums=(False, False),
        **decode_config,
    ):
        self.now = 0.0
        self.messages = []  # (body, delivery) in flight, in both directions
        self.writes = []  # calls that make a write land and settle
        self.mask_jobs = []  # calls that make a grammar's next mask ready
        self.masks_ready = True
        self.delivers = lambda body: True  # a message for which it returns False is lost
        self.writes_land = True
        self.prefill_frozen = self.decode_frozen = False
        self.exited = set()  # the boot ids of the processes that have exited
        self.forgotten = 0  # the number of calls of `Channel.on_peer_exit`
        self._revocable, self._tickets = revocable, set()
        self._rooms, self._next_tick, self._lookups = itertools.count(1), 0.0, []
        self._to_decode = None
        clock = lambda: self.now  # noqa: E731
        specs = decode_config.get("kv_specs", stand_in_specs())
        self.prefill = self._create_worker("prefill", 64, sizes[0], stages[0], clock, {"kv_specs": specs})
        self.decode = self._create_worker("decode", decode_pages, sizes[1], stages[1], clock, decode_config)
        identity = self.identity
        self.route = Route("prefill 0", identity, "::1", 1, witnesses=self.prefill.witnesses[1:])
        peers = DecodePeers(identity, self.prefill.coordinator, self, self._send_to_decode, clock, TIMEOUT_S)
        self.exporter = Exporter(*self.prefill.connector_args, peers, clock, TIMEOUT_S, checksums[0])
        pool_bytes = [decode_pages * page_bytes for page_bytes in self.decode.pools.page_bytes]
        endpoints = [Endpoint(size, details=bytes([rank])) for rank, size in enumerate(pool_bytes)]
        targets = list(map(Target, endpoints, self.decode.witnesses))
        local = LocalWorker(decode_identity, targets, stages[1], self, clock)
        self.importer = Importer(*self.decode.connector_args, local, self.vocab_size, TIMEOUT_S, checksums[1])

    def _create_worker(self, name, pages, size, stages, clock, config):
        engine = simulated_engine(pages, clock, **config)
        return Worker(name, engine, RankPools(engine.executor, size, stages), self._transport, clock)

    def submit_decode(self, prompt, count=5, room=None, boot_id=None, **params):
        request = self._request(room or next(self._rooms), prompt, Sampling(count, **params))
        self.importer.submit(request, Import(int(request.request_id), Address("::1", 1), boot_id=boot_id))
        return request

    def submit_prefill(self, prompt, room, **params):
        request = self._request(room, prompt, Sampling(1, **params))
        self.exporter.submit(request, Export(int(room)))
        return request

    def submit(self, prompt, count=5, **params):
        """Submits a request to both workers. Returns the decode worker's request and the prefill worker's."""
        request = self.submit_decode(prompt, count, **params)
        return request, self.submit_prefill(prompt, request.request_id, **params)

    def _request(self, room, prompt, sampling):
        constraint = ManualConstraint(self.mask_jobs) if sampling.grammar else None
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
        """Advances the clock in steps of 50 ms.

        Each step delivers messages and writes, and runs both workers.
        """
        for _ in range(round(duration_s / 0.05)):
            self.now += 0.05
            lookups, self._lookups = self._lookups, []
            for finish in lookups:
                finish()
            messages, self.messages = self.messages, []
            for body, deliver in messages:
                if self.delivers(body) and not self.prefill_frozen and not self.decode_frozen:
                    deliver(msgspec.msgpack.decode(encode(body), type=Body))
            while self.writes and self.writes_land:
                self.writes.pop(0)()
            while self.mask_jobs and self.masks_ready:
                self.mask_jobs.pop()()
            if ticks := self.now >= self._next_tick:
                self._next_tick = self.now + TICK_S
            if not self.decode_frozen:
                self._run_worker(self.decode, self.importer, ticks)
            if not self.prefill_frozen:
                self._run_worker(self.prefill, self.exporter, ticks)

    @staticmethod
    def _run_worker(worker, connector, ticks):
        if ticks:
            connector.tick()
        connector.admit()
        worker.deliver_rank_messages()  # a rank reads commands before any later step
        worker.engine.advance()
        if worker.scheduler.idle:
            connectors = connector, *worker.other_connectors
            worker.scheduler.pool.audit(page for each in connectors for page in each.owned_pages())

    @property
    def held(self):
        """The number of pages in use on the prefill worker and on the decode worker."""
        return self.prefill.scheduler.pool.held, self.decode.scheduler.pool.held

    def look_up(self, address, done):
        self._lookups.append(lambda: done(self.route))

    def has_exited(self, address, boot_id, done):
        self._lookups.append(lambda: done(boot_id in self.exited))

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
        """Queues a write from one prefill rank to one decode rank."""

        def land():
            if self._revocable and (target, ticket) not in self._tickets:
                return report(WriteResult(REVOKED))
            for each in ranges:
                cells = self.prefill.pools.read(source, each.source, each.size)
                self.decode.pools.write(target, each.target, cells)
            return report(WriteResult())

        land.report = report
        self.writes.append(land)

    def _transport(self, rank):
        def revoke(ticket):
            self._tickets.discard((rank, ticket))
            return self._revocable

        def on_peer_exit():
            self.forgotten += 1
            while self.writes:
                self.writes.pop().report(WriteResult("the peer has exited"))

        return SimpleNamespace(
            open=lambda endpoint: SimpleNamespace(
                write=lambda *rest: self.write(rank, endpoint.details[0], *rest),
                close=self.close,
                on_peer_exit=on_peer_exit,
            ),
            allow=lambda ticket, extents: self._tickets.add((rank, ticket)),
            revoke=revoke,
        )


def is_correct(request):
    """Whether the request has finished with the tokens that a single worker would give."""
    prompt = request.tokens[: request.prompt_length]
    return request.finished and request.tokens[len(prompt) :] == expected_tokens(prompt, request.sampling)


def stalled_transfer(**options):
    """Returns a pair whose writes for `PROMPT` have started but do not land, and the decode request."""
    pair = Pair(**options)
    pair.writes_land = False
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    assert pair.writes and pair.held == (8, 8)
    return pair, request
