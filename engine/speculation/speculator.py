"""The scheduler's side of speculation: it reserves positions for drafts, and learns how many were accepted.

A step drafts, verifies and accepts on the device (see `runner.py`), and the next step is scheduled while it
runs. The scheduler therefore assumes that every draft token in flight will be accepted. A request's counts of
scheduled and pending tokens are upper bounds until `verify` takes back the rejected ones.

A draft token is accepted only if it equals the token that the target model sampled there with the request's
seed, so speculation never changes the output. This module holds no tensors and does no I/O.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from ...common.protocol.engine import EngineStats, Logprobs
from ..request import Request
from ..scheduler.batch import BatchKind, ScheduledBatch
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import RunnerOutput, Speculation, TokenSpan
from .draft_lengths import DraftLengths


class DraftPlanner(Protocol):
    """Schedules what a drafter needs before it can draft for a request. A draft head needs nothing.

    `NgramPlanner` in `ngram.py` and `DraftModelPlanner` in `draft_model_planner.py` implement it.
    """

    def select(self, plan: Speculation, spans: dict[Request, TokenSpan], length: int) -> list[Request]:
        """Adds the drafter's work to `plan`, and returns the requests that can get a draft in this step."""


class AcceptedToken(NamedTuple):
    """The token that the target model sampled after an accepted draft token."""

    request: Request
    token: int
    logprobs: Logprobs | None


class Speculator:
    """Adds drafts to each batch that the scheduler has formed, and takes them out of the batch's results."""

    def __init__(
        self,
        config: SchedulerConfig,
        planner: DraftPlanner | None,
        stats: EngineStats,
        clock: Callable[[], float],
    ) -> None:
        self.planner = planner
        self.lengths = DraftLengths(config.draft_tokens, config.adapts_drafts)
        self._config = config
        self._stats = stats
        self._clock = clock
        self._num_in_flight = 0  # without pdmux's prefill batches
        self._step_started_at = 0.0

    def order_decodes(self, decodes: list[Request]) -> None:
        """Moves the requests whose spans will be speculative to the front, where the kernels expect them."""
        decodes.sort(key=lambda request: not _is_speculative(request, request.num_scheduled_tokens))

    def add_drafts(self, batch: ScheduledBatch) -> None:
        """Adds draft tokens and the runner's instructions to a batch that is otherwise complete."""
        plan = batch.output.speculation = Speculation(self._config.draft_tokens)
        candidates: dict[Request, TokenSpan] = {}
        for span, request in zip(batch.output.spans[: batch.num_decodes], batch.requests, strict=False):
            state = request.speculation
            if not _is_speculative(request, span.start):
                break
            plan.slacks.append(0 if state.last_start is None else span.start - state.last_start)
            if state.can_draft and state.paused_until <= len(request.tokens):
                candidates[request] = span
        if self._config.has_draft_head:
            _plan_head_inputs(batch, plan)
        if plan.slacks and (length := self.lengths.choose(batch.num_decodes, len(candidates))):
            for request in self.planner.select(plan, candidates, length) if self.planner else candidates:
                batch.add_draft(request, candidates[request], length)
        for span, request in batch.spans():
            state = request.speculation
            state.can_draft, state.last_draft_length = span.sampling is not None, batch.drafts.get(request, 0)
        if batch.kind is not BatchKind.PREFILL:
            if not self._num_in_flight:
                self._step_started_at = self._clock()
            self._num_in_flight += 1

    def verify(self, batch: ScheduledBatch, output: RunnerOutput) -> list[AcceptedToken]:
        """Returns the tokens that the drafts gained, and reduces the batch and its output to a plain step.

        Afterwards each decode span has one token and its true start, and `output` has one token for it.
        """
        plan = batch.output.speculation
        assert plan is not None
        spans, accepted, tokens, first = batch.output.spans.copy(), [], [], 0
        for index, (start, request) in enumerate(zip(plan.starts, batch.requests, strict=False)):
            span, length = spans[index], batch.drafts.get(request, 0)
            if length or start != span.start:
                spans[index] = TokenSpan(span.row, start, span.tokens[:1], span.sampling)
            sampled, first = output.tokens[first : first + 1 + length], first + 1 + length
            tokens.append(sampled[0])
            if length and not request.finished and request not in batch.late:
                accepted += self._accept(request, sampled, output)
        output.tokens[:first] = tokens
        batch.output = replace(batch.output, spans=spans)
        for span, request in batch.spans() if output.draft_states else ():
            request.draft_state = output.draft_states.get(span.row, request.draft_state)
        if batch.kind is not BatchKind.PREFILL:
            self._record_step(batch, plan)
        return accepted

    def _accept(self, request: Request, sampled: list[int], output: RunnerOutput) -> list[AcceptedToken]:
        """Takes back a draft's rejected positions. `sampled[n]` is the model's token after n draft tokens."""
        (num_drafted, num_accepted), length = output.drafts[request.row], len(sampled) - 1
        request.num_scheduled_tokens -= length - num_accepted
        request.num_pending_outputs -= length
        self.lengths.record_draft(length, num_accepted)
        if num_drafted:
            if self.lengths.is_adaptive:
                request.speculation.record_draft(num_accepted, len(request.tokens))
            self._stats.spec_drafts_total += 1
            self._stats.spec_drafted_tokens_total += num_drafted
            self._stats.spec_accepted_tokens_total += num_accepted
        logprobs, gained = output.logprobs.get(request.row), range(1, num_accepted + 1)
        return [AcceptedToken(request, sampled[n], logprobs[n] if logprobs else None) for n in gained]

    def _record_step(self, batch: ScheduledBatch, plan: Speculation) -> None:
        """Times the step, unless it had prefill, whose duration says nothing about the cost of a draft."""
        started_at, self._step_started_at = self._step_started_at, self._clock()
        self._num_in_flight -= 1
        if len(batch.requests) == batch.num_decodes > 0 and plan.draft_model_prefill is None:
            length = max(batch.drafts.values(), default=0)
            self.lengths.record_step(batch.num_decodes, length, self._step_started_at - started_at)


def _is_speculative(request: Request, start: int) -> bool:
    """Whether a decode span is speculative, which means that a recurrent state does not take its tokens yet.

    A prompt's last token is not, because a hand-off or a fork copies the state right after it. Nor is a
    position that the state has taken already, and that is only sampled again.
    """
    state = request.kv.state
    return start >= request.prompt_length and (state is None or start >= state.num_tokens)


def _plan_head_inputs(batch: ScheduledBatch, plan: Speculation) -> None:
    """Tells the runner what the draft head reads for each span, and which hidden states leave or enter it."""
    for index, (span, request) in enumerate(batch.spans()):
        state, end = request.speculation, span.start + len(span.tokens)
        if index < len(plan.slacks) and state.can_draft:
            plan.next_tokens.append(None)
            if request.draft_state and state.last_start is None and span.start == request.prompt_length:
                plan.restored_states.append((span.row, request.draft_state))
            continue
        plan.next_tokens += request.tokens[end : end + 1] or [0]
        if end == request.prompt_length and (request.will_fork or request.callbacks.on_progress):
            plan.returned_states.append(span.row)
