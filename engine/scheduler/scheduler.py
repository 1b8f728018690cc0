"""Decides what each step computes. Holds no tensors and does no I/O.

There are no phases here. A request knows some tokens and has KV for fewer, and a step closes the gap:
by one token when it decodes, by a chunk when it reads a prompt or recovers from a retraction.
"""

import time
from collections.abc import Callable
from itertools import chain

from ...common.protocol.engine import EngineStats, Logprobs, TokenEvent, pack_logprobs
from ..handoff import PrefillResult
from ..kv_cache.page_pool import PagePool
from ..nan_guard import NanGuard
from ..request import Request
from ..speculation.speculator import AcceptedToken, Speculator
from .batch import BatchKind, ScheduledBatch
from .config import TOKENS_BESIDE_STREAMS, SchedulerConfig
from .output import RowOutput, RunnerOutput
from .prefill_budget import PrefillBudget
from .queues import Queues


class Scheduler(Queues):
    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        stats: EngineStats,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(config, pool, stats, clock)
        self.pace = PrefillBudget(config.gap_target_s)
        self.speculator: Speculator | None = None
        self.nan_guard = NanGuard(self, self._finish)

    def add_prefilled(self, request: Request, result: PrefillResult) -> None:
        """Takes a request whose claimed pages were filled elsewhere, with the tokens chosen there."""
        self.allocator.attach_pages(request)
        request.cached_tokens = result.cached_tokens
        if request.prompt_logprobs is not None:
            request.prompt_logprobs = list(result.prompt_logprobs)
        request.num_computed_tokens = request.num_scheduled_tokens = request.next_scored = (
            request.prompt_length
        )
        self.allocator.cache_full_pages(request)
        self.prefilled.append(request)
        self.stages.enter(request, "queue")
        self._deliver(request, RowOutput(result.first_tokens, list(result.logprobs)))

    def schedule(self, work: BatchKind = BatchKind.ALL) -> ScheduledBatch | None:
        """The next step: every decoding request, then prompt chunks, oldest first."""
        for request in [request for request in self.waiting_for_grammar if not request.awaits_mask]:
            del self.waiting_for_grammar[request]
            self.add(request)
        if self.prefilled and self._free_rows:
            self._start_arrived()
        if not self._make_room_to_decode():
            return None
        step, reading, streams = ScheduledBatch(self.allocator, work), [], []
        takes_streams = work is not BatchKind.PREFILL
        for request in self.running if work is BatchKind.ALL else self._free_for(work):
            known = len(request.tokens) + request.num_pending_outputs
            if known - request.num_scheduled_tokens > 1:
                reading.append(request)
            elif takes_streams and known < request.max_length and (request.plain or not request.skips_step):
                streams.append(request)
        if speculator := self.speculator if takes_streams else None:
            in_flight = [other for other in self._in_flight if other.work is not BatchKind.PREFILL]
            # While a prompt is read here, steps are long, and must follow each other without a pause.
            if speculator.must_wait([] if reading and work is BatchKind.ALL else streams, in_flight):
                return None
            if drafting := speculator.plan_drafting():
                step.output = drafting
                self._in_flight.append(step)
                return step
        for request in streams:
            step.add(request, 1)
        step.streams = len(streams)
        if work is not BatchKind.DECODE:
            self._add_prompts(step, reading)
        if speculator:
            speculator.add_drafts(step)
        if not step.requests:
            return None
        self._in_flight.append(step)
        return step

    def note_blocks(self, step: ScheduledBatch, blocks: int) -> None:
        """The step has written the KV of this many blocks of layers."""
        for span, request in step.spans():
            if request.on_blocks is not None and not request.finished:
                request.on_blocks(span.start + len(span.tokens), blocks)

    def update_from_output(self, step: ScheduledBatch, outcome: RunnerOutput, duration_s: float) -> None:
        """Takes the result of the oldest step in flight on its lane."""
        self._in_flight.remove(step)
        if self.speculator is None or step.work is BatchKind.PREFILL:
            self._commit_spans(step, outcome, duration_s)
        elif step.output.draft_tokens:
            self.speculator.drafter.commit(outcome)
        else:
            outcome, gains = self.speculator.settle(step, outcome)
            self._commit_spans(step, outcome, duration_s)
            self._commit_gains(gains)
        if self._tiers is not None:
            self._tiers.note_step(duration_s)

    def _commit_spans(self, step: ScheduledBatch, outcome: RunnerOutput, duration_s: float) -> None:
        self.nan_guard.check(step, outcome)
        tokens, size = iter(outcome.tokens), self.config.page_size
        self.stats.generation_tokens_total += len(outcome.tokens)
        if step.work is not BatchKind.PREFILL:  # it ends in the middle of the streams' gap
            self.stages.note_step(len(outcome.tokens))
        self.pace.note_step(step.prompt_tokens, step.is_paced, duration_s)
        self.pool.release([source for source, _ in step.output.page_copies])
        for span, request in step.spans():
            token = None if span.sampling is None else next(tokens)
            request.steps_in_flight -= 1
            request.num_computed_tokens = span.start + len(span.tokens)
            if span.start < request.prompt_length:
                prompt_end = min(request.num_computed_tokens, request.prompt_length)
                self.stats.prompt_tokens_computed_total += prompt_end - span.start
                if prompt_end == request.prompt_length < request.max_length - 1 and not request.will_fork:
                    self.stages.enter(request, "decode")
            if request.finished:
                self._release(request)
            elif not request.plain:
                detail = outcome.details.get(span.row) or RowOutput()
                if token is not None:
                    self.stats.generation_tokens_total += len(detail.tokens) - 1
                    request.num_computed_tokens -= (
                        not detail.tokens
                    )  # it missed its choice: see `ScheduledBatch.choices`
                self._progress(request, detail)
            elif token is None or request.on_progress is not None:
                self._progress(request, RowOutput([] if token is None else [token]))
            else:
                if request.num_computed_tokens // size > request.kv.num_cached_pages:
                    self.allocator.cache_full_pages(request)
                request.num_pending_outputs -= 1
                self._append(request, token, None)

    def _commit_gains(self, gains: list[AcceptedToken]) -> None:
        """Each is what one more step would have brought. They come at once, so they have no gap."""
        for request, token, logprobs in gains:
            if request.finished:  # another of its samples has turned NaN
                continue
            request.num_computed_tokens = request.num_scheduled_tokens = len(request.tokens)
            self.allocator.cache_full_pages(request)
            self._append(request, token, logprobs)
        if gains:
            self.stats.generation_tokens_total += len(gains)
            self.stats.timings.token_gaps_s.add(0, len(gains))

    def _free_for(self, work: BatchKind) -> list[Request]:
        """Nothing orders one lane's steps after another's, so a request changes lanes only after a commit."""
        elsewhere = {
            request for step in self._in_flight if step.work is not work for request in step.requests
        }
        return [request for request in self.running if request not in elsewhere]

    def _add_prompts(self, step: ScheduledBatch, reading: list[Request]) -> None:
        budget, spent, has_streams, is_paced = self.config.chunk_tokens, 0, bool(step.requests), False
        if step.work is BatchKind.PREFILL and any(request.will_decode_next for request in self.running):
            budget = min(budget, TOKENS_BESIDE_STREAMS)
        for request in chain(reading, self._admitted()):
            if request.is_paced and has_streams:
                budget, is_paced = min(budget, self.pace.tokens), True
            count = len(request.tokens) - request.num_scheduled_tokens
            if self.config.split_prompts:
                count = min(count, budget - spent)
            if (
                request.num_scheduled_tokens + count > request.kv.num_allocated_tokens
            ):  # a window's pages come as the prompt is read
                assured = self.allocator.pages_for(request.num_scheduled_tokens + 1) * self.config.page_size
                count = min(
                    count,
                    max(assured, self.allocator.max_tokens(request, len(self.running)))
                    - request.num_scheduled_tokens,
                )
            if spent and not 0 < count <= budget - spent:
                break
            step.add(request, count)
            spent += count
            if spent >= budget:
                break
        step.prompt_tokens, step.is_paced = spent, is_paced

    def _progress(self, request: Request, detail: RowOutput) -> None:
        self.allocator.cache_full_pages(request)
        self._gather_scores(request, detail)
        if request.on_progress is not None:
            request.on_progress(detail.tokens, detail.logprobs)
        if detail.embedding is not None:
            event = TokenEvent(
                request.request_id, request.attempt, 0, None, "stop", request.cached_tokens or 0
            )
            event.embedding = detail.embedding
            self.outbox.append((request, event))
            self.end_sample(request, 0)
        elif detail.tokens and not request.finished:
            request.num_pending_outputs -= 1
            self._deliver(request, detail)

    def _gather_scores(self, request: Request, detail: RowOutput) -> None:
        if request.prompt_logprobs is not None:
            request.prompt_logprobs += map(pack_logprobs, detail.prompt_logprobs)

    def _deliver(self, request: Request, detail: RowOutput) -> None:
        logprobs: list[Logprobs | None] = [*detail.logprobs] or [None] * len(detail.tokens)
        if not request.will_fork:
            self._append(request, detail.tokens[0], logprobs[0])
            return
        is_first = True
        for sample in list(request.samples):
            fork = request.fork(sample)
            self._append(fork, detail.tokens[sample], logprobs[sample])
            if not fork.finished:
                self.allocator.fork(request, fork, is_first)
                fork.num_computed_tokens = fork.num_scheduled_tokens = request.prompt_length
                self.prefilled.append(fork)
                self.stages.enter(fork, "queue")
                is_first = False
        self._finish(request)

    def _append(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        event = request.append(token, logprobs)
        self.outbox.append((request, event))
        if event.finish is not None:
            self.end_sample(request, request.sample)
