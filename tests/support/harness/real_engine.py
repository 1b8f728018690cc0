"""Runs a real engine inside the test's own process, either stepped directly or behind its token socket."""

import contextlib
import dataclasses
import itertools
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import zmq
from msgspec.structs import replace

from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.net import zmq_sockets
from twostroke.common.net.address import ANY_PORT, Address
from twostroke.common.net.reactor import Reactor
from twostroke.common.protocol import engine as messages
from twostroke.common.protocol.engine import Events, Ping, Sampling
from twostroke.deploy.worker.build_hicache import HiCacheBuilder
from twostroke.engine.event_loop import EngineLoop
from twostroke.engine.loader.load import load_rank, start_engine
from twostroke.engine.request import Request
from twostroke.engine.sampling.grammar import Grammars
from twostroke.engine.token_socket import MAX_UNREAD_BYTES, TokenSocket


class LocalEngine:
    """A loaded model and its engine, which `generate` steps on the calling thread."""

    def __init__(self, path, **settings):
        self._woken = threading.Event()
        settings = {"device": "cpu", "max_total_tokens": 4096, "cpu_threads": 1} | settings
        with tempfile.TemporaryDirectory() as cache:
            self.loaded = load_rank(
                EngineSettings(model_path=str(path), **settings), Ranks(), Path(cache), lambda _: None
            )
        self.engine = start_engine(self.loaded, Ranks(), self._woken.set)
        self.scheduler = self.engine.scheduler
        self.stats = self.scheduler.stats

    def generate(self, prompts, samplings):
        """Runs the prompts together, and returns the output tokens of each.

        `samplings` is one `Sampling` for all prompts, one for each, or a number of greedy tokens.
        A prompt is a list of tokens, or a `Prompt` of `vision_models.py`.
        """
        if isinstance(samplings, int):
            samplings = Sampling(samplings)
        if isinstance(samplings, Sampling):
            samplings = [samplings] * len(prompts)
        requests = [
            Request("r", list(getattr(p, "tokens", p)), s, images=getattr(p, "images", ()))
            for p, s in zip(prompts, samplings, strict=True)
        ]
        for request in requests:
            self.scheduler.add(request)
        while not self.scheduler.idle:
            assert (
                self.advance() or self.scheduler.idle or (self.scheduler.images and self._woken.wait(60))
            ), "the engine is stuck"
        self.scheduler.outbox.clear()
        self.scheduler.pool.audit([])
        return [request.tokens[request.prompt_length :] for request in requests]

    def advance(self):
        """Advances the engine, or waits for a step in flight. Returns False if it has nothing to do."""
        engine = self.engine
        self._woken.clear()
        if not (advanced := engine.advance()) and not engine.executor.needs_polling and engine.busy:
            assert self._woken.wait(60), "the engine is stuck"
        return advanced or engine.busy


class TokenClient(contextlib.AbstractContextManager):
    """A client of an engine's token socket, which collects each request's events."""

    def __init__(self, port, queue=1000, own_context=False):
        """Use `own_context` in a network namespace: a ZMQ context's threads stay where they first started."""
        self.sock = (zmq.Context() if own_context else zmq.Context.instance()).socket(zmq.DEALER)
        self.events = defaultdict(list)  # by request id
        self._ids = itertools.count()
        self.sock.setsockopt(zmq.RCVHWM, queue)
        zmq_sockets.dial(self.sock, Address("127.0.0.1", port), None)

    def __exit__(self, *_):
        self.sock.close()

    def send(self, message):
        self.sock.send(messages.encode(message))

    def submit(self, submit):
        """Sends the request under a new request id, and returns it with that id."""
        self.send(submit := replace(submit, request_id=str(next(self._ids))))
        return submit

    def run(self, *submits):
        """Sends all the requests at once, and returns the events of each."""
        return [self.wait_for(submit) for submit in [self.submit(each) for each in submits]]

    def wait_for(self, submit, samples=None):
        """Returns the request's events once it has failed, or `samples` (by default all) have finished."""
        events = self.events[submit.request_id]
        samples = samples or (1 if submit.resume else submit.sampling.samples)
        while sum(bool(event.finish) for event in events) < samples:
            if events and (events[-1].failure or events[-1].embedding):
                break
            self.receive()
        return events

    def status(self, question=Ping):
        self.send(question(1))
        while isinstance(message := self.receive(), Events):
            pass
        return message

    def receive(self):
        assert self.sock.poll(120_000), "the engine is silent"
        message = messages.decode_from_engine(self.sock.recv())
        for event in message.events if isinstance(message, Events) else ():
            self.events[event.request_id].append(event)
        return message


@contextlib.contextmanager
def served(path, max_unread_bytes=MAX_UNREAD_BYTES, tiers=None, **settings):
    """Runs a real engine and its event loop on a thread, and yields a `TokenClient` for it."""
    loaded, reactor, stop = LocalEngine(path, **settings).loaded, Reactor(), threading.Event()
    sock, port = zmq_sockets.bind_router("127.0.0.1", ANY_PORT, "", NO_KEY)
    vocab_size = loaded.source.config.vocab_size
    grammars = Grammars(str(path), vocab_size, loaded.source.eos_token_ids, reactor.post)
    engine, socket = start_engine(loaded, Ranks(), reactor.wake), TokenSocket(sock, max_unread_bytes)
    worker = WorkerSettings(engine=EngineSettings(model_path=str(path), **settings))
    if tiers:
        wiring = HiCacheBuilder(dataclasses.replace(worker, hicache=tiers), Ranks(), Path())
        tiers = wiring.start_leader(loaded, engine.scheduler, reactor, None)
    loop = EngineLoop(
        engine, {}, grammars, socket, reactor, time.monotonic, worker, "boot", vocab_size, tiers=tiers
    )

    def run():
        with sock:
            while not stop.is_set():
                loop.run_once()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        with TokenClient(port) as client:
            client.port, client.grammars, client.runner = port, grammars, loaded.runner
            client.engine, client.loaded = engine, loaded
            yield client
    finally:
        stop.set()
        reactor.wake()
        thread.join()


def tokens_of(events, sample=0):
    assert not events[-1].failure, events[-1].failure
    return [event.token for event in events if event.sample == sample]
