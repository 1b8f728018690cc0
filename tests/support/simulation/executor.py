"""Executors that run the stand-in model of `model.py`. Their KV pages hold token ids, not keys and values.

Unit tests step a `StandInExecutor` by hand, and the simulated workers use a `TimedExecutor`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from twostroke.deploy.simulator.model import NUM_LAYER_SLICES, PAGE_SIZE, VOCAB_SIZE
from twostroke.engine.kv_cache.specs import KvCacheSpecs, SlidingWindowSpec
from twostroke.engine.request import sampling_of
from twostroke.engine.scheduler.output import (
    LAST_SAMPLED,
    ProcessorInput,
    RunnerOutput,
    SchedulerOutput,
    TokenSpan,
)
from twostroke.engine.speculation.draft_model import ModelDrafter, passes_of
from twostroke.engine.speculation.speculator import MAX_SPEC_REQUESTS, Speculator

from .model import drafted_token, logprobs_of, next_state, next_token, processed_token
from .oracle import Violation

_UNWRITTEN = -7


class StandInExecutor:
    """Runs a step only when its result is asked for, which is as late as a real device could run it.

    A step whose KV is sent slice by slice needs one call of `result` for each layer slice.
    """

    needs_polling = True

    def __init__(
        self, pages: int, kv_specs: KvCacheSpecs, draw: Callable[[Sequence[int], int], int] = next_token
    ) -> None:
        """The first layer group must have full attention, because the context is read from its pages."""
        self._windows = [spec.window if isinstance(spec, SlidingWindowSpec) else 0 for spec in kv_specs.paged]
        self._state_groups = kv_specs.state_groups
        self._kept_contexts: dict[int, list[int]] = {}  # each row's, in place of its last hidden state
        self.draft: StandInExecutor | None = None
        self._draw = draw
        self.memory = [[_UNWRITTEN] * PAGE_SIZE for _ in range(pages)]
        self.plans: list[SchedulerOutput] = []
        self.paused = False
        self._queued: deque[SchedulerOutput] = deque()
        self._layer_slices_done = 0
        self._memory_after_step = self.memory  # what the finished layer slices have written
        self._tables: dict[tuple[int, int], list[int]] = defaultdict(list)  # by row and group
        self._last_sampled: dict[int, int] = {}
        self._inputs: dict[tuple[int, int], ProcessorInput] = {}  # by row and position
        self._histories: dict[int, tuple[list[int], list[int]]] = {}  # each row's prompt and output

    def forward(self, plan: SchedulerOutput, track_completion: bool) -> None:
        self.plans.append(plan)
        self._queued.append(plan)

    def forward_done(self) -> bool:
        return not self.paused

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

    def result(self) -> RunnerOutput | None:
        if self.paused:
            return None
        if self.draft and self._queued[0].draft_tokens:
            return self.draft._run_draft(self._queued.popleft())
        if self._queued[0].reports_layer_progress and self._layer_slices_done < NUM_LAYER_SLICES - 1:
            if not self._layer_slices_done:
                self._memory_after_step = list(map(list.copy, self.memory))
                self._run(self._queued[0], self._memory_after_step, dict(self._last_sampled))
            self._layer_slices_done += 1
            return None
        self._layer_slices_done = 0
        return self._run(self._queued.popleft(), self.memory, self._last_sampled)

    def _run_draft(self, plan: SchedulerOutput) -> RunnerOutput:
        passes = [self._run(each, self.memory, self._last_sampled).tokens for each in passes_of(plan)]
        return RunnerOutput([token for tokens in passes for token in tokens])

    def _run(
        self, plan: SchedulerOutput, memory: list[list[int]], last_sampled: dict[int, int]
    ) -> RunnerOutput:
        """Writes each span's tokens into its pages, and samples from the context that the pages hold."""
        output, contexts = RunnerOutput([]), []
        for update in plan.page_updates:
            table = self._tables[update.row, update.group]
            table += [0] * (update.first - len(table))
            table[update.first :] = update.pages
        for source, target in plan.page_copies:
            memory[target][:] = memory[source]
        for index, span in enumerate(plan.spans):
            if index in plan.resampled_spans:
                context = self._kept_contexts[span.row]
            else:
                context = self._run_span(span, memory, last_sampled)
            if index in plan.kept_spans:
                self._kept_contexts[span.row] = context
            contexts.append(context)
            if span.sampling is not None:
                tokens = self._sample_span(plan, span, context)
                output.tokens.append(tokens[0])
                last_sampled[span.row] = tokens[-1]
                if len(tokens) > 1:
                    output.extra_samples[span.row] = tokens[1:]
                if span.sampling.scoring:
                    output.logprobs.setdefault(span.row, []).extend(logprobs_of(context, t) for t in tokens)
        for scored in plan.prompt_logprobs:
            span = plan.spans[scored.span]
            for length, token in enumerate(scored.tokens, span.start + scored.offset + 1):
                assert span.start < length <= span.start + len(span.tokens)
                logprobs = logprobs_of(contexts[scored.span][:length], token)
                output.prompt_logprobs.setdefault(span.row, []).append(logprobs)
        for index in plan.embedded:
            output.embeddings[plan.spans[index].row] = list(map(float, contexts[index]))
        for source, target in plan.checkpoint_copies:
            memory[target][:] = memory[source]
        return output

    def _run_span(self, span: TokenSpan, memory: list[list[int]], last_sampled: dict[int, int]) -> list[int]:
        """Runs a span through every layer group, and returns its context. A wrong state alters that."""
        table, context = self._tables[span.row, 0], []
        for position, token in enumerate(span.tokens, span.start):
            known = last_sampled[span.row] if token == LAST_SAMPLED else token
            memory[table[position // PAGE_SIZE]][position % PAGE_SIZE] = known
        for page in table:
            context += memory[page]
        del context[span.start + len(span.tokens) :]
        for group in range(1, len(self._windows)):
            self._run_group(group, span, context, memory)
        if self._state_groups:
            expected = next_state(0, context)
            context[0] += sum(abs(state - expected) for state in self._advance_state(span, context, memory))
        return context

    def _advance_state(self, span: TokenSpan, context: list[int], memory: list[list[int]]) -> list[int]:
        """Applies the span to each page of the row's recurrent state, and returns their new values.

        Each page stores its value plus an offset of its own, so that a page in the wrong place is noticed.
        """
        states = []
        for group in self._state_groups:
            for index, page in enumerate(self._tables[span.row, group]):
                offset = 1000 * group + index
                state = next_state(memory[page][0] - offset if span.start else 0, context[span.start :])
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
            return [self._draw(context, span.sampling.seed)] * span.sampling.samples
        (prompt, output), params = self._histories[given.row], given.sampling
        output = [*output, *given.draft]
        if (prompt + output, len(context), len(output)) != (context, given.position, given.num_output_tokens):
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

    def __init__(self, worker, before_end: Callable[[], None], alter: Callable[[RunnerOutput], None]) -> None:
        """`before_end` is called when a step is about to end, and `alter` may then change its output."""
        super().__init__(worker.spec.num_pages, worker.spec.config.kv_specs)
        self._worker = worker
        self._world = worker.world
        self._before_end = before_end
        self._alter = alter
        self._ends_before_masks = False

    def forward(self, plan: SchedulerOutput, track_completion: bool) -> None:
        super().forward(plan, track_completion)
        self._ends_before_masks = track_completion and self._world.random.random() < 0.3

    def forward_done(self) -> bool:
        return self._ends_before_masks

    def sample(self, *arguments) -> None:
        super().sample(*arguments)
        world, host = self._world, self._worker.host
        delay_s = world.jitter(world.scenario.step_s)
        if world.hits("step hung", host):
            delay_s += world.scenario.watchdog_s + world.jitter(1)
        else:
            delay_s += world.hits("step slow", host)
        self._pause(delay_s)

    def result(self) -> RunnerOutput | None:
        if self.paused:
            return None
        self._before_end()
        if (output := super().result()) is None:  # Only one layer slice has ended.
            self._pause(self._world.jitter(self._world.scenario.step_s))
        else:
            self._alter(output)
        return output

    def _pause(self, delay_s: float) -> None:
        self.paused = True
        self._worker.later(delay_s, self._resume)

    def _resume(self) -> None:
        self.paused = False


def add_draft_model(scheduler, executor: StandInExecutor, pages: int, clock: Callable[[], float]) -> None:
    """Turns on speculative decoding with the stand-in draft model, whose KV pool has `pages` pages."""
    config = replace(scheduler.config, max_running=MAX_SPEC_REQUESTS)
    executor.draft = StandInExecutor(pages, config.kv_specs, drafted_token)
    drafter = ModelDrafter(config, pages, VOCAB_SIZE)
    scheduler.speculator = Speculator(drafter, config.draft_tokens, scheduler.stats, clock)
