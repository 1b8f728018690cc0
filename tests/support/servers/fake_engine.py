"""A fake engine that speaks the token socket's protocol and runs no model, for API and router tests."""

import collections
import itertools
import queue
import threading
import time

import msgspec

from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.net import zmq_sockets
from twostroke.common.net.address import ANY_PORT, Address
from twostroke.common.page_hashes import extend_page_hashes
from twostroke.common.protocol.engine import (
    Assign,
    Cancel,
    Drain,
    Duty,
    EngineStats,
    Events,
    Export,
    Failure,
    Flush,
    Logprobs,
    Ping,
    Refuse,
    Settle,
    Status,
    Submit,
    TokenEvent,
    decode_to_engine,
    encode,
    new_boot_id,
)
from twostroke.common.protocol.image_files import ImageFileReceiver
from twostroke.common.protocol.images import ImageFile
from twostroke.common.protocol.worker_info import WorkerInfo
from twostroke.engine.kv_cache.events import KvEventPublisher
from twostroke.engine.kv_cache.page_pool import PagePool

from ..models.tiny_models import EOS, VOCAB_SIZE

CONTEXT_LENGTH = 256
SWITCHED_BOOTSTRAP_PORT = 8990
HIDDEN_STATE = [3.0, 4.0, 12.0]


