"""Sends the mix to a router, and holds each answer against that of an undisturbed worker."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from ..answers import ask, assert_close
from ..tiny_models import VOCAB_SIZE
from .mix import question

_CONNECTIONS = 64
_NOTABLE_PAUSE_S = 0.05
# Two scores come 5e-5 closer, which the mix's penalty and temperature stretch to under 1e-4.
_NUDGE = 2.5e-5
_NUDGES = 48  # each favours one given token over another with a chance of a quarter


class Clients:
    def __init__(self, fleet, seed):
        self.pauses = []  # when each began and ended, and whether it came before the stream's first event
        self._fleet = fleet
        self._seed = seed
        self._threads = ThreadPoolExecutor(_CONNECTIONS)
        self._asked = []
        self._open = set()

    @property
    def sent(self):
        return len(self._asked)

    @property
    def unanswered(self):
        return len(self._open)

    def send(self, count):
        for _ in range(count):
            asked = question(self._seed, self.sent)
            answer = self._threads.submit(
                ask,
                self._fleet.router,
                asked.route,
                asked.body(),
                asked.stream,
                self._timer(time.monotonic()),
            )
            self._asked.append((asked, answer))
            self._open.add(answer)
            answer.add_done_callback(self._open.discard)

    def close(self):
        self._threads.shutdown(wait=False, cancel_futures=True)

    def verdicts(self):
        """For each request: `equal`, `tie`, or what was wrong."""
        with ThreadPoolExecutor(24) as threads:
            return list(threads.map(self._judge, range(self.sent)))

    def _timer(self, sent_at):
        def timed(events):
            last = sent_at
            for event in events:
                if (now := time.monotonic()) - last > _NOTABLE_PAUSE_S:
                    self.pauses.append((last, now, last == sent_at))
                last = now
                yield event

        return timed

    def _judge(self, number):
        """A tie is an answer that the undisturbed worker gives too, once its logits are nudged."""
        asked, answer = self._asked[number]
        if error := answer.exception():
            return f"request {number} failed: {str(error)[-600:] or repr(error)}"

        def undisturbed(**more):
            return ask(self._fleet.single, asked.route, asked.body(**more), asked.stream)

        if _agree(answer.result(), expected := undisturbed()):
            return "equal"
        rng = random.Random(number)
        for _ in range(_NUDGES):
            bias = {str(token): rng.choice([-_NUDGE, _NUDGE]) for token in range(VOCAB_SIZE)}
            if _agree(answer.result(), undisturbed(logit_bias=bias)):
                return "tie"
        return f"request {number} differs: {asked}\ngave {answer.result()}\nand not {expected}"


def _agree(actual, expected):
    try:
        assert_close(_unranked(actual), _unranked(expected))
    except AssertionError:
        return False
    return True


def _unranked(value, is_ranking=False):
    """Of the likeliest tokens it keeps the logprobs alone, since two that tie may swap places."""
    if isinstance(value, dict):
        if is_ranking:
            return sorted(each for each in value.values() if isinstance(each, float))
        return {name: _unranked(each, name.endswith("top_logprobs")) for name, each in value.items()}
    if isinstance(value, list):
        return [_unranked(each, is_ranking) for each in value]
    return None if is_ranking and not isinstance(value, float) else value
