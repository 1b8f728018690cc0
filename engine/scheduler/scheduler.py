"""Decides what each step computes, and applies the step's results. It holds no tensors and does no I/O.

`Engine` calls `schedule` for the next batch while the previous batch still runs, and `update_from_output`
when a batch has ended. As in vLLM's V1 scheduler, prefill and decode are not separate phases. A request knows
some tokens and has KV for fewer, and each step computes some of the rest: one token for a decode, or a chunk
for a prefill or for the recomputation after a retraction (vLLM's preemption).

`RequestStatus` says which queue holds a request. A running request owns KV pages and a *row*, its index in
the device's per-request tensors. Both are freed only when no batch in flight contains the request.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from ...common.protocol.engine import EngineStats, Failure, Logprobs, TokenEvent, pack_logprobs
from ..handoff import CacheTiers, PrefillResult
from ..kv_cache.allocator import KvAllocator
from ..kv_cache.page_pool import PagePool
from ..nan_guard import NanGuard
from ..request import Request, RequestStatus
from ..request_queue import RequestQueue
from ..speculation.speculator import AcceptedToken, Speculator
from .batch import BatchKind, ScheduledBatch
from .config import PDMUX_PREFILL_TOKENS, SchedulerConfig
from .images import ImageScheduler
from .output import RunnerOutput
from .prefill_budget import PrefillBudget
from .timing import StageTimer

_FINISHED = RequestStatus.FINISHED  # the per-token loop reads a global faster than an enum member


class Scheduler:
    """Keeps the request queues, forms each step's batch, and turns the sampled tokens into events.

    It implements `SchedulerInterface` in `engine/handoff.py`, which describes the methods that the KV
    connectors and the cache tiers call.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        stats: EngineStats,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.config = config
        self.pool = pool
        self.allocator = KvAllocator(config, pool)
        self.stats = stats
        self.stages = StageTimer(stats, clock)
        self.prefill_budget = PrefillBudget(config.itl_target_s)
        self.speculator: Speculator | None = None
        self.images: ImageScheduler | None = None
        self.nan_guard = NanGuard(self)
        self.outbox: list[tuple[Request, TokenEvent]] = []  # events that the event loop has yet to send
        self.waiting: RequestQueue[Request] = RequestQueue()
        # The other queues are dictionaries used as ordered sets, with the oldest request first.
        self.waiting_for_grammar: dict[Request, None] = {}
        self.waiting_for_prefetch: dict[Request, None] = {}
        self.prefilled: dict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}
        self._queues = {
            RequestStatus.WAITING_FOR_GRAMMAR: self.waiting_for_grammar,
            RequestStatus.WAITING_FOR_PREFETCH: self.waiting_for_prefetch,
            RequestStatus.PREFILLED: self.prefilled,
            RequestStatus.RUNNING: self.running,
        }
        self._tiers: CacheTiers | None = None
        # The importer's next request, if it does not fit yet. It competes with `waiting` for rows and pages.
        self._blocked_import: Request | None = None
        self._free_rows = list(reversed(range(config.max_running)))
        self._in_flight: deque[ScheduledBatch] = deque()

    @property
    def idle(self) -> bool:
        return not (self._in_flight or self.waiting or any(self._queues.values()))

    @property
    def steps_in_flight(self) -> tuple[ScheduledBatch, ...]:
        return tuple(self._in_flight)

    # Scheduling a step.

    def schedule(self, kind: BatchKind = BatchKind.ALL) -> ScheduledBatch | None:
        """Forms the next batch: all decode requests, then prefill chunks, oldest first, then draft tokens.

        Returns None if there is nothing to run, or if pages are short until a batch in flight has ended.
        """
        for request in [request for request in self.waiting_for_grammar if not request.awaits_mask]:
            self.add(request)
        if self.prefilled and self._free_rows:
            self._start_prefilled()
        if not self._make_room_to_decode():
            return None
        if self.images:
            self.images.drop_unneeded_jobs()
        batch, prefills, decodes = ScheduledBatch(self.allocator, kind), [], []
        for request in self.running if kind is BatchKind.ALL else self._running_available_to(kind):
            known = len(request.tokens) + request.num_pending_outputs
            if known - request.num_scheduled_tokens > 1 or (request.images and request.has_images_left):
                prefills.append(request)
            elif known < request.max_length and (request.processor_state is None or not request.skips_step):
                decodes.append(request)
        if kind is BatchKind.PREFILL:
            decodes = []
        elif self.speculator:
            self.speculator.order_decodes(decodes)
        for request in decodes:
            batch.add(request, 1)
        batch.num_decodes = len(decodes)
        if kind is not BatchKind.DECODE:
            self._add_prefills(batch, prefills)
        if self.images:
            self.images.describe(batch)
        if not (batch.requests or batch.encoder_tokens):
            return None
        if self.speculator and batch.requests:
            self.speculator.add_drafts(batch)
        if self.allocator.checkpoints:
            batch.advance_states(self.allocator.checkpoints)
        self._in_flight.append(batch)
        return batch

    def _running_available_to(self, kind: BatchKind) -> list[Request]:
        """Returns the running requests that are not in flight on the other pdmux executor.

        The two executors run concurrently, so they must never compute the same request at once.
        """
        busy = {request for batch in self._in_flight if batch.kind is not kind for request in batch.requests}
        return [request for request in self.running if request not in busy]

    def _add_prefills(self, batch: ScheduledBatch, prefills: list[Request]) -> None:
        """Spends the token budget on the prefills that have started, and then on waiting requests."""
        budget, spent, has_decodes = self.config.chunk_tokens, 0, bool(batch.requests)
        if batch.kind is BatchKind.PREFILL and any(request.will_decode_next for request in self.running):
            budget = min(budget, PDMUX_PREFILL_TOKENS)
        for request in chain(prefills, self._admit_waiting()):
            if request.is_itl_limited and has_decodes:
                budget, batch.is_itl_limited = min(budget, self.prefill_budget.tokens), True
            start, end = request.num_scheduled_tokens, len(request.tokens)
            if self.config.chunked_prefill:
                end = min(end, start + budget - spent)
            if request.kv.state and request.kv.state.planned:  # A state is saved only between two chunks.
                end = min(end, request.kv.state.planned[0])
            if end > request.kv.num_allocated_tokens:  # Sliding-window pages are allocated chunk by chunk.
                page_end = self.allocator.pages_for(start + 1) * self.config.page_size
                end = min(end, max(page_end, self.allocator.max_tokens(request, len(self.running))))
            if self.images and request.images:
                if (fitting := self.images.fit(batch, request, end, spent)) is None:
                    break
                budget = min(budget, self.config.chunk_tokens - batch.encoder_tokens)
                if (end := fitting) == start:
                    continue
            if spent and not 0 < end - start <= budget - spent:
                break
            batch.add(request, end - start)
            spent += end - start
            if spent >= budget:
                break
        batch.num_prefill_tokens = spent

    def _admit_waiting(self) -> Iterator[Request]:
        """Starts and yields waiting requests in order, for as long as they fit and the caller iterates."""
        if not (self.waiting and self._free_rows):
            return
        spare_pages = sum(map(self.allocator.num_growth_pages, self.running))
        while self._free_rows and (request := self.waiting.first()):
            if self._blocked_import and self.precedes_waiting(self._blocked_import):
                return
            if self._tiers is not None and self._tiers.delays_admission(request, spare_pages):
                if request.status is RequestStatus.WAITING_FOR_PREFETCH:
                    continue
                return
            cached_pages = self.allocator.allocate_prompt(request, request.reusable_tokens, spare_pages)
            if cached_pages is None:
                return
            request.num_computed_tokens = request.num_scheduled_tokens = cached_pages * self.config.page_size
            if request.cached_tokens is None:
                request.cached_tokens = request.num_computed_tokens
                self.stats.prompt_tokens_cached_total += request.cached_tokens
            self.waiting.mark_admitted(request)
            self._start(request)
            spare_pages += self.allocator.num_growth_pages(request)
            yield request

    def _start_prefilled(self) -> None:
        """Gives rows to prefilled requests.

        No pages were reserved for the samples after sample 0, so those wait for room as new requests do.
        """
        growth_pages, spare_pages = self.allocator.num_growth_pages, None
        while self.prefilled and self._free_rows:
            request = next(iter(self.prefilled))
            if request.sample and self.running:
                spare_pages = sum(map(growth_pages, self.running)) if spare_pages is None else spare_pages
                if spare_pages >= self.pool.available:
                    return
            if not self.allocator.allocate_forked_state(request):
                if self.running or self._in_flight:
                    return
                self.retract(next(reversed(self.prefilled)))  # Nothing else would free a page.
                continue
            self._start(request)
            if spare_pages is not None:
                spare_pages += growth_pages(request)

    def _start(self, request: Request) -> None:
        request.row = self._free_rows.pop()
        request.speculation.start_row(is_prefilled=request.status is RequestStatus.PREFILLED)
        if request.processor_state is not None:
            request.processor_state.num_sent_tokens = 0
        self._move(request, RequestStatus.RUNNING)
        is_prefill = request.num_scheduled_tokens < request.prompt_length
        self.stages.enter(request, "prefill" if is_prefill else "decode")

    def _make_room_to_decode(self) -> bool:
        """Retracts the newest requests until the rest have pages for a step.

        Returns False if the caller must first wait for the batches in flight. Their results may free pages,
        and their requests cannot be retracted.
        """
        while (available := self.pool.available // len(self.config.kv_specs.paged)) < len(self.running):
            if available >= sum(
                r.kv.num_allocated_tokens <= r.num_scheduled_tokens < r.max_length - 1
                or r.kv.borrows_last_page
                for r in self.running
            ):
                break
            if self._in_flight:
                return False
            # Prefilled requests that have not started must not starve the last running request of pages.
            victims = self.prefilled if len(self.running) == 1 and self.prefilled else self.running
            self.retract(next(reversed(victims)))
        return True

    def retract(self, request: Request) -> None:
        """Frees the pages of a request that no batch in flight contains, and queues it again."""
        self._free(request)
        request.num_computed_tokens = request.num_scheduled_tokens = 0
        self.put_first(request)
        self.stages.enter(request, "queue")
        self.stats.num_retractions_total += 1

    # Applying a step's results.

    def update_from_output(self, batch: ScheduledBatch, output: RunnerOutput, duration_s: float) -> None:
        """Applies the results of the oldest batch in flight on its executor."""
        self._in_flight.remove(batch)
        accepted = self.speculator.verify(batch, output) if self.speculator and batch.requests else []
        self._update_requests(batch, output, duration_s)
        if accepted:
            self._append_accepted(accepted)
        if self._tiers is not None:
            self._tiers.record_step(duration_s)

    def on_layer_slices_done(self, batch: ScheduledBatch, num_slices: int) -> None:
        """Tells the exporter that a running batch has written the KV of its first layer slices."""
        for span, request in batch.spans():
            if request.callbacks.on_layer_slices is not None and not request.finished:
                request.callbacks.on_layer_slices(span.start + len(span.tokens), num_slices)

    def _update_requests(self, batch: ScheduledBatch, output: RunnerOutput, duration_s: float) -> None:
        if self.images and batch.output.images:
            self.images.update_from_output(batch, output, duration_s)
            if not batch.requests:
                return
        self.nan_guard.check(batch, output)
        self.stats.generation_tokens_total += len(output.tokens)
        if batch.kind is not BatchKind.PREFILL:  # A pdmux prefill step ends between two decode tokens.
            self.stages.record_step(len(output.tokens))
        if not batch.encoder_tokens:
            self.prefill_budget.record_step(batch.num_prefill_tokens, batch.is_itl_limited, duration_s)
        self.pool.release([source for source, _ in batch.output.page_copies])
        if checkpoints := self.allocator.checkpoints:
            for checkpoint in batch.checkpoints:
                checkpoints.publish(checkpoint)
        tokens, logprobs, page_size = iter(output.tokens), output.logprobs, self.config.page_size
        late = batch.late
        for span, request in batch.spans():
            token = None if span.sampling is None else next(tokens)
            request.steps_in_flight -= 1
            request.num_computed_tokens = span.start + len(span.tokens)
            if is_prefill := span.start < request.prompt_length:
                self._record_prefill(request, span.start)
            if request.status is _FINISHED:
                self._free(request)
                continue
            if late and request in late:  # Its mask was late, so this position runs again.
                token = None
                request.num_computed_tokens -= 1
                self.stats.generation_tokens_total -= 1
            if is_prefill:
                self._update_prefill(request, token, output)
                continue
            if request.num_computed_tokens // page_size > request.kv.num_cached_pages:
                self.allocator.cache_full_pages(request)
            if token is not None:
                request.num_pending_outputs -= 1
                self._append(request, token, logprobs[span.row][0] if span.row in logprobs else None)

    def _record_prefill(self, request: Request, start: int) -> None:
        end = min(request.num_computed_tokens, request.prompt_length)
        self.stats.prompt_tokens_computed_total += end - start
        if end == request.prompt_length < request.max_length - 1 and not request.will_fork:
            self.stages.enter(request, "decode")

    def _update_prefill(self, request: Request, token: int | None, output: RunnerOutput) -> None:
        """Applies the results of a span with prompt tokens. Only the prompt's last chunk has a `token`."""
        row = request.row
        self.allocator.cache_full_pages(request)
        if request.prompt_logprobs is not None:
            request.prompt_logprobs += map(pack_logprobs, output.prompt_logprobs.get(row, ()))
        tokens = [] if token is None else [token, *output.extra_samples.get(row, ())]
        logprobs = output.logprobs.get(row, [])[: len(tokens)]
        self.stats.generation_tokens_total += len(tokens[1:])
        if request.callbacks.on_progress is not None:
            request.callbacks.on_progress(tokens, logprobs)
        if row in output.embeddings:
            cached = request.cached_tokens or 0
            event = TokenEvent(request.request_id, request.attempt, 0, None, "stop", cached)
            event.embedding = output.embeddings[row]
            self.outbox.append((request, event))
            self.end_sample(request, 0)
        elif tokens and not request.finished:
            request.num_pending_outputs -= 1
            self._append_first_tokens(request, tokens, logprobs)

    def _append_first_tokens(self, request: Request, tokens: list[int], logprobs: Sequence[Logprobs]) -> None:
        """Appends each sample's first token. A request with several samples forks into them and finishes."""
        if not request.will_fork:
            self._append(request, tokens[0], logprobs[0] if logprobs else None)
            return
        is_first = True
        for sample in list(request.samples):
            fork = request.fork(sample)
            self._append(fork, tokens[sample], logprobs[sample] if logprobs else None)
            if not fork.finished:
                self.allocator.fork(request, fork, is_first)
                self._queue_prefilled(fork)
                is_first = False
        self.finish(request)

    def _append_accepted(self, accepted: list[AcceptedToken]) -> None:
        """Appends the tokens that speculation gained. They arrive with the step's own, so their ITL is 0."""
        count = 0
        for request, token, logprobs in accepted:
            if not request.finished:  # An earlier token may have been a stop token.
                request.num_computed_tokens, count = len(request.tokens), count + 1
                if request.num_computed_tokens // self.config.page_size > request.kv.num_cached_pages:
                    self.allocator.cache_full_pages(request)
                self._append(request, token, logprobs)
        self.stats.generation_tokens_total += count
        self.stats.timings.token_gaps_s.add(0, count)

    def _append(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        event = request.append(token, logprobs)
        self.outbox.append((request, event))
        if event.finish is not None:
            self.end_sample(request, request.sample)

    # Adding and ending requests.

    def add(self, request: Request) -> None:
        """Queues a request for prefill. It waits in a separate queue while its grammar compiles."""
        self.stages.enter(request, "grammar" if request.awaits_mask else "queue")
        if request.awaits_mask:
            self._move(request, RequestStatus.WAITING_FOR_GRAMMAR)
        else:
            self._move(request, RequestStatus.WAITING)
            self.waiting.add(request, request.priority, is_retried=request.attempt > 0)

    def add_prefilled(self, request: Request, result: PrefillResult) -> None:
        self.allocator.attach_pages(request)
        request.cached_tokens, request.next_scored = result.cached_tokens, request.prompt_length
        if request.prompt_logprobs is not None:
            request.prompt_logprobs = list(result.prompt_logprobs)
        self._queue_prefilled(request)
        self.allocator.cache_full_pages(request)
        self._append_first_tokens(request, result.first_tokens, result.logprobs)

    def put_first(self, request: Request) -> None:
        """Puts a request that holds no pages at the head of the waiting queue."""
        self._move(request, RequestStatus.WAITING)
        self.waiting.put_back(request)

    def abort(self, request: Request, failure: Failure | None = None) -> None:
        if failure is not None and request.samples:
            self.report_failure(request, failure)
        for sample in list(request.samples):
            self.end_sample(request, sample)

    def report_failure(self, request: Request, failure: Failure) -> None:
        """Tells the request's client of the failure. The caller ends the request."""
        position = len(request.tokens) - request.output_start
        event = TokenEvent(request.request_id, request.attempt, position, None, failure=failure)
        self.outbox.append((request, event))

    def end_sample(self, request: Request, sample: int) -> None:
        """Ends one sample. A prompt that has not forked yet keeps running while any sample needs it."""
        owner = request.samples.pop(sample, None)
        if owner is not None and not (owner.will_fork and owner.samples):
            self.finish(owner)

    def finish(self, request: Request) -> None:
        """Takes one `Request` out of its queue for good, without telling its client."""
        self._move(request, _FINISHED)
        request.constraint = None
        if request.timing.stage != "transfer":  # The exporter ends that stage, once the pages are sent.
            self.stages.leave(request)
        self._free(request)

    def evict_cached_pages(self, request: Request) -> None:
        """Removes every page of the request's tokens from the prefix cache and from the cache tiers."""
        page_hashes = self.allocator.prefix_lookup.all_page_hashes(request)
        self.pool.discard(page_hashes)
        if self._tiers is not None:
            self._tiers.discard(page_hashes)

    def _queue_prefilled(self, request: Request) -> None:
        request.num_computed_tokens = request.num_scheduled_tokens = request.prompt_length
        self._move(request, RequestStatus.PREFILLED)
        self.stages.enter(request, "queue")

    def _move(self, request: Request, status: RequestStatus) -> None:
        """Changes a request's status and queue. For `WAITING`, the caller chooses its place in `waiting`."""
        if request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
        elif request.status in self._queues:
            del self._queues[request.status][request]
        request.status = status
        if status in self._queues:
            self._queues[status][request] = None

    def _free(self, request: Request) -> None:
        """Frees the request's pages and row. If a batch in flight uses them, its update calls this again."""
        if request.steps_in_flight == 0:
            self.allocator.free(request)
            if request.row >= 0:
                self._free_rows.append(request.row)
                request.row = -1

    # For the KV connectors and the cache tiers.

    def waiting_requests(self) -> list[Request]:
        return list(self.waiting)

    def next_waiting(self) -> Request | None:
        return self.waiting.first()

    def admitted_requests(self) -> list[Request]:
        return [*self.running, *self.prefilled]

    def precedes_waiting(self, request: Request) -> bool:
        """Retracted and retried requests go first. Otherwise the request that arrived earlier does."""
        if (first := self.waiting.first()) is None:
            return True
        return not self.waiting.has_retried and (request.attempt > 0 or request.serial < first.serial)

    def set_blocked_import(self, request: Request | None) -> None:
        self._blocked_import = request

    def attach_tiers(self, tiers: CacheTiers) -> None:
        self._tiers = tiers

    def wait_for_prefetch(self, request: Request) -> None:
        self.waiting.mark_admitted(request)
        self._move(request, RequestStatus.WAITING_FOR_PREFETCH)

    def finish_prefetch(self, request: Request, is_loaded: bool = False) -> None:
        if request.finished:
            return
        if is_loaded:
            self.put_first(request)
        else:
            self._move(request, RequestStatus.WAITING)
            self.waiting.add(request, request.priority, is_retried=True)

    def num_waiting_for_prefetch(self) -> int:
        return len(self.waiting_for_prefetch)
