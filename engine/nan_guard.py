"""Decides whether a request or the worker is at fault when the model's output is NaN or infinite.

One prompt can overflow float16 on a healthy worker, while a worker with damaged weights or memory fails every
prompt. The scheduler calls the guard before it applies a step's results. The guard aborts the affected
request, so that no page of that step enters the prefix cache and no token of it is sent. It then runs known
good prompts as probes. If a probe passes, the request fails alone. If all fail, the engine stops, and the
router moves the request to another worker.

The request's pages are freed without being zeroed. No attention kernel uses a position that its own
sequence has not written, so NaN in a reused page cannot reach the page's next owner.
"""

import logging
from collections.abc import Callable
from typing import Protocol

from ..common.errors import SetupError
from ..common.protocol.engine import EngineStats, Failure, Sampling
from .request import PrefillCallbacks, Request
from .sampling.seeding import NO_TOKEN
from .scheduler.batch import ScheduledBatch
from .scheduler.output import RunnerOutput

log = logging.getLogger(__name__)

# The status is 400 because proxies and SDKs retry a 5xx and count it against the worker. No retry can help.
NAN_FAILURE = Failure(
    400,
    "the model's output for this request is NaN or infinite, although the worker computes other prompts; "
    "if the model runs in float16, which can overflow, serve it with --dtype bfloat16",
    is_nan=True,
)
_HEALTH_CHECK_PROMPT = [0]  # the prompt of /health_generate
_SERVED_PROMPT_TOKENS = 8


class _Scheduler(Protocol):
    """What the guard needs of the `Scheduler` that owns it."""

    stats: EngineStats

    def put_first(self, request: Request) -> None: ...
    def abort(self, request: Request) -> None: ...
    def finish(self, request: Request) -> None: ...
    def report_failure(self, request: Request, failure: Failure) -> None: ...
    def evict_cached_pages(self, request: Request) -> None: ...


class NanGuard:
    """Holds back the failures of aborted requests until a probe has shown that the worker is healthy."""

    def __init__(self, scheduler: _Scheduler) -> None:
        # `OpenRequests` in intake.py replaces this, so that a request's hand-off peer is told too.
        self.report_failure: Callable[[Request, Failure], None] = scheduler.report_failure
        self._scheduler = scheduler
        # The start of the first prompt that passed here, in case the model overflows on the health check's.
        self._served_prompt: list[int] | None = None
        self._probe: Request | None = None
        self._untried_prompts: list[list[int]] = []  # these are probed next if the probe fails
        self._awaiting_this_probe: list[Request] = []
        self._awaiting_next_probe: list[Request] = []  # these were aborted after the probe was queued

    def check(self, batch: ScheduledBatch, output: RunnerOutput) -> None:
        """Aborts each request for which the step has a NaN or infinite result."""
        if NO_TOKEN in output.tokens or output.nan_rows:
            tokens = iter(output.tokens)
            for span, request in batch.spans():
                token = None if span.sampling is None else next(tokens)
                has_nan = token == NO_TOKEN or span.row in output.nan_rows
                if has_nan and request is self._probe:
                    self._on_probe_failed(request)
                elif has_nan and not request.finished:
                    self._abort(request)
        elif self._served_prompt is None:
            span, request = next(batch.spans())
            if not (request.finished or request.adapter or request is self._probe):
                length = min(span.start + len(span.tokens), _SERVED_PROMPT_TOKENS)
                self._served_prompt = request.tokens[:length]

    def _abort(self, request: Request) -> None:
        """Aborts the request, and starts a probe unless one is running.

        The cause may be a damaged page from a cache, so all of the request's pages are evicted.
        """
        self._scheduler.evict_cached_pages(request)
        self._scheduler.abort(request)
        self._awaiting_next_probe.append(request)
        if self._probe is None:
            self._start_probing()

    def _start_probing(self) -> None:
        self._awaiting_this_probe, self._awaiting_next_probe = self._awaiting_next_probe, []
        self._untried_prompts = [self._served_prompt] if self._served_prompt else []
        self._queue_probe(_HEALTH_CHECK_PROMPT)

    def _queue_probe(self, prompt: list[int]) -> None:
        callbacks = PrefillCallbacks(self._on_probe_progress)
        self._probe = Request("NaN probe", prompt.copy(), Sampling(1), callbacks=callbacks)
        self._probe.samples.clear()  # A hand-off that is short of pages must not be able to abort the probe.
        self._scheduler.put_first(self._probe)

    def _on_probe_failed(self, probe: Request) -> None:
        self._scheduler.finish(probe)
        if not self._untried_prompts:
            raise SetupError(
                "the model's logits turned NaN or infinite, even for a known good prompt; check the weights "
                "and the device's memory, and with --dtype float16, which can overflow, use bfloat16"
            )
        self._queue_probe(self._untried_prompts.pop())

    def _on_probe_progress(self, tokens: list[int], _logprobs: object) -> None:
        """A sampled token means that the probe has passed, so the aborted requests are at fault."""
        if not tokens:
            return
        assert self._probe is not None
        self._scheduler.finish(self._probe)
        self._probe, failed, self._awaiting_this_probe = None, self._awaiting_this_probe, []
        for request in failed:
            fields = {"fields": {"request_id": request.rid}} if request.rid else None
            log.warning("a request failed because the model's output for it is NaN or infinite", extra=fields)
            self._scheduler.stats.nan_requests_total += 1
            self.report_failure(request, NAN_FAILURE)
        if self._awaiting_next_probe:
            self._start_probing()
