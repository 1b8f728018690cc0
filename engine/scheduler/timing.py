"""Measures how long requests spend in each stage (queue, prefill, decode...), for metrics and traces.

The scheduler and the KV connectors report stage changes, and the event loop collects the results. No
scheduling decision depends on this module, and none of its work is done per token.
"""

from collections import deque
from collections.abc import Callable, Container

from ...common.observability.request_timing import STAGES, Stage, StageSpan
from ...common.protocol.engine import EngineStats
from ..request import Request

MAX_UNSENT_SPANS = 2**14  # for one client; beyond that, the oldest are dropped
# The stages whose prompt tokens count as queued. `reservation` is not among them: that wait is for the decode
# worker's pages, and more prefill workers would not shorten it.
_QUEUED_STAGES: tuple[Stage, ...] = ("grammar", "queue", "prefill")


class StageTimer:
    """Keeps each request in at most one stage, and records the stage's duration when the request leaves."""

    def __init__(self, stats: EngineStats, clock: Callable[[], float]) -> None:
        self.entered_at: dict[Stage, dict[Request, float]] = {stage: {} for stage in STAGES}
        self._stats = stats
        self._clock = clock
        self._last_step_at = 0.0
        self._spans: dict[bytes, deque[StageSpan]] = {}  # unsent trace spans, by client

    def enter(self, request: Request, stage: Stage) -> None:
        """Ends the request's current stage and starts `stage`. A finished request starts none."""
        timing = request.timing
        if timing.stage == stage or request.finished:
            return
        now = self._clock()
        self._leave(request, now)
        if timing.began_at is None:
            timing.began_at = now
        if stage == "decode" and not self.entered_at[stage]:
            self._last_step_at = now
        timing.stage, self.entered_at[stage][request] = stage, now

    def leave(self, request: Request) -> None:
        """Ends the request's current stage, if it has one."""
        self._leave(request, self._clock())

    def record_step(self, num_tokens: int) -> None:
        """Records the ITL of a step's tokens.

        A step contains every decode request, so the time since the previous step is the ITL of them all.
        """
        if num_decoding := len(self.entered_at["decode"]):
            now = self._clock()
            self._stats.timings.token_gaps_s.add(now - self._last_step_at, min(num_decoding, num_tokens))
            self._last_step_at = now

    def update_gauges(self) -> None:
        """Updates the gauges. A prompt that another worker prefills adds no queued tokens."""
        for stage, requests in self.entered_at.items():
            self._stats.timings.stages[stage].requests = len(requests)
        self._stats.queued_prompt_tokens = sum(
            request.prompt_length - request.num_computed_tokens
            for stage in _QUEUED_STAGES
            for request in self.entered_at[stage]
            if request.num_computed_tokens < request.prompt_length
        )

    def pop_spans(self, client: bytes) -> list[StageSpan]:
        return list(self._spans.pop(client, ()))

    def keep_spans_of(self, clients: Container[bytes]) -> None:
        """Drops the unsent spans of all other clients, which have disconnected."""
        self._spans = {client: spans for client, spans in self._spans.items() if client in clients}

    def _leave(self, request: Request, now: float) -> None:
        timing = request.timing
        if (stage := timing.stage) is None:
            return
        timing.stage, since = None, self.entered_at[stage].pop(request)
        self._stats.timings.stages[stage].seconds.add(now - since)
        if timing.trace is not None and timing.began_at is not None:
            spans = self._spans.setdefault(request.client, deque(maxlen=MAX_UNSENT_SPANS))
            spans.append(StageSpan(timing.trace, stage, since - timing.began_at, now - since))
