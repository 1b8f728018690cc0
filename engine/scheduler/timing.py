"""Which stage each request is in, and how long it stays. Nothing here runs for a token."""

from collections import deque
from collections.abc import Callable, Container

from ...common.observability.request_timing import STAGES, Stage, StageSpan
from ...common.protocol.engine import EngineStats
from ..request import Request

MAX_UNSENT_SPANS = 2**14  # for one client; the oldest go first
# Not `reservation`: that wait is for decode's pages, and more prefill workers would not shorten it.
_BEFORE_A_TOKEN: tuple[Stage, ...] = ("grammar", "queue", "prefill")


class Stages:
    def __init__(self, stats: EngineStats, clock: Callable[[], float]) -> None:
        self.entered_at: dict[Stage, dict[Request, float]] = {stage: {} for stage in STAGES}
        self._stats = stats
        self._clock = clock
        self._stepped_at = 0.0
        self._spans: dict[bytes, deque[StageSpan]] = {}

    def enter(self, request: Request, stage: Stage) -> None:
        if request.stage == stage or request.finished:
            return
        now = self._clock()
        self._leave(request, now)
        if request.began_at is None:
            request.began_at = now
        if stage == "decode" and not self.entered_at[stage]:
            self._stepped_at = now
        request.stage, self.entered_at[stage][request] = stage, now

    def leave(self, request: Request) -> None:
        self._leave(request, self._clock())

    def note_step(self, tokens: int) -> None:
        """A step takes every decoding request, so the time since the last one is the gap of them all."""
        if decoding := len(self.entered_at["decode"]):
            now = self._clock()
            self._stats.timings.token_gaps_s.add(now - self._stepped_at, min(decoding, tokens))
            self._stepped_at = now

    def count(self) -> None:
        """Brings the gauges up to date. A prompt that is computed elsewhere adds no queued tokens."""
        for stage, requests in self.entered_at.items():
            self._stats.timings.stages[stage].requests = len(requests)
        self._stats.queued_prompt_tokens = sum(
            request.prompt_length - request.num_computed_tokens
            for stage in _BEFORE_A_TOKEN
            for request in self.entered_at[stage]
            if request.num_computed_tokens < request.prompt_length
        )

    def take_spans(self, client: bytes) -> list[StageSpan]:
        return list(self._spans.pop(client, ()))

    def keep_spans_of(self, clients: Container[bytes]) -> None:
        self._spans = {client: spans for client, spans in self._spans.items() if client in clients}

    def _leave(self, request: Request, now: float) -> None:
        if (stage := request.stage) is None:
            return
        request.stage, since = None, self.entered_at[stage].pop(request)
        self._stats.timings.stages[stage].seconds.add(now - since)
        if request.trace is not None and request.began_at is not None:
            spans = self._spans.setdefault(request.client, deque(maxlen=MAX_UNSENT_SPANS))
            spans.append(StageSpan(request.trace, stage, since - request.began_at, now - since))
