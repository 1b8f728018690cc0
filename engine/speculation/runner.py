"""The model runner's side of speculation: it drafts before the forward pass, and accepts after sampling.

With speculation, a step has these parts, and the host waits for none of them:

1. The drafter writes each request's draft into the `RowState`.
2. The target model computes each request's last token and its draft as one span, so it reads the context
   once. The span takes its tokens and its true position from the `RowState`.
3. The sampler draws a token at every position, with the seed that a plain step would use there.
4. `Acceptance` keeps the draft tokens that equal those draws, and tells the next step how many it kept.

On a GPU parts 1, 2 and 4 are CUDA graphs. The LM head and the sampler are launched between them, as in a
plain step. `speculator.py` is the scheduler's side.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import zip_longest

from msgspec.structs import replace
from torch import Tensor

from ...common.protocol.engine import Sampling
from ..distributed.collectives import Collectives
from ..kernels.attention.interface import ForwardBatch
from ..models.heads.target_states import TargetStates
from ..runner.async_output import AsyncRunnerOutput
from ..runner.input_batch import HostBatch, download
from ..runner.row_state import RowState
from ..sampling.sampler import Sampler
from ..scheduler.output import ProcessorInput, SchedulerOutput, Speculation, TokenSpan, draft_placeholders
from .acceptance import Acceptance
from .drafter import Draft, Drafter


class SpeculationRunner:
    """Adds speculation to the steps of one `ModelRunner`. Every rank has one.

    All ranks have a draft head's `drafter`. Only rank 0 has any other, and it shares the drafts. An earlier
    pipeline stage has no `collectives` here, because it gets the `RowState` from the last stage.
    """

    def __init__(self, row_state: RowState, drafter: Drafter | None, collectives: Collectives | None) -> None:
        self.drafter = drafter
        self.acceptance = Acceptance(row_state)
        self._row_state = row_state
        self._collectives = collectives

    def begin_step(self, step: SchedulerOutput, host: HostBatch, on_drafts: Callable[[Tensor], None]) -> None:
        """Drafts for the step. If the logits processors need the drafts, `on_drafts` gets their download."""
        plan, state = step.speculation, self._row_state
        assert plan is not None
        if exact := [span.row for span, slack in zip_longest(step.spans, plan.slacks) if not slack]:
            state.clear_kept(exact)
        if self.drafter:
            self.drafter.prepare(plan, host)
        spans = zip(step.spans, plan.slacks, strict=False)
        drafts = [Draft(span, slack) for span, slack in spans if len(span.tokens) > 1]
        if self.drafter and step.rank_sizes:
            self.drafter.draft_with_other_ranks(plan, drafts, step.rank_sizes)
        elif self.drafter and drafts:
            self.drafter.draft(plan, drafts)
        if drafts and self._collectives:
            state.share(self._collectives)
            if any(draft.span.row in step.processed_rows for draft in drafts):
                on_drafts(download(state.drafts))

    def new_target_states(self, num_tokens: int) -> TargetStates | None:
        return self.drafter.new_target_states(num_tokens) if self.drafter else None

    def after_forward(self, tokens: Tensor, batch: ForwardBatch, states: TargetStates | None) -> None:
        """Ends the target model's forward pass. A CUDA graph of that pass includes this."""
        if self.drafter:
            self.drafter.observe(tokens, batch, states)
        self._row_state.keep_first_tokens(batch.rows)

    def sample(
        self,
        step: SchedulerOutput,
        sampler: Sampler,
        logits: Tensor,
        inputs: Sequence[ProcessorInput],
        output: AsyncRunnerOutput,
    ) -> Tensor:
        """Returns a token for each draw, and accepts the drafts. Only rank 0 calls it."""
        plan = step.speculation
        assert plan is not None
        if (metadata := sampler.prepare(replace(step, spans=plan.spans_by_draw(step.spans)))) is None:
            return self._row_state.last_sampled[:0]
        tokens, output.logprobs = sampler.sample(logits, metadata, inputs)
        output.extra_sample_rows = metadata.extra_sample_rows
        output.drafts = self.acceptance.accept(step, tokens)
        if plan.returned_states and self.drafter:
            output.draft_states = plan.returned_states, self.drafter.download_states(plan.returned_states)
        return tokens

    def for_warm_up(self, step: SchedulerOutput) -> SchedulerOutput:
        """Adds to a warm-up step what the scheduler would. A leading span of one token is speculative."""
        first = step.spans[0]
        starts = [first.start] if len(first.tokens) == 1 else []
        plan = Speculation(
            self._row_state.max_drafts, [0] * len(starts), [0] * len(step.spans), starts=starts
        )
        return replace(step, speculation=plan)

    def warm_up_round(self, num_requests: int) -> SchedulerOutput:
        """Returns a warm-up step in which each span has a draft of one token, on the scratch row."""
        span = TokenSpan(self._row_state.scratch_row, 1, [0, *draft_placeholders(1)], Sampling(1))
        plan = Speculation(self._row_state.max_drafts, [0] * num_requests, [None] * num_requests)
        plan.starts = [span.start] * num_requests
        if self.drafter:
            self.drafter.plan_warm_up(plan)
        return SchedulerOutput([span] * num_requests, speculation=plan)

    def run_uncaptured(self) -> None:
        """Launches the kernels that `capture_graphs` would capture, so that they are compiled."""
        if self.drafter:
            self.drafter.run_uncaptured()

    def capture_graphs(self) -> None:
        self.acceptance.call.capture()
        if self.drafter:
            self.drafter.capture_graphs()

    def for_another_executor(self, num_sms: int | None) -> "SpeculationRunner":
        """Returns a copy with its own inputs and graphs. See `ModelRunner.for_another_executor`."""
        other = copy.copy(self)
        other.acceptance = Acceptance(self._row_state)
        other.drafter = self.drafter and self.drafter.for_another_executor(num_sms)
        return other
