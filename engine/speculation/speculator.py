"""Decides which streams get drafts, and which drafted tokens are kept. Holds no tensors and does no I/O.

Each drafted token is a span of its own, so a device sees it as one more stream: it runs in the decode
graphs, its attention is cut into pieces, and it gets the seeded draw of its position.
"""

from collections.abc import Callable
from itertools import islice, takewhile
from typing import NamedTuple, Protocol

from ...common.protocol.engine import EngineStats, Logprobs
from ..request import Request
from ..sampling.seeding import NO_TOKEN
from ..scheduler.batch import ScheduledBatch
from ..scheduler.output import RowOutput, RunnerOutput, SchedulerOutput
from .auto_disable import AutoDisable

MOST_STREAMS = 32
MOST_SPANS = 128  # of a step with drafts; beyond that, arithmetic costs as much as reading the weights


class Drafter(Protocol):
    """Guesses. A wrong guess costs time, and never changes an answer."""

    def may_draft(self, request: Request, count: int) -> bool:
        """Asked while the request's last token may still be on the device."""

    def plan(self, requests: list[Request], count: int) -> SchedulerOutput | None:
        """What the device must do before `draft`."""

    def commit(self, outcome: RunnerOutput) -> None: ...

    def draft(self, request: Request, count: int) -> list[int]: ...


class AcceptedToken(NamedTuple):
    """The sample that follows a drafted token which was right."""

    request: Request
    token: int
    logprobs: Logprobs | None


class Speculator:
    """A round starts on an empty lane: the drafter's step, if it needs one, and then the step that checks."""

    def __init__(
        self, drafter: Drafter, most_tokens: int, stats: EngineStats, clock: Callable[[], float]
    ) -> None:
        self.drafter = drafter
        self.payoff = AutoDisable()
        self._most_tokens = most_tokens  # of one draft
        self._stats = stats
        self._clock = clock
        self._chosen: list[Request] = []
        self._count = 0
        self._has_drafted = self._has_waited = False
        self._timed_from = 0.0

    def must_wait(self, streams: list[Request], in_flight: list[ScheduledBatch]) -> bool:
        """Whether the next step needs the results of those in flight. Comes before each plan."""
        if any(step.drafts or step.output.draft_tokens for step in in_flight):
            return True
        if self._has_drafted:
            return False
        self._choose(streams)
        if not in_flight:
            self._timed_from = self._clock()
        elif self._chosen:
            self._has_waited = True
            return True
        return False

    def plan_drafting(self) -> SchedulerOutput | None:
        """The drafter's step, if it is due."""
        if self._has_drafted or not self._chosen:
            return None
        plan = self.drafter.plan(self._chosen, self._count)
        self._has_drafted = plan is not None
        return plan

    def add_drafts(self, step: ScheduledBatch) -> None:
        """To a step that is otherwise complete."""
        step.is_round = self._has_waited or bool(self._chosen)
        chosen, self._chosen = set(self._chosen), []
        self._has_drafted = self._has_waited = False
        for span, request in enumerate(step.requests[: step.streams] if chosen else ()):
            if request in chosen:
                count = min(self._count, step.room_for_draft(request), MOST_SPANS - len(step.output.spans))
                if count > 0 and (draft := self._draft(request, count)):
                    step.add_draft(span, draft)

    def settle(self, step: ScheduledBatch, outcome: RunnerOutput) -> tuple[RunnerOutput, list[AcceptedToken]]:
        """The step's outcome as it would be without drafts, and the tokens that come on top."""
        gains: list[AcceptedToken] = []
        drawn = iter(outcome.tokens)
        own = {n: next(drawn) for n, (span, _) in enumerate(step.spans()) if span.sampling is not None}
        for span, draft in step.drafts.items():
            request, found = step.requests[span], RowOutput([own[span], *islice(drawn, len(draft))])
            if request.finished:
                continue
            # Tokens from NaN logits are dropped. If the request gets that far, a later step fails it there.
            finite = found.tokens.index(NO_TOKEN) if NO_TOKEN in found.tokens else len(found.tokens)
            if not request.plain:
                found = outcome.details.get(request.row) or RowOutput()
                outcome.details[request.row] = RowOutput(found.tokens[:1], found.logprobs[:1])
            gains += self._check(request, draft, RowOutput(found.tokens[:finite], found.logprobs))
        now = self._clock()
        self._time(step, len(gains), now - self._timed_from)
        self._timed_from = now
        return RunnerOutput([*own.values()], outcome.details), gains

    def _choose(self, streams: list[Request]) -> None:
        self._chosen = []
        if 0 < len(streams) <= MOST_STREAMS and self.payoff.allows(len(streams)):
            self._count = min(self._most_tokens, MOST_SPANS // len(streams) - 1)
            self._chosen = [r for r in streams if _takes_draft(r) and self.drafter.may_draft(r, self._count)]

    def _draft(self, request: Request, count: int) -> list[int]:
        stops = request.sampling.stop_token_ids  # nothing is sampled after one
        return list(takewhile(lambda token: token not in stops, self.drafter.draft(request, count)))

    def _check(self, request: Request, draft: list[int], found: RowOutput) -> list[AcceptedToken]:
        """A grammar may have left fewer samples than one for each drafted token and one more."""
        kept = 0
        while kept + 1 < len(found.tokens) and draft[kept] == found.tokens[kept]:
            kept += 1
        request.speculation.note_check(kept, len(request.tokens))
        self._stats.spec_drafts_total += 1
        self._stats.spec_drafted_tokens_total += len(draft)
        self._stats.spec_accepted_tokens_total += kept
        return [
            AcceptedToken(request, found.tokens[n], found.logprobs[n] if found.logprobs else None)
            for n in range(1, kept + 1)
        ]

    def _time(self, step: ScheduledBatch, gained: int, duration_s: float) -> None:
        if len(step.requests) == step.streams <= MOST_STREAMS:  # a prompt's time says nothing of either kind
            if step.is_round:
                self.payoff.note_round(step.streams, step.streams + gained, duration_s)
            else:
                self.payoff.note_plain(step.streams, duration_s)


def _takes_draft(request: Request) -> bool:
    """Its first token has been dealt with, which may fork or export it, and two or more are still to come."""
    known = len(request.tokens) + request.num_pending_outputs
    has_begun = len(request.tokens) > request.prompt_length
    return has_begun and request.speculation.rests_until <= known < request.max_length - 1
