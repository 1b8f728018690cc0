"""Decides what each step computes. Holds no tensors and does no I/O.

There are no phases here. A request knows some tokens and has KV for fewer, and a step closes the gap:
by one token when it decodes, by a chunk when it reads a prompt or recovers from a retraction.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

from ..common.messages import EngineStats, Failure, Logprobs, TokenEvent
from .limits import Limits
from .line import Line
from .pace import Pace
from .pages import PagePool
from .paging import Paging
from .plan import Detail, Outcome
from .request import Request
from .stages import Stages
from .step import Step, Work


class Scheduler:
    def __init__(
        self, limits: Limits, pool: PagePool, stats: EngineStats, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.limits = limits
        self.pool = pool
        self.paging = Paging(limits, pool)
        self.pace = Pace(limits.gap_target_s)
        self.stats = stats
        self.stages = Stages(stats, clock)  # it only measures, and no decision depends on it
        self.compiling: dict[Request, None] = {}  # wait for their grammars, where they hold up nobody
        self.waiting: Line[Request] = Line()  # hold no pages
        self.arrived: deque[Request] = deque()  # hold their prompt's pages, and wait for a row
        self.running: dict[Request, None] = {}  # oldest first
        self.next_import: Request | None = None  # waits outside, for the same rows and pages
        self.outbox: list[tuple[Request, TokenEvent]] = []
        self._free_rows = list(reversed(range(limits.max_running)))
        self._in_flight: deque[Step] = deque()

    @property
    def idle(self) -> bool:
        return not (self.compiling or self.waiting or self.arrived or self.running or self._in_flight)

    def add(self, request: Request) -> None:
        self.stages.enter(request, "grammar" if request.awaits_mask else "queue")
        if request.awaits_mask:
            self.compiling[request] = None
        else:
            self.waiting.add(request, request.priority, is_retried=request.attempt > 0)

    def add_computed(self, request: Request, first: Detail) -> None:
        """Takes a request whose claimed pages were filled elsewhere, with the tokens chosen there."""
        request.computed = request.planned = request.next_scored = request.prompt_length
        self.paging.publish(request)
        self.arrived.append(request)
        self.stages.enter(request, "queue")
        self._gather_scores(request, first)
        self._deliver(request, first)

    def abort(self, request: Request, failure: Failure | None = None) -> None:
        """Ends all samples of a request, wherever they are. Its client hears only of a failure."""
        if failure is not None and request.samples:
            position = len(request.tokens) - request.output_start
            event = TokenEvent(request.request_id, request.attempt, position, None, failure=failure)
            self.outbox.append((request, event))
        for sample in list(request.samples):
            self.end_sample(request, sample)

    def could_never_fit(self, request: Request, lost_pages: int) -> bool:
        """It would then hold up every request behind it."""
        return self.paging.pages_for(len(request.tokens)) > self.pool.capacity - lost_pages

    def lets_pass(self, outsider: Request) -> bool:
        """Whether it goes before those that wait here. Retracted ones go first, and otherwise the older."""
        if (first := self.waiting.first()) is None:
            return True
        return not self.waiting.has_retried and (outsider.attempt > 0 or outsider.serial < first.serial)

    def end_sample(self, request: Request, sample: int) -> None:
        """A prompt that has not forked yet goes on for as long as any sample needs it."""
        owner = request.samples.pop(sample, None)
        if owner is not None and not (owner.will_fork and owner.samples):
            self._finish(owner)

    def plan(self, work: Work = Work.ALL) -> Step | None:
        """The next step: every decoding request, then prompt chunks, oldest first."""
        for request in [request for request in self.compiling if not request.awaits_mask]:
            del self.compiling[request]
            self.add(request)
        if self.arrived and self._free_rows:
            self._start_arrived()
        if not self._make_room_to_decode():
            return None
        step, reading = Step(self.pool, self.limits.page_size, work), []
        takes_streams = work is not Work.PROMPTS
        for request in self.running if work is Work.ALL else self._free_for(work):
            known = len(request.tokens) + request.unseen
            if known - request.planned > 1:
                reading.append(request)
            elif takes_streams and known < request.max_length and (request.plain or not request.sits_out):
                step.add(request, 1)
        if work is not Work.STREAMS:
            self._add_prompts(step, reading)
        if not step.requests:
            return None
        self._in_flight.append(step)
        return step

    def note_blocks(self, step: Step, blocks: int) -> None:
        """The step has written the KV of this many blocks of layers."""
        for span, request in zip(step.plan.spans, step.requests, strict=True):
            if request.on_blocks is not None and not request.finished:
                request.on_blocks(span.start + len(span.tokens), blocks)

    def commit(self, step: Step, outcome: Outcome, duration_s: float) -> None:
        """Takes the result of the oldest step in flight on its lane."""
        self._in_flight.remove(step)
        tokens, size = iter(outcome.tokens), self.limits.page_size
        self.stats.generation_tokens_total += len(outcome.tokens)
        self.stages.note_step(len(outcome.tokens))
        if step.paced_tokens:
            self.pace.note_step(step.paced_tokens, duration_s)
        self.pool.release([source for source, _ in step.plan.page_copies])
        for span, request in zip(step.plan.spans, step.requests, strict=True):
            token = None if span.sampling is None else next(tokens)
            request.steps_in_flight -= 1
            request.computed = span.start + len(span.tokens)
            if span.start < request.prompt_length:
                prompt_end = min(request.computed, request.prompt_length)
                self.stats.prompt_tokens_computed_total += prompt_end - span.start
                if prompt_end == request.prompt_length < request.max_length - 1 and not request.will_fork:
                    self.stages.enter(request, "decode")
            if request.finished:
                self._release(request)
            elif not request.plain:
                detail = outcome.details.get(span.row) or Detail()
                if token is not None:
                    self.stats.generation_tokens_total += len(detail.tokens) - 1
                    request.computed -= not detail.tokens  # it missed its choice: see `Step.choices`
                self._progress(request, detail)
            elif token is None or request.on_progress is not None:
                self._progress(request, Detail([] if token is None else [token]))
            else:
                if request.computed // size > request.published_pages:
                    self.paging.publish(request)
                request.unseen -= 1
                self._append(request, token, None)

    def _free_for(self, work: Work) -> list[Request]:
        """Nothing orders one lane's steps after another's, so a request changes lanes only after a commit."""
        elsewhere = {
            request for step in self._in_flight if step.work is not work for request in step.requests
        }
        return [request for request in self.running if request not in elsewhere]

    def _add_prompts(self, step: Step, reading: list[Request]) -> None:
        budget, spent, has_streams, is_paced = self.limits.chunk_tokens, 0, bool(step.requests), False
        for request in chain(reading, self._admitted()):
            if request.is_paced and has_streams:
                budget, is_paced = min(budget, self.pace.tokens), True
            count = len(request.tokens) - request.planned
            if self.limits.split_prompts:
                count = min(count, budget - spent)
            if spent and not 0 < count <= budget - spent:
                break
            step.add(request, count)
            spent += count
            if spent >= budget:
                break
        step.paced_tokens = spent if is_paced else 0

    def _make_room_to_decode(self) -> bool:
        """Retracts the newest requests until the rest can take a step. False means wait for a commit."""
        size = self.limits.page_size
        while self.pool.available < len(self.running):
            needed = sum(
                len(r.pages) * size <= r.planned < r.max_length - 1 or r.borrows_page for r in self.running
            )
            if needed <= self.pool.available:
                break
            if self._in_flight:  # a commit may free pages, and a step's pages cannot be taken away
                return False
            # Those that have not started must not keep the last one that runs from its pages.
            is_last = len(self.running) == 1
            request = self.arrived.pop() if is_last and self.arrived else self.running.popitem()[0]
            self._release(request)
            request.computed = request.planned = 0
            self.waiting.put_back(request)
            self.stages.enter(request, "queue")
            self.stats.num_retractions_total += 1
        return True

    def _start_arrived(self) -> None:
        """Nobody has set pages aside for a request's later samples, so they wait as new requests do."""
        spare = None
        while self.arrived and self._free_rows:
            request = self.arrived[0]
            if request.sample and self.running:
                spare = sum(map(self.paging.growth, self.running)) if spare is None else spare
                if spare >= self.pool.available:
                    return
            self._start(self.arrived.popleft())
            if spare is not None:
                spare += self.paging.growth(request)

    def _admitted(self) -> Iterator[Request]:
        """Starts waiting requests, in order, for as long as the caller asks and they fit."""
        if not (self.waiting and self._free_rows):
            return
        spare = sum(map(self.paging.growth, self.running))
        while self._free_rows and (request := self.waiting.first()):
            if self.next_import and self.lets_pass(self.next_import):
                return
            cached_pages = self.paging.claim(request, request.reusable_tokens, spare)
            if cached_pages is None:
                return
            request.computed = request.planned = cached_pages * self.limits.page_size
            if request.cached_tokens is None:
                request.cached_tokens = request.computed
                self.stats.prompt_tokens_cached_total += request.computed
            self.waiting.serve(request)
            self._start(request)
            spare += self.paging.growth(request)
            yield request

    def _start(self, request: Request) -> None:
        request.row = self._free_rows.pop()
        request.pages_in_table = request.tokens_in_row = 0
        self.running[request] = None
        self.stages.enter(request, "prefill" if request.planned < request.prompt_length else "decode")

    def _progress(self, request: Request, detail: Detail) -> None:
        self.paging.publish(request)
        self._gather_scores(request, detail)
        if request.on_progress is not None:
            request.on_progress(detail)
        if detail.embedding is not None:
            event = TokenEvent(
                request.request_id, request.attempt, 0, None, "stop", request.cached_tokens or 0
            )
            event.embedding = detail.embedding
            self.outbox.append((request, event))
            self.end_sample(request, 0)
        elif detail.tokens and not request.finished:
            request.unseen -= 1
            self._deliver(request, detail)

    def _gather_scores(self, request: Request, detail: Detail) -> None:
        if request.prompt_logprobs is not None:
            request.prompt_logprobs += detail.prompt_logprobs

    def _deliver(self, request: Request, detail: Detail) -> None:
        logprobs: list[Logprobs | None] = [*detail.logprobs] or [None] * len(detail.tokens)
        if not request.will_fork:
            self._append(request, detail.tokens[0], logprobs[0])
            return
        is_first = True
        for sample in list(request.samples):
            fork = request.fork(sample)
            self._append(fork, detail.tokens[sample], logprobs[sample])
            if not fork.finished:
                self.paging.share(request, fork, is_first)
                self.arrived.append(fork)
                self.stages.enter(fork, "queue")
                is_first = False
        self._finish(request)

    def _append(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        event = request.append(token, logprobs)
        self.outbox.append((request, event))
        if event.finish is not None:
            self.end_sample(request, request.sample)

    def _finish(self, request: Request) -> None:
        request.finished, request.constraint = True, None
        if request.stage != "transfer":  # which outlasts its part here
            self.stages.leave(request)
        if request in self.running:
            del self.running[request]
        elif request in self.compiling:
            del self.compiling[request]
        elif request in self.arrived:
            self.arrived.remove(request)
        else:
            self.waiting.remove(request)
        self._release(request)

    def _release(self, request: Request) -> None:
        """A step in flight owns its requests' pages and rows, so the last commit calls this again."""
        if request.steps_in_flight == 0:
            self.pool.release(request.pages)
            request.pages = []
            if request.row >= 0:
                self._free_rows.append(request.row)
                request.row = -1
