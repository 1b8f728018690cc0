"""Where an engine's requests are, and when each gets and gives up its row and its pages."""

from collections import deque
from collections.abc import Callable, Iterator

from ...common.protocol.engine import EngineStats, Failure, TokenEvent
from ..handoff import CacheTiers
from ..kv_cache.allocator import KvAllocator
from ..kv_cache.page_pool import PagePool
from ..request import Request
from ..request_queue import RequestQueue
from .batch import ScheduledBatch
from .config import SchedulerConfig
from .timing import Stages


class Queues:
    """The half of the scheduler that does not look inside a step."""

    def __init__(
        self, config: SchedulerConfig, pool: PagePool, stats: EngineStats, clock: Callable[[], float]
    ) -> None:
        self.config = config
        self.pool = pool
        self.allocator = KvAllocator(config, pool)
        self.stats = stats
        self.stages = Stages(stats, clock)  # it only measures, and no decision depends on it
        self.waiting_for_grammar: dict[
            Request, None
        ] = {}  # wait for their grammars, where they hold up nobody
        self.waiting: RequestQueue[Request] = RequestQueue()  # hold no pages
        self.waiting_for_prefetch: dict[
            Request, None
        ] = {}  # have had their turn, and wait for pages from the tiers
        self._tiers: CacheTiers | None = None
        self.prefilled: deque[Request] = deque()  # hold their prompt's pages, and wait for a row
        self.running: dict[Request, None] = {}  # oldest first
        self._blocked_import: Request | None = None  # waits outside, for the same rows and pages
        self.outbox: list[tuple[Request, TokenEvent]] = []
        self._free_rows = list(reversed(range(config.max_running)))
        self._in_flight: deque[ScheduledBatch] = deque()

    @property
    def idle(self) -> bool:
        return not (
            self.waiting_for_grammar
            or self.waiting
            or self.waiting_for_prefetch
            or self.prefilled
            or self.running
            or self._in_flight
        )

    @property
    def steps_in_flight(self) -> tuple[ScheduledBatch, ...]:
        return tuple(self._in_flight)

    def add(self, request: Request) -> None:
        self.stages.enter(request, "grammar" if request.awaits_mask else "queue")
        if request.awaits_mask:
            self.waiting_for_grammar[request] = None
        else:
            self.waiting.add(request, request.priority, is_retried=request.attempt > 0)

    def wait_for_prefetch(self, request: Request) -> None:
        self.waiting.serve(request)
        self.waiting_for_prefetch[request] = None

    def finish_prefetch(self, request: Request, is_loaded: bool = False) -> None:
        """One whose pages are on the device goes before all, or another's load would evict them again."""
        if not request.finished:
            del self.waiting_for_prefetch[request]
            if is_loaded:
                self.waiting.put_back(request)
            else:
                self.waiting.add(request, request.priority, is_retried=True)

    def abort(self, request: Request, failure: Failure | None = None) -> None:
        """Ends all samples of a request, wherever they are. Its client hears only of a failure."""
        if failure is not None and request.samples:
            self.report_failure(request, failure)
        for sample in list(request.samples):
            self.end_sample(request, sample)

    def report_failure(self, request: Request, failure: Failure) -> None:
        """Tells the request's client of the failure. The caller ends the request."""
        position = len(request.tokens) - request.output_start
        event = TokenEvent(request.request_id, request.attempt, position, None, failure=failure)
        self.outbox.append((request, event))

    def evict_cached_pages(self, request: Request) -> None:
        """Removes every page of the request's tokens from the prefix cache and from the lower tiers."""
        page_hashes = self.allocator.prefix_lookup.all_names(request)
        self.pool.discard(page_hashes)
        if self._tiers is not None:
            self._tiers.discard(page_hashes)

    def waiting_requests(self) -> list[Request]:
        return list(self.waiting)

    def next_waiting(self) -> Request | None:
        return self.waiting.first()

    def admitted_requests(self) -> list[Request]:
        return [*self.running, *self.prefilled]

    def set_blocked_import(self, request: Request | None) -> None:
        self._blocked_import = request

    def attach_tiers(self, tiers: CacheTiers) -> None:
        self._tiers = tiers

    def num_waiting_for_prefetch(self) -> int:
        return len(self.waiting_for_prefetch)

    def precedes_waiting(self, outsider: Request) -> bool:
        """Whether it goes before those that wait here. Retracted ones go first, and otherwise the older."""
        if (first := self.waiting.first()) is None:
            return True
        return not self.waiting.has_retried and (outsider.attempt > 0 or outsider.serial < first.serial)

    def end_sample(self, request: Request, sample: int) -> None:
        """A prompt that has not forked yet goes on for as long as any sample needs it."""
        owner = request.samples.pop(sample, None)
        if owner is not None and not (owner.will_fork and owner.samples):
            self._finish(owner)

    def _make_room_to_decode(self) -> bool:
        """Retracts the newest requests until the rest can take a step. False means wait for a commit."""
        groups = len(self.config.kv_specs)
        while (available := self.pool.available // groups) < len(self.running):
            if available >= sum(
                r.kv.num_allocated_tokens <= r.num_scheduled_tokens < r.max_length - 1
                or r.kv.borrows_last_page
                for r in self.running
            ):
                break
            if self._in_flight:  # a commit may free pages, and a step's pages cannot be taken away
                return False
            # Those that have not started must not keep the last one that runs from its pages.
            is_last = len(self.running) == 1
            request = self.prefilled.pop() if is_last and self.prefilled else self.running.popitem()[0]
            self._release(request)
            request.num_computed_tokens = request.num_scheduled_tokens = 0
            self.waiting.put_back(request)
            self.stages.enter(request, "queue")
            self.stats.num_retractions_total += 1
        return True

    def _start_arrived(self) -> None:
        """Nobody has set pages aside for a request's later samples, so they wait as new requests do."""
        spare = None
        while self.prefilled and self._free_rows:
            request = self.prefilled[0]
            if request.sample and self.running:
                spare = sum(map(self.allocator.num_growth_pages, self.running)) if spare is None else spare
                if spare >= self.pool.available:
                    return
            self._start(self.prefilled.popleft())
            if spare is not None:
                spare += self.allocator.num_growth_pages(request)

    def _admitted(self) -> Iterator[Request]:
        """Starts waiting requests, in order, for as long as the caller asks and they fit."""
        if not (self.waiting and self._free_rows):
            return
        spare = sum(map(self.allocator.num_growth_pages, self.running))
        while self._free_rows and (request := self.waiting.first()):
            if self._blocked_import and self.precedes_waiting(self._blocked_import):
                return
            if self._tiers is not None and self._tiers.detains(request, spare):
                if request in self.waiting_for_prefetch:
                    continue
                return
            cached_pages = self.allocator.allocate_prompt(request, request.reusable_tokens, spare)
            if cached_pages is None:
                return
            request.num_computed_tokens = request.num_scheduled_tokens = cached_pages * self.config.page_size
            if request.cached_tokens is None:
                request.cached_tokens = request.num_computed_tokens
                self.stats.prompt_tokens_cached_total += request.num_computed_tokens
            self.waiting.serve(request)
            self._start(request)
            spare += self.allocator.num_growth_pages(request)
            yield request

    def _start(self, request: Request) -> None:
        request.row = self._free_rows.pop()
        request.tokens_in_row = 0
        self.running[request] = None
        self.stages.enter(
            request, "prefill" if request.num_scheduled_tokens < request.prompt_length else "decode"
        )

    def _finish(self, request: Request) -> None:
        request.finished, request.constraint = True, None
        if request.stage != "transfer":  # which outlasts its part here
            self.stages.leave(request)
        if request in self.running:
            del self.running[request]
        elif request in self.waiting_for_grammar:
            del self.waiting_for_grammar[request]
        elif request in self.waiting_for_prefetch:
            del self.waiting_for_prefetch[request]
        elif request in self.prefilled:
            self.prefilled.remove(request)
        else:
            self.waiting.remove(request)
        self._release(request)

    def _release(self, request: Request) -> None:
        """A step in flight owns its requests' pages and rows, so the last commit calls this again."""
        if request.steps_in_flight == 0:
            self.allocator.free(request)
            if request.row >= 0:
                self._free_rows.append(request.row)
                request.row = -1
