"""Decides which decode requests get draft tokens, and verifies the drafts. The scheduler calls it.

Each draft token is a span of its own, so the runner treats it as one more decode request: it runs in the
decode CUDA graphs with split-KV attention, and is sampled with the seed of its position. A draft token is
accepted only if it equals the token that the target model sampled there, so speculation never changes the
output. This module holds no tensors and does no I/O.
"""

from collections.abc import Callable
from itertools import islice, takewhile
from typing import NamedTuple, Protocol

from ...common.protocol.engine import EngineStats, Logprobs
from ..request import Request
from ..sampling.seeding import NO_TOKEN
from ..scheduler.batch import ScheduledBatch
from ..scheduler.output import RunnerOutput, SchedulerOutput
from .auto_disable import AutoDisable

MAX_SPEC_REQUESTS = 32  # a batch with more decode requests gets no drafts
MAX_SPEC_SPANS = 128  # in a batch with drafts; beyond that, the GEMMs are no longer bound by memory bandwidth


class Drafter(Protocol):
    """Proposes draft tokens. A wrong draft costs time, but never changes the output.

    `NgramDrafter` in `ngram.py` and `ModelDrafter` in `draft_model.py` implement it.
    """

    def may_draft(self, request: Request, count: int) -> bool:
        """Whether a draft is likely. The request's last token may still be on the device."""

    def schedule(self, requests: list[Request], count: int) -> SchedulerOutput | None:
        """Returns the step that must run before `draft` is called, or None if the drafter needs none."""

    def update_from_output(self, output: RunnerOutput) -> None:
        """Takes the results of the step that `schedule` returned."""

    def draft(self, request: Request, count: int) -> list[int]:
        """Returns up to `count` tokens that may follow the request's tokens."""


class AcceptedToken(NamedTuple):
    """The token that the target model sampled after an accepted draft token."""

    request: Request
    token: int
    logprobs: Logprobs | None


class Speculator:
    """Runs rounds of speculation: the drafter's step, if it needs one, and then the verification step.

    A draft depends on the request's latest token, so a round starts only when no batch is in flight.
    """

    def __init__(
        self, drafter: Drafter, max_draft_length: int, stats: EngineStats, clock: Callable[[], float]
    ) -> None:
        self.drafter = drafter
        self.auto_disable = AutoDisable()
        self._max_draft_length = max_draft_length
        self._stats = stats
        self._clock = clock
        self._selected: list[Request] = []  # the requests that get a draft in this round
        self._draft_length = 0  # in this round
        self._has_drafted = self._has_waited = False
        self._step_started_at = 0.0

    def must_wait(self, decodes: list[Request], in_flight: list[ScheduledBatch]) -> bool:
        """Selects the requests to draft for, and returns whether the batches in flight must end first."""
        if any(batch.drafts or batch.output.draft_tokens for batch in in_flight):
            return True
        if self._has_drafted:
            return False
        self._select(decodes)
        if not in_flight:
            self._step_started_at = self._clock()
        elif self._selected:
            self._has_waited = True
            return True
        return False

    def schedule_draft_step(self) -> SchedulerOutput | None:
        """Returns the drafter's step, if this round needs one and has not run it yet."""
        if self._has_drafted or not self._selected:
            return None
        step = self.drafter.schedule(self._selected, self._draft_length)
        self._has_drafted = step is not None
        return step

    def add_drafts(self, batch: ScheduledBatch) -> None:
        """Adds the selected requests' drafts to a batch that is otherwise complete."""
        batch.is_speculative = self._has_waited or bool(self._selected)
        selected, self._selected = set(self._selected), []
        self._has_drafted = self._has_waited = False
        for request in batch.requests[: batch.num_decodes] if selected else ():
            if request in selected:
                free_spans = MAX_SPEC_SPANS - len(batch.output.spans)
                count = min(self._draft_length, batch.max_draft_length(request), free_spans)
                if count > 0 and (draft := self._draft(request, count)):
                    batch.add_draft(request, draft)

    def verify(self, batch: ScheduledBatch, output: RunnerOutput) -> list[AcceptedToken]:
        """Returns the tokens that the drafts gained, and removes the drafts' samples from `output.tokens`."""
        accepted: list[AcceptedToken] = []
        if batch.drafts:
            tokens = iter(output.tokens)
            own = {request: next(tokens) for span, request in batch.spans() if span.sampling is not None}
            for request, draft in batch.drafts.items():
                sampled = [own[request], *islice(tokens, len(draft))]
                valid = sampled[: batch.num_valid_positions.get(request)]
                if not request.finished:
                    accepted += self._accept(request, draft, valid, output.logprobs.get(request.row))
            del output.tokens[len(own) :]
        now = self._clock()
        # The duration of a step with a prefill chunk says nothing about the cost of speculation.
        if len(batch.requests) == (size := batch.num_decodes) <= MAX_SPEC_REQUESTS:
            if batch.is_speculative:
                self.auto_disable.record_round(size, size + len(accepted), now - self._step_started_at)
            else:
                self.auto_disable.record_plain_step(size, now - self._step_started_at)
        self._step_started_at = now
        return accepted

    def _select(self, decodes: list[Request]) -> None:
        self._selected = []
        if 0 < len(decodes) <= MAX_SPEC_REQUESTS and self.auto_disable.allows(len(decodes)):
            count = self._draft_length = min(self._max_draft_length, MAX_SPEC_SPANS // len(decodes) - 1)
            self._selected = [r for r in decodes if _is_eligible(r) and self.drafter.may_draft(r, count)]

    def _draft(self, request: Request, count: int) -> list[int]:
        stops = request.sampling.stop_token_ids  # nothing is sampled after a stop token
        return list(takewhile(lambda token: token not in stops, self.drafter.draft(request, count)))

    def _accept(
        self, request: Request, draft: list[int], sampled: list[int], logprobs: list[Logprobs] | None
    ) -> list[AcceptedToken]:
        """Returns the tokens that the accepted part of the draft gained.

        `sampled[n]` is the target model's token after `draft[:n]`. Missing grammar masks shorten the list.

        A token from NaN logits is not accepted. If the request gets that far, a later step fails it there.
        """
        count = 0
        while count + 1 < len(sampled) and draft[count] == sampled[count] and sampled[count + 1] != NO_TOKEN:
            count += 1
        request.speculation.record_draft(count, len(request.tokens))
        self._stats.spec_drafts_total += 1
        self._stats.spec_drafted_tokens_total += len(draft)
        self._stats.spec_accepted_tokens_total += count
        gained = range(1, count + 1)
        return [AcceptedToken(request, sampled[n], logprobs[n] if logprobs else None) for n in gained]


def _is_eligible(request: Request) -> bool:
    """A request gets drafts after its first token, which may fork or export it, and while two more remain."""
    known = len(request.tokens) + request.num_pending_outputs
    has_begun = len(request.tokens) > request.prompt_length
    return has_begun and request.speculation.paused_until <= known < request.max_length - 1
