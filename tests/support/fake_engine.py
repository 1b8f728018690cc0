"""A stand-in for an engine that speaks the token socket's protocol and computes nothing."""

import itertools
import queue
import threading

import msgspec

from twostroke.common import sockets
from twostroke.common.address import ANY_PORT, Address
from twostroke.common.messages import (
    Cancel,
    EngineStats,
    Events,
    Export,
    Failure,
    Ping,
    Status,
    Submit,
    TokenEvent,
    WorkerInfo,
    decode_to_engine,
    encode,
    new_boot_id,
)
from twostroke.common.trust import NO_KEY

from .tiny_models import EOS, VOCAB_SIZE

CONTEXT_LENGTH = 256


def worker_info(role, **fields):
    defaults = {
        "version": "0",
        "boot_id": new_boot_id(),
        "disaggregation_mode": role,
        "model_path": "tiny",
        "tokenizer_path": "tiny",
        "served_model_name": "tiny",
        "fingerprint": "f1",
        "vocab_size": VOCAB_SIZE,
        "context_length": CONTEXT_LENGTH,
        "eos_token_ids": [EOS],
        "device": "cpu",
        "dtype": "float32",
        "page_size": 16,
        "kv_page_bytes": 1024,
        "max_total_num_tokens": 4096,
        "advertise_host": "127.0.0.1",
        "token_port": 0,
        "disaggregation_transfer_backend": "tcp",
        "disaggregation_bootstrap_port": 8998 if role == "prefill" else None,
    }
    return WorkerInfo(**defaults | fields)


class FakeEngine:
    """Answers each request by cycling through `script`, or, while that is None, only as the test says.

    It keeps a request in `live` until that finishes or is cancelled, even if its client has gone.
    """

    def __init__(self, role="null", host="127.0.0.1", trust=NO_KEY, **info):
        self._sock, port = sockets.bind_router(host, ANY_PORT, "--token-port", trust)
        self.address = Address(host, port)
        self.info = worker_info(role, **{"advertise_host": host, "token_port": port} | info)
        self.boot_id = self.info.boot_id
        self.stats = EngineStats()
        self.script = [64]
        self.cached_tokens = 0
        self.failure = None  # refuses each request with this
        self.stepping = True
        self.frozen = False  # reads nothing, as a stopped process would
        self.submits = []
        self.cancels = []
        self.live = {}  # request id: its client
        self._positions = {}
        self._outbox = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def emit(self, submit, *tokens, finish=None):
        """Sends tokens in one message. `finish` goes on the last."""
        finishes = [None] * (len(tokens) - 1) + [finish]
        positions = self._positions[submit.request_id]
        self._post(
            TokenEvent(submit.request_id, 0, next(positions), token, reason, self.cached_tokens)
            for token, reason in zip(tokens, finishes, strict=True)
        )

    def fail(self, submit, status, message):
        self._post([TokenEvent(submit.request_id, 0, 0, None, failure=Failure(status, message))])

    def close(self):
        self._closing.set()
        self._thread.join()

    def _post(self, events):
        events = list(events)
        request_id = events[-1].request_id
        ends = events[-1].finish or events[-1].failure
        if client := self.live.pop(request_id, None) if ends else self.live.get(request_id):
            self._outbox.put((client, Events(events)))

    def _run(self):
        while not self._closing.wait(0.01 if self.frozen else 0):
            if self.frozen:
                continue
            if self._sock.poll(5):
                for client, frame in sockets.waiting_frames(self._sock):
                    self._take(client, decode_to_engine(frame))
            while not self._outbox.empty():
                client, message = self._outbox.get()
                sockets.try_send(self._sock, client, encode(message))
        self._sock.close()

    def _take(self, client, message):
        match message:
            case Ping(serial):
                status = Status(serial, self.boot_id, self.stepping, msgspec.structs.replace(self.stats))
                self._outbox.put((client, status))
            case Cancel(request_id):
                self.live.pop(request_id, None)
                self.cancels.append(request_id)
            case Submit(request_id):
                self.live[request_id] = client
                self._positions[request_id] = itertools.count()
                self.submits.append(message)
                if self.failure:
                    self.fail(message, self.failure.status, self.failure.message)
                elif self.script is not None:
                    self._answer(message)

    def _answer(self, submit):
        limit = 1 if isinstance(submit.handoff, Export) else submit.sampling.max_new_tokens
        for count, token in enumerate(itertools.cycle(self.script), 1):
            finish = (
                "stop" if token in submit.sampling.stop_token_ids else "length" if count == limit else None
            )
            self.emit(submit, token, finish=finish)
            if finish:
                return
