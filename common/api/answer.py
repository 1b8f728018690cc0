"""One request's answer as it grows: token events in, text and a reason to finish out."""

import time
from typing import Literal

from msgspec import Struct

from ..messages import Failure, TokenEvent
from .detokenizer import Detokenizer
from .jobs import Job
from .stop_strings import StopStrings


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length"]
    matched: int | str | None = None  # the stop token or the stop string


class Answer:
    """`pieces[i]` is the text that became safe to show with `tokens[i]`; it may be empty."""

    def __init__(self, job: Job, arrived_at: float) -> None:
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.cached_tokens = 0
        self.finish: Finish | None = None
        self.failure: Failure | None = None
        self.first_token_s = 0.0
        self.latency_s = 0.0
        self._arrived_at = arrived_at
        self._detokenizer = Detokenizer(job.model.tokenizer, job.prompt[-1])
        self._stops = StopStrings(job.stop_strings)

    @property
    def ended(self) -> bool:
        return self.finish is not None or self.failure is not None

    def add(self, event: TokenEvent) -> None:
        if event.token is None:
            self.failure = event.failure
            return
        if not self.tokens:
            self.first_token_s = time.monotonic() - self._arrived_at
        if event.cached_tokens:
            self.cached_tokens = event.cached_tokens
        text = "" if event.finish == "stop" else self._detokenizer.add(event.token)
        if event.finish:
            text += self._detokenizer.flush()
        text, stop = self._stops.add(text)
        if stop is not None:
            self.finish = Finish("stop", stop)
        elif event.finish:
            text += self._stops.held
            self.finish = Finish(event.finish, event.token if event.finish == "stop" else None)
        if self.finish:
            self.latency_s = time.monotonic() - self._arrived_at
        self.tokens.append(event.token)
        self.pieces.append(text)
