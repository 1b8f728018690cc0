"""Runs the router's dispatcher on a virtual clock, with the test playing the part of the workers."""

import heapq
import itertools
from random import Random
from types import SimpleNamespace

from twostroke.common.api.backend import ServedModel
from twostroke.common.config.router import RouterSettings
from twostroke.common.net.address import Address
from twostroke.common.net.http_client import Origin
from twostroke.common.protocol.engine import (
    EngineStats,
    Export,
    Failure,
    Sampling,
    Settle,
    Status,
    Submit,
    TokenEvent,
)
from twostroke.router.dispatch.dispatcher import Dispatcher
from twostroke.router.workers.worker import Boot, Worker

from ..servers.fake_engine import worker_info

NO_TOKENS = SimpleNamespace(vocab_size=0)  # dispatch does no text work
_ports = itertools.cycle(range(1, 2**16))


def worker(role, replica_of=None, **fields):
    info = worker_info(role, **fields)
    http = replica_of.http if replica_of else Origin(Address("127.0.0.1", next(_ports)))
    return Worker(role, http, boot=Boot(info, ServedModel.of(info, NO_TOKENS)), problem=None)


def attention_ranks(role, size):
    """Returns the ranks of one worker with DP attention."""
    ranks = [first := worker(role), *(worker(role, replica_of=first) for _ in range(size - 1))]
    for dp_rank, rank in enumerate(ranks):
        rank.dp_rank, rank.attention_ranks = dp_rank, tuple(ranks)
    return ranks


def pools(prefills, decodes):
    return [worker("prefill") for _ in range(prefills)] + [worker("decode") for _ in range(decodes)]


class DispatchHarness:
    """Owns a dispatcher. `sent` has its messages to workers, and `events` has what its listeners received."""

    def __init__(self, workers, policy="round_robin", local_prefill_tokens=0, **settings):
        self.now, self.sent, self.events = 0.0, [], []
        self.step_s = {}  # the step time of each worker that is slow to answer a `Settle`
        self._timers, self._serials, self._ids = [], itertools.count(), map(str, itertools.count())
        self.dispatcher = Dispatcher(
            workers,
            RouterSettings(policy=policy, local_prefill_tokens=local_prefill_tokens, **settings),
            self._send,
            Random(0),
            lambda: self.now,
            self._later,
        )

    def _later(self, delay_s, call):
        heapq.heappush(self._timers, (self.now + delay_s, next(self._serials), call))

    def _send(self, receiver, message):
        self.sent.append((receiver, message))
        if isinstance(message, Settle):
            self._later(self.step_s.get(receiver, 0), lambda: self._settle(receiver, message.serial))

    def _settle(self, sender, serial):
        if not sender.problem:
            self.report(sender, draining=sender.is_draining, settled=serial)

    def report(self, sender, **fields):
        self.dispatcher.on_status(sender, Status(0, sender.info.boot_id, True, EngineStats(), **fields))

    def submit(self, samples=1, count=40, prompt=(1,), model=None, **sampling):
        """Returns the workers that were chosen, as `latest` does."""
        request = Submit(next(self._ids), list(prompt), Sampling(count, samples=samples, **sampling))
        self.dispatcher.submit(request, self.events.append, model)
        return self.latest(request.request_id)

    def submits(self, request_id="0"):
        """Returns the `Submit` messages of all the request's attempts, each with its receiver."""
        return [
            (receiver, message)
            for receiver, message in self.sent
            if isinstance(message, Submit) and message.request_id.split("/")[0] == request_id
        ]

    def latest(self, request_id="0"):
        """Returns the prefill worker of the last attempt, or None, and its decode worker."""
        *earlier, (receiver, submit) = self.submits(request_id)
        return (receiver, earlier[-1][0]) if isinstance(submit.handoff, Export) else (None, receiver)

    def emit(self, sender, token=7, request_id="0", position=None, sample=0, **fields):
        """Sends a token for the sender's latest attempt, by default at the next position."""
        name = next(
            submit.request_id
            for receiver, submit in reversed(self.submits(request_id))
            if receiver is sender and (submit.resume is None or submit.resume.sample == sample)
        )
        if position is None:
            position = sum((e.request_id, e.sample) == (request_id, sample) for e in self.events)
        self.dispatcher.on_events(sender, [TokenEvent(name, 0, position, token, sample=sample, **fields)])

    def fail(self, sender, status, request_id="0", source=None, **fields):
        """Sends a failure. One without a `source` means that the hand-off broke."""
        failure = Failure(status, "no", source.info.boot_id if source else "", **fields)
        self.emit(sender, None, request_id, failure=failure)

    def lose(self, lost):
        self.dispatcher.on_health(lost, "gone")
        self.wait(1)

    def wait(self, duration_s):
        end = self.now + duration_s
        while self._timers and self._timers[0][0] <= end:
            self.now, _, call = heapq.heappop(self._timers)
            call()
        self.now = end

    def receivers(self, kind):
        return [receiver for receiver, message in self.sent if isinstance(message, kind)]

    @property
    def failures(self):
        return [event.failure for event in self.events if event.failure]
