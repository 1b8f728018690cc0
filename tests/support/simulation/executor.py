"""Executors that run the stand-in model of `model.py`. Their KV pages hold token ids, not keys and values.

Unit tests step a `StandInExecutor` by hand, and the simulated workers use a `TimedExecutor`.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field

from twostroke.deploy.simulator.model import NUM_LAYER_SLICES, PAGE_SIZE, VOCAB_SIZE
from twostroke.engine.kv_cache.specs import KvCacheSpecs, SlidingWindowSpec
from twostroke.engine.request import sampling_of
from twostroke.engine.sampling.seeding import NO_TOKEN
from twostroke.engine.scheduler.output import (
    LAST_SAMPLED,
    ProcessorInput,
    RunnerOutput,
    SchedulerOutput,
    TokenSpan,
)

from .model import logprobs_of, next_state, next_token, processed_token, tokens_of
from .oracle import Violation

_UNWRITTEN = -7


@dataclass
class _Row:
    """What the device keeps for a row between steps, as in `RowState` and in a recurrent layer."""

    last_sampled: int = 0
    draft: list[int] = field(default_factory=list)  # shorter than planned if the drafter found no token
    num_kept: int = 0
    unapplied: list[int] = field(default_factory=list)  # its latest speculative span, for a recurrent state


class StandInExecutor:
    """Runs a step only when its result is asked for, which is as late as a real device could run it.

    A step whose KV is sent slice by slice needs one call of `result` for each layer slice.
    """

    needs_polling = True

    def __init__(self, pages: int, kv_specs: KvCacheSpecs) -> None:
        """The first layer group must have full attention, because the context is read from its pages."""
        self._windows = [spec.window if isinstance(spec, SlidingWindowSpec) else 0 for spec in kv_specs.paged]
        self._state_groups = kv_specs.state_groups
        self._kept_contexts: dict[int, list[int]] = {}  # each row's, in place of its last hidden state
        self.drafter = None  # one of `drafters.py`, or a `StandInHead`
        self.images = None  # a `StandInImages`
        self._is_nan: Callable[[int, int], bool] = lambda row, length: False
        self._drafted: SchedulerOutput | None = None
        self.memory = [[_UNWRITTEN] * PAGE_SIZE for _ in range(pages)]
        self.head_memory = deepcopy(self.memory) if kv_specs[0].layout.draft_head else []  # see draft_head.py
        self.layout = kv_specs[0].layout
        self.plans: list[SchedulerOutput] = []
        self.paused = False
        self._queued: deque[SchedulerOutput] = deque()
        self._layer_slices_done = 0
        self._memory_after_step = self.memory  # what the finished layer slices have written
        self._tables: dict[tuple[int, int], list[int]] = defaultdict(list)  # by row and group
        self._rows: dict[int, _Row] = defaultdict(_Row)
        self._inputs: dict[tuple[int, int], ProcessorInput] = {}  # by row and position
        self._histories: dict[int, tuple[list[int], list[int]]] = {}  # each row's prompt and output

    def forward(self, plan: SchedulerOutput, track_completion: bool) -> None:
        self.plans.append(plan)
        self._queued.append(plan)

    def forward_done(self) -> bool:
        return not self.paused

    def drafts(self) -> dict[int, list[int]] | None:
        if self.paused:
            return None
        self._draft_once(self._queued[0])
        return {row: state.draft for row, state in self._rows.items()}

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        assert plan is self._queued[0]
        self._inputs = {(given.row, given.position): given for given in inputs}
        for given in inputs:
            prompt, output = (given.prompt, []) if given.prompt else self._histories[given.row]
            self._histories[given.row] = prompt, output + given.new_output

    def layer_slices_done(self) -> int:
        return self._layer_slices_done

    def page_at_slice(self, page: int, layer_slice: int) -> list[int]:
        """Returns the page as a transport would now read it in this layer slice."""
        return (self._memory_after_step if layer_slice < self._layer_slices_done else self.memory)[page]

    def head_page(self, row: int, position: int) -> list[int]:
        """Returns the draft head's part of the page in which a row has this position."""
        return self.head_memory[self._tables[row, 0][position // PAGE_SIZE]]

    def result(self) -> RunnerOutput | None:
        if self.paused:
            return None
        self._draft_once(self._queued[0])
        if self._queued[0].reports_layer_progress and self._layer_slices_done < NUM_LAYER_SLICES - 1:
            if not self._layer_slices_done:
                self._memory_after_step = list(map(list.copy, self.memory))
                self._run(self._queued[0], self._memory_after_step, deepcopy(self._rows))
            self._layer_slices_done += 1
            return None
        self._layer_slices_done = 0
        return self.run_now(self._queued.popleft())

    def run_now(self, plan: SchedulerOutput) -> RunnerOutput:
        return self._run(plan, self.memory, self._rows)

    def context_after(self, span: TokenSpan) -> list[int]:
        """Runs one span by itself, as a draft model's pass does."""
        return self._run_span(span, self.memory)

    def _draft_once(self, plan: SchedulerOutput) -> None:
        """Begins a step as `SpeculationRunner.begin_step` does."""
        if (speculation := plan.speculation) is None or plan is self._drafted:
            return
        self._drafted = plan
        self.drafter.prepare(speculation)
        for index, span in enumerate(plan.spans):
            row = self._rows[span.row]
            if not any(speculation.slacks[index : index + 1]):
                row.num_kept = 0
            if span.draft_length:
                first = self._resolve(plan, index, self._rows, length=1)
                last_accepted = row.draft[row.num_kept - 2] if row.num_kept > 1 else None
                row.draft = self.drafter.draft(speculation, first, span.draft_length, last_accepted)

    def _resolve(
        self, plan: SchedulerOutput, index: int, rows: dict[int, _Row], length: int | None = None
    ) -> TokenSpan:
        """Returns a span, or its first `length` tokens, with its true start and without placeholders."""
        span, row = plan.spans[index], rows[plan.spans[index].row]
        slack = sum(plan.speculation.slacks[index : index + 1]) if plan.speculation else 0
        if not 0 <= row.num_kept <= slack:
            raise Violation(f"wrong pages: {span} has a slack of {slack}, and its row kept {row.num_kept}")
        stored = [row.last_sampled, *row.draft, *[0] * len(span.tokens)]
        tokens = [stored[LAST_SAMPLED - token] if token < 0 else token for token in span.tokens[:length]]
        return TokenSpan(span.row, span.start - slack + row.num_kept, tokens, span.sampling)

    def _run(self, plan: SchedulerOutput, memory: list[list[int]], rows: dict[int, _Row]) -> RunnerOutput:
        """Writes each span's tokens into its pages, and samples from the context that the pages hold."""
        output, contexts = RunnerOutput([]), []
        if self.images:
            self.images.begin_step(plan)
        for update in plan.page_updates:
            table = self._tables[update.row, update.group]
            table += [0] * (update.first - len(table))
            table[update.first :] = update.pages
        has_head = self.head_memory and memory is self.memory  # The head runs after the last layer slice.
        for source, target in plan.page_copies:
            memory[target][:] = memory[source]
            if has_head:
                self.head_memory[target][:] = self.head_memory[source]
        num_speculative = len(plan.speculation.slacks) if plan.speculation else 0
        for index in range(len(plan.spans)):
            span, row = self._resolve(plan, index, rows), rows[plan.spans[index].row]
            if index in plan.resampled_spans:
                context = self._kept_contexts[span.row]
            else:
                span = self.images.with_features(plan, span, output) if self.images else span
                context = self._run_span(span, memory)
                if self.images:
                    self.images.check_position(span.row, context)
                if self.drafter and memory is self.memory:
                    self.drafter.observe(index, span, tokens_of(context))
                self._run_state(span, context, memory, row, index < num_speculative)
                row.num_kept = int(plan.speculation is not None)
            if index < num_speculative:  # A draw at a wrong position has the wrong noise.
                context[0] += plan.speculation.starts[index] != span.start
            if index in plan.kept_spans:
                self._kept_contexts[span.row] = context
            contexts.append(context)
            if plan.spans[index].draft_length:
                self._verify(plan, span, context, row, output)
            elif span.sampling is not None:
                row.last_sampled = self._sample(plan, span, context, output)
            elif self._is_nan(span.row, len(context)):
                output.nan_rows.add(span.row)
        for scored in plan.prompt_logprobs:
            span = plan.spans[scored.span]
            for length, token in enumerate(scored.tokens, span.start + scored.offset + 1):
                assert span.start < length <= span.start + len(span.tokens)
                logprobs = logprobs_of(contexts[scored.span][:length], token)
                output.prompt_logprobs.setdefault(span.row, []).append(logprobs)
        for index in plan.embedded:
            output.embeddings[plan.spans[index].row] = list(map(float, contexts[index]))
        if has_head:
            output.draft_states = self.drafter.returned_states()
        for source, target in plan.checkpoint_copies:
            memory[target][:] = memory[source]
        return output

    def _sample(
        self, plan: SchedulerOutput, span: TokenSpan, context: list[int], output: RunnerOutput
    ) -> int:
        """Adds the tokens that follow `context` to the output, and returns the last sample's."""
        tokens = self._sample_span(plan, span, context)
        output.tokens.append(NO_TOKEN if self._is_nan(span.row, len(context)) else tokens[0])
        if len(tokens) > 1:
            output.extra_samples[span.row] = tokens[1:]
        if span.sampling.scoring:
            output.logprobs.setdefault(span.row, []).extend(logprobs_of(context, t) for t in tokens)
        return tokens[-1]

    def _verify(
        self, plan: SchedulerOutput, span: TokenSpan, context: list[int], row: _Row, output: RunnerOutput
    ) -> None:
        """Samples after each token of the span, and accepts its draft as `Acceptance` does."""
        sampled = [
            self._sample(plan, span, context[: n + 1], output) for n in range(span.start, len(context))
        ]
        limit = min(len(row.draft), plan.speculation.num_valid.get(span.row, len(sampled)) - 1)
        num_accepted, reported = 0, output.tokens[-len(sampled) :]
        while (
            num_accepted < limit
            and row.draft[num_accepted] == reported[num_accepted]
            and reported[num_accepted + 1] != NO_TOKEN
        ):
            num_accepted += 1
        row.last_sampled, row.num_kept = sampled[num_accepted], 1 + num_accepted
        output.drafts[span.row] = len(row.draft), num_accepted

    def _run_span(self, span: TokenSpan, memory: list[list[int]]) -> list[int]:
        """Runs a span through every group of attention layers, and returns its context."""
        table, context = self._tables[span.row, 0], []
        for position, token in enumerate(span.tokens, span.start):
            memory[table[position // PAGE_SIZE]][position % PAGE_SIZE] = token
        for page in table:
            context += memory[page]
        del context[span.start + len(span.tokens) :]
        for group in range(1, len(self._windows)):
            self._run_group(group, span, context, memory)
        return context

    def _run_state(
        self, span: TokenSpan, context: list[int], memory: list[list[int]], row: _Row, is_speculative: bool
    ) -> None:
        """Runs a span through the recurrent layers. A wrong state alters its context.

        A speculative span applies only the tokens that were kept of the one before it.
        """
        if not self._state_groups:
            return
        tokens, end = span.tokens, len(context)
        if is_speculative:
            tokens, row.unapplied, end = row.unapplied[: row.num_kept], span.tokens, span.start
        expected = next_state(0, context[:end])
        context[0] += sum(abs(state - expected) for state in self._advance_state(span, tokens, memory))

    def _advance_state(self, span: TokenSpan, tokens: list[int], memory: list[list[int]]) -> list[int]:
        """Applies `tokens` to each page of the row's recurrent state, and returns their new values.

        Each page stores its value plus an offset of its own, so that a page in the wrong place is noticed.
        """
        states = []
        for group in self._state_groups:
            for index, page in enumerate(self._tables[span.row, group]):
                offset = 1000 * group + index
                state = next_state(memory[page][0] - offset if span.start else 0, tokens)
                memory[page][:] = [state + offset] * PAGE_SIZE
                states.append(state)
        return states

    def _run_group(self, group: int, span: TokenSpan, context: list[int], memory: list[list[int]]) -> None:
        """Writes the span into one more layer group, and checks every earlier position that it attends to.

        Each group adds its own offset to the token ids, so that a page of the wrong group is noticed.
        """
        table, window = self._tables[span.row, group], self._windows[group]
        for position in range(max(0, span.start + 1 - window) if window else 0, len(context)):
            page, code = memory[table[position // PAGE_SIZE]], context[position] + group * VOCAB_SIZE
            if position >= span.start:
                page[position % PAGE_SIZE] = code
            elif page[position % PAGE_SIZE] != code:
                raise Violation(f"wrong pages: group {group} holds {page} at token {position} of {context}")

    def _sample_span(self, plan: SchedulerOutput, span: TokenSpan, context: list[int]) -> list[int]:
        """Returns a token for each sample. A position without a processor input is sampled unprocessed."""
        given = self._inputs.get((span.row, len(context))) if span.row in plan.processed_rows else None
        if given is None:
            return [next_token(context, span.sampling.seed)] * span.sampling.samples
        (prompt, output), params = self._histories[given.row], given.sampling
        output = [*output, *given.draft]
        if (prompt + output, len(context), len(output)) != (
            tokens_of(context),
            given.position,
            given.num_output_tokens,
        ):
            raise Violation(
                f"wrong pages: they hold {context}, but the sampler was given {prompt} and {output}"
            )
        samples = (
            [sampling_of(params, each) for each in range(params.samples)] if params.samples > 1 else [params]
        )
        return [processed_token(context, sampling, len(output), given.mask) for sampling in samples]


class TimedExecutor(StandInExecutor):
    """The executor of a `FaultyWorker`. Each step takes virtual time, and may be slow or hang."""

    needs_polling = False

    def __init__(self, worker, before_end: Callable[[], None], is_nan: Callable[[int, int], bool]) -> None:
        """`before_end` is called when a step is about to end, and `is_nan` gets a row and its length."""
        super().__init__(worker.spec.num_pages, worker.spec.config.kv_specs)
        self._worker = worker
        self._world = worker.world
        self._before_end = before_end
        self._is_nan = is_nan
        self._ends_before_masks = False

    def forward(self, plan: SchedulerOutput, track_completion: bool) -> None:
        super().forward(plan, track_completion)
        self._ends_before_masks = track_completion and self._world.random.random() < 0.3

    def forward_done(self) -> bool:
        return self._ends_before_masks

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        super().sample(plan, inputs)
        world, host = self._world, self._worker.host
        delay_s = world.jitter(world.scenario.step_s)
        if world.hits("step hung", host):
            delay_s += world.scenario.watchdog_s + world.jitter(1)
        else:
            delay_s += world.hits("step slow", host)
        if group := self._worker.group:
            self.paused = True
            group.run_step(self._worker.spec.dp_rank, plan, delay_s, self._pause)
        else:
            self._pause(delay_s)

    def result(self) -> RunnerOutput | None:
        if self.paused:
            return None
        if self._queued[0].spans:  # An idle step is not among the scheduler's batches.
            self._before_end()
        if (output := super().result()) is None:  # Only one layer slice has ended.
            self._pause(self._world.jitter(self._world.scenario.step_s))
        return output

    def _pause(self, delay_s: float) -> None:
        self.paused = True
        self._worker.later(delay_s, self._resume)

    def _resume(self) -> None:
        self.paused = False
