"""Decides whether a request or the worker is at fault when the model's output is NaN or infinite.

One prompt can overflow float16 on a healthy worker, and a worker with damaged weights or memory spoils every
prompt. The guard stops the affected request before its step is committed, so that no page of that step
enters the prefix cache and no token of it is sent. It then runs known good prompts. If one of them passes,
the request fails alone. If all fail, the engine stops, and the router moves the request to another worker.

The request's pages are freed without being zeroed. No attention kernel loads a position that its own
sequence has not written, so NaN in a reused page cannot reach the page's next owner.
"""

import logging
import math
from collections.abc import Callable

from ..common.errors import SetupError
from ..common.protocol.engine import Failure, Sampling
from .request import Request
from .sampling.seeding import NO_TOKEN
from .scheduler.batch import ScheduledBatch
from .scheduler.output import RowOutput, RunnerOutput
from .scheduler.queues import Queues

log = logging.getLogger(__name__)

# Proxies and SDKs retry a 5xx and count it against the worker, and no retry can help here.
NAN_FAILURE = Failure(
    400,
    "the model's output for this request is NaN or infinite, although the worker computes other prompts; "
    "if the model runs in float16, which can overflow, serve it with --dtype bfloat16",
    is_nan=True,
)
_HEALTH_CHECK_PROMPT = [0]  # which /health_generate runs too
_SERVED_PROMPT_TOKENS = 8


class NanGuard:
    def __init__(self, queues: Queues, finish: Callable[[Request], None]) -> None:
        """`finish` takes a request out of the queues without telling any client."""
        self.report_failure: Callable[[Request, Failure], None] = queues.report_failure
        self._queues = queues
        self._finish = finish
        # The start of the first prompt that passed here, in case the model overflows on the health check's.
        self._served_prompt: list[int] | None = None
        self._probe: Request | None = None  # runs a known good prompt
        self._untried_prompts: list[list[int]] = []  # which follow if the probe fails
        self._awaiting_this_probe: list[Request] = []
        self._awaiting_next_probe: list[Request] = []  # these were stopped after the probe was queued

    def check(self, step: ScheduledBatch, outcome: RunnerOutput) -> None:
        """Stops each request for which the step has a NaN or infinite result. Call it before the commit."""
        if NO_TOKEN in outcome.tokens or not all(map(_is_finite, outcome.details.values())):
            tokens = iter(outcome.tokens)
            for span, request in step.spans():
                token = None if span.sampling is None else next(tokens)
                has_nan = token == NO_TOKEN or not _is_finite(outcome.details.get(span.row) or RowOutput())
                if has_nan and request is self._probe:
                    self._take_failed_probe(request)
                elif has_nan and not request.finished:
                    self._stop(request)
        elif self._served_prompt is None:
            span, request = next(step.spans())
            if not (request.finished or request.adapter or request is self._probe):
                length = min(span.start + len(span.tokens), _SERVED_PROMPT_TOKENS)
                self._served_prompt = request.tokens[:length]

    def _stop(self, request: Request) -> None:
        """The cause may be a damaged page that the request found in a cache, so all of its pages go."""
        self._queues.evict_cached_pages(request)
        self._queues.abort(request)
        self._awaiting_next_probe.append(request)
        if self._probe is None:
            self._start_probing()

    def _start_probing(self) -> None:
        self._awaiting_this_probe, self._awaiting_next_probe = self._awaiting_next_probe, []
        self._untried_prompts = [self._served_prompt] if self._served_prompt else []
        self._queue_probe(_HEALTH_CHECK_PROMPT)

    def _queue_probe(self, prompt: list[int]) -> None:
        self._probe = Request("NaN probe", prompt.copy(), Sampling(1), on_progress=self._take_probe_progress)
        self._probe.samples.clear()  # so that `abort` cannot end it, as a hand-off short of pages would
        self._queues.waiting.put_back(self._probe)

    def _take_failed_probe(self, probe: Request) -> None:
        self._finish(probe)
        if not self._untried_prompts:
            raise SetupError(
                "the model's logits turned NaN or infinite, even for a known good prompt; check the weights "
                "and the device's memory, and with --dtype float16, which can overflow, use bfloat16"
            )
        self._queue_probe(self._untried_prompts.pop())

    def _take_probe_progress(self, tokens: list[int], _logprobs: object) -> None:
        if not tokens:
            return
        assert self._probe is not None
        self._finish(self._probe)
        self._probe, failed, self._awaiting_this_probe = None, self._awaiting_this_probe, []
        for request in failed:
            fields = {"fields": {"request_id": request.rid}} if request.rid else None
            log.warning("a request failed because the model's output for it is NaN or infinite", extra=fields)
            self._queues.stats.nan_requests_total += 1
            self.report_failure(request, NAN_FAILURE)
        if self._awaiting_next_probe:
            self._start_probing()


def _is_finite(detail: RowOutput) -> bool:
    return (
        not detail.has_nan_states
        and all(math.isfinite(scored.logprob) for scored in detail.prompt_logprobs)
        and math.isfinite(sum(detail.embedding or ()))
    )
