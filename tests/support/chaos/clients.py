"""Sends the chaos workload to the router, and compares each answer with that of an undisturbed worker."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from ..models.tiny_models import VOCAB_SIZE
from ..servers.replies import ask, assert_close
from .workload import random_request

_CONNECTIONS = 64
_NOTABLE_PAUSE_S = 0.05
# This moves two logits up to 5e-5 closer, which the workload's penalty and temperature keep under 1e-4.
_TIE_BIAS = 2.5e-5
_TIE_ATTEMPTS = 48  # each attempt favours a given token over another with probability 1/4


class Clients:
    """Sends requests from a pool of threads, and records their answers and their pauses."""

    def __init__(self, cluster, seed):
        self.pauses = []  # start, end, and whether the pause came before the first token
        self._cluster = cluster
        self._seed = seed
        self._threads = ThreadPoolExecutor(_CONNECTIONS)
        self._requests = []
        self._open = set()

    @property
    def sent(self):
        return len(self._requests)

    @property
    def unanswered(self):
        return len(self._open)

    def send(self, count):
        for _ in range(count):
            request = random_request(self._seed, self.sent)
            answer = self._threads.submit(
                ask,
                self._cluster.router,
                request.route,
                request.body(),
                request.stream,
                self._timer(time.monotonic()),
            )
            self._requests.append((request, answer))
            self._open.add(answer)
            answer.add_done_callback(self._open.discard)

    def close(self):
        self._threads.shutdown(wait=False, cancel_futures=True)

    def verdicts(self):
        """Returns `equal`, `tie` or a description of the error for each request."""
        with ThreadPoolExecutor(24) as threads:
            return list(threads.map(self._verdict_of, range(self.sent)))

    def _timer(self, sent_at):
        def timed(events):
            last = sent_at
            for event in events:
                if (now := time.monotonic()) - last > _NOTABLE_PAUSE_S:
                    self.pauses.append((last, now, last == sent_at))
                last = now
                yield event

        return timed

    def _verdict_of(self, number):
        """Returns one verdict.

        A tie is an answer that the undisturbed worker gives too, with a tiny logit bias.
        """
        request, answer = self._requests[number]
        if error := answer.exception():
            return f"request {number} failed: {str(error)[-600:] or repr(error)}"

        def undisturbed(**more):
            return ask(self._cluster.single, request.route, request.body(**more), request.stream)

        if _agree(answer.result(), expected := undisturbed()):
            return "equal"
        rng = random.Random(number)
        for _ in range(_TIE_ATTEMPTS):
            bias = {str(token): rng.choice([-_TIE_BIAS, _TIE_BIAS]) for token in range(VOCAB_SIZE)}
            if _agree(answer.result(), undisturbed(logit_bias=bias)):
                return "tie"
        return f"request {number} differs: {request}\ngave {answer.result()}\nand not {expected}"


def _agree(actual, expected):
    try:
        assert_close(_unranked(actual), _unranked(expected))
    except AssertionError:
        return False
    return True


def _unranked(value, is_ranking=False):
    """Drops the tokens from lists of top logprobs, because two tokens that tie may swap places."""
    if isinstance(value, dict):
        if is_ranking:
            return sorted(each for each in value.values() if isinstance(each, float))
        return {name: _unranked(each, name.endswith("top_logprobs")) for name, each in value.items()}
    if isinstance(value, list):
        return [_unranked(each, is_ranking) for each in value]
    return None if is_ranking and not isinstance(value, float) else value