def worker_info(role, **fields):
    """Returns the `WorkerInfo` of a tiny worker, with `fields` replacing the defaults."""
    defaults = {
        "version": "0",
        "boot_id": new_boot_id(),
        "disaggregation_mode": role,
        "role": None if role == "null" else role,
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


def logprobs_of(token, scoring):
    """Returns made-up logprobs: a token's logprob is minus its id, and the top tokens start at 64."""
    top = list(range(64, 64 + scoring.top))
    return Logprobs(-token, top, [-each for each in top], [-each for each in scoring.token_ids])


def _samples_of(submit):
    return [submit.resume.sample] if submit.resume else range(submit.sampling.samples)


class FakeEngine:
    """Answers each request by cycling through the tokens in `script`. Sample k starts at index k.

    While `script` is None, the test sends the tokens itself with `emit`. A request stays in `live` until it
    finishes or is cancelled, even if its client has disconnected.
    """

    def __init__(self, role="null", host="127.0.0.1", cluster_keys=NO_KEY, **info):
        self._sock, port = zmq_sockets.bind_router(host, ANY_PORT, "--token-port", cluster_keys)
        self.address = Address(host, port)
        self.info = worker_info(role, **{"advertise_host": host, "token_port": port} | info)
        self.boot_id = self.info.boot_id
        self.stats = EngineStats()
        self.script = [64]
        self.cached_tokens = 0
        self.failure = None  # refuses each request with this
        self.stepping = True
        self.draining = False
        self.duty = None if role == "null" else Duty(role, False, self.info.disaggregation_bootstrap_port)
        self.switch_refusal = None  # refuses any role but its first with this
        self.frozen = False  # reads nothing, as a stopped process would
        self.submits = []
        self.image_files = []
        self.refusals = []
        self.cancels = []
        self.sample_cancels = []  # request id and sample
        self.live = {}  # request id: its client
        self.holds_drain = {}  # client: what its last ping said
        self._positions = collections.defaultdict(itertools.count)
        self._open_samples = {}
        self._image_files = ImageFileReceiver()
        self._outbox = queue.SimpleQueue()
        self._to_cache = queue.SimpleQueue()  # only the engine's thread may touch the pool
        self._pool = PagePool(16)
        self._kv_events = KvEventPublisher(self._pool, lambda *item: self._outbox.put(item), time.monotonic)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def emit(self, submit, *tokens, finish=None, sample=0):
        """Sends tokens in one message. `finish` goes on the last."""
        events = [self._event(submit, sample, token) for token in tokens]
        events[-1].finish = finish
        self._post(events)

    def fail(self, submit, status, message, **flags):
        """Fails a request, and names this engine as the source of the failure."""
        self._post(
            [
                TokenEvent(
                    submit.request_id, 0, 0, None, failure=Failure(status, message, self.boot_id, **flags)
                )
            ]
        )

    def cache(self, prompt, images=()):
        """Adds the prompt's full pages to the prefix cache, and reports them to the routers."""
        hashes, size = [], self.info.page_size
        extend_page_hashes(hashes, prompt, size, len(prompt) // size, images=images)
        self._to_cache.put(hashes)

    def close(self):
        self._closing.set()
        self._thread.join()

    def _event(self, submit, sample, token):
        position = next(self._positions[submit.request_id, sample])
        position += submit.resume.output_length if submit.resume else 0
        event = TokenEvent(submit.request_id, 0, position, token, None, self.cached_tokens, sample=sample)
        if scoring := submit.sampling.scoring:
            event.logprobs = logprobs_of(token, scoring)
            if scoring.prompt_from and position == sample == 0:
                event.prompt_logprobs = [
                    logprobs_of(each, scoring) for each in submit.prompt[scoring.prompt_from :]
                ]
        return event

    def _close_sample(self, request_id, sample):
        samples = self._open_samples.get(request_id, set())
        samples.discard(sample)
        if not samples:
            self.live.pop(request_id, None)

    def _post(self, events):
        last = events[-1]
        client = self.live.get(last.request_id)
        if last.failure or last.embedding:
            self.live.pop(last.request_id, None)
        elif last.finish:
            self._close_sample(last.request_id, last.sample)
        if client:
            self._outbox.put((client, Events(events)))

    def _run(self):
        while not self._closing.wait(0.01 if self.frozen else 0):
            if self.frozen:
                continue
            if self._sock.poll(5):
                for client, frame in zmq_sockets.waiting_frames(self._sock):
                    self._on_message(client, decode_to_engine(frame))
            while not self._to_cache.empty():
                for page_hash in self._to_cache.get():
                    self._pool.add_to_cache(self._pool.allocate(1), [page_hash])
                self._kv_events.publish(is_busy=False)
            while not self._outbox.empty():
                client, message = self._outbox.get()
                zmq_sockets.try_send(self._sock, client, encode(message))
        self._sock.close()

    def _on_message(self, client, message):
        match message:
            case Ping(serial, _, watch, holds_drain):
                self.holds_drain[client] = holds_drain
                self._image_files.forget(client)
                self._kv_events.on_ping(client, watch)
                status = Status(serial, self.boot_id, self.stepping, msgspec.structs.replace(self.stats))
                drained = self.draining and not self.live and not any(self.holds_drain.values())
                status = msgspec.structs.replace(status, draining=self.draining, drained=drained)
                self._outbox.put((client, msgspec.structs.replace(status, duty=self.duty)))
            case Assign(serial):
                refusal = self._assign(message)
                status = Status(serial, self.boot_id, True, self.stats, duty=self.duty, refusal=refusal)
                self._outbox.put((client, status))
            case Settle(serial):
                status = Status(0, self.boot_id, self.stepping, self.stats, draining=self.draining)
                self._outbox.put((client, msgspec.structs.replace(status, duty=self.duty, settled=serial)))
            case Flush(serial):
                flushed = not self.stats.kv_pages_held
                self._outbox.put((client, Status(serial, self.boot_id, self.stepping, self.stats, flushed)))
            case Drain():
                self.draining = True
                for each in list(self.holds_drain):  # a real engine tells all its clients at once
                    self._on_message(each, Ping(holds_drain=self.holds_drain[each]))
            case Refuse():
                self.refusals.append(message)
            case Cancel(request_id, None):
                self.live.pop(request_id, None)
                self.cancels.append(request_id)
            case Cancel(request_id, sample):
                self._close_sample(request_id, sample)
                self.sample_cancels.append((request_id, sample))
            case ImageFile():
                self.image_files.append(message)
                self._image_files.add(client, message)
            case Submit(request_id):
                message = self._image_files.restore(client, message)
                self.live[request_id] = client
                self._open_samples[request_id] = set(_samples_of(message))
                self.submits.append(message)
                if self.failure:
                    self.fail(message, self.failure.status, self.failure.message)
                elif self.script is not None:
                    self._answer(message)

    def _assign(self, assign):
        if assign.role not in (None, self.info.disaggregation_mode) and self.switch_refusal:
            return self.switch_refusal
        role, port = assign.role or self.duty.role, self.duty.disaggregation_bootstrap_port
        is_cordoned = self.duty.is_cordoned if assign.is_cordoned is None else assign.is_cordoned
        self.duty = Duty(role, is_cordoned, port or (SWITCHED_BOOTSTRAP_PORT if role == "prefill" else None))
        return None

    def _answer(self, submit):
        if submit.embed:
            self._post([TokenEvent(submit.request_id, 0, 0, None, embedding=HIDDEN_STATE)])
            return
        done = submit.resume.output_length if submit.resume else 0
        limit = done + 1 if isinstance(submit.handoff, Export) else submit.sampling.max_new_tokens
        for sample in _samples_of(submit):
            tokens = itertools.islice(itertools.cycle(self.script), sample + done, None)
            for count, token in enumerate(tokens, done + 1):
                is_stop = token in submit.sampling.stop_token_ids
                finish = "stop" if is_stop else "length" if count == limit else None
                self.emit(submit, token, finish=finish, sample=sample)
                if finish:
                    break
