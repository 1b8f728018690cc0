"""Decides what each step computes. Holds no tensors and does no I/O.

There are no phases here. A request knows some tokens and has KV for fewer, and a step closes the gap:
by one token when it decodes, by a chunk when it reads a prompt or recovers from a retraction.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from ..common.messages import EngineStats, Failure, TokenEvent
from ..common.page_hashes import extend_page_hashes
from .pages import PagePool
from .plan import LAST_SAMPLED, PageUpdate, Plan, Span
from .request import Request


@dataclass(frozen=True)
class Limits:
    page_size: int
    context_length: int  # never more than the pool holds, so any one request can run alone
    max_running: int
    chunk_tokens: int
    growth_tokens: int  # room that admission leaves for each running request
    prefix_cache: bool = True
    split_prompts: bool = True  # if not, a prompt longer than `chunk_tokens` has a step to itself


class Scheduler:
    def __init__(self, limits: Limits, pool: PagePool, stats: EngineStats) -> None:
        self.limits = limits
        self.pool = pool
        self.stats = stats
        self.waiting: deque[Request] = deque()  # hold no pages
        self.arrived: deque[Request] = deque()  # hold their prompt's pages, and wait only for a row
        self.running: dict[Request, None] = {}  # oldest first
        self.outbox: list[tuple[Request, TokenEvent]] = []
        self._free_rows = list(reversed(range(limits.max_running)))
        self._in_flight: deque[tuple[Plan, list[Request]]] = deque()

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.arrived or self.running or self._in_flight)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def add_computed(self, request: Request, first_token: int) -> None:
        """Takes a request whose claimed pages were filled elsewhere."""
        request.computed = request.planned = request.prompt_length
        self._publish(request)
        self.arrived.append(request)
        self._append_token(request, first_token)

    def abort(self, request: Request, failure: Failure | None = None) -> None:
        """Ends a request wherever it is. Its client hears of it only if there is a failure."""
        if request.finished:
            return
        if failure is not None:
            position = len(request.tokens) - request.prompt_length
            event = TokenEvent(request.request_id, request.attempt, position, None, failure=failure)
            self.outbox.append((request, event))
        self._finish(request)

    def claim_pages(self, request: Request, reusable_tokens: int, spare_pages: int) -> int | None:
        """Gives a request pages for all its known tokens, if `spare_pages` then remain.

        Returns how many leading pages came from the cache, which may cover `reusable_tokens` at most.
        """
        cached = self.pool.match(self._hashes(request, reusable_tokens // self.limits.page_size))
        fresh = self.pages_for(len(request.tokens)) - len(cached)
        if fresh + self.pool.count_evictable(cached) + spare_pages > self.pool.available:
            return None
        self.pool.retain(cached)
        request.pages = cached + self.pool.allocate(fresh)
        request.published_pages = len(cached)
        return len(cached)

    def hash_pages(self, request: Request) -> None:
        """Hashing is otherwise done when it is needed. A caller with time to spare can have it done now."""
        if self.limits.prefix_cache:
            size = self.limits.page_size
            extend_page_hashes(request.page_hashes, request.tokens, size, len(request.tokens) // size)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_size)

    def growth_pages(self, request: Request) -> int:
        """The pages that admission leaves free for a request whose known tokens have theirs."""
        length = min(request.max_length - 1, len(request.tokens) + self.limits.growth_tokens)
        return max(0, self.pages_for(length) - self.pages_for(len(request.tokens)))

    def plan(self) -> Plan | None:
        """The next step: every decoding request, then prompt chunks, oldest first."""
        plan = Plan()
        while self.arrived and self._free_rows:
            self._start(self.arrived.popleft())
        if not self._make_room_to_decode():
            return None
        requests, reading = [], []
        for request in self.running:
            known = len(request.tokens) + request.unseen
            if known - request.planned > 1:
                reading.append(request)
            elif known < request.max_length:
                self._add_span(plan, request, 1)
                requests.append(request)
        budget = self.limits.chunk_tokens
        for request in chain(reading, self._admitted()):
            count = len(request.tokens) - request.planned
            if self.limits.split_prompts:
                count = min(count, budget)
            elif count > budget < self.limits.chunk_tokens:
                break
            self._add_span(plan, request, count)
            requests.append(request)
            budget -= count
            if budget <= 0:
                break
        if not requests:
            return None
        self._in_flight.append((plan, requests))
        return plan

    def note_blocks(self, blocks: int) -> None:
        """The oldest step in flight has written the KV of this many blocks of layers."""
        plan, requests = self._in_flight[0]
        for span, request in zip(plan.spans, requests, strict=True):
            if request.on_blocks is not None and not request.finished:
                request.on_blocks(span.start + len(span.tokens), blocks)

    def commit(self, sampled: list[int]) -> None:
        """Takes the result of the oldest step in flight: one token for each span that samples."""
        plan, requests = self._in_flight.popleft()
        tokens = iter(sampled)
        self.stats.generation_tokens_total += len(sampled)
        for span, request in zip(plan.spans, requests, strict=True):
            token = None if span.sampling is None else next(tokens)
            request.steps_in_flight -= 1
            request.computed = span.start + len(span.tokens)
            if span.start < request.prompt_length:
                prompt_end = min(request.computed, request.prompt_length)
                self.stats.prompt_tokens_computed_total += prompt_end - span.start
            if request.finished:
                self._release(request)
                continue
            self._publish(request)
            if token is not None:
                request.unseen -= 1
                self._append_token(request, token)
            elif request.on_progress is not None:
                request.on_progress(request)

    def _hashes(self, request: Request, pages: int) -> Iterator[bytes]:
        """Made a few at a time, since a look-up stops at its first miss."""
        for index in range(pages if self.limits.prefix_cache else 0):
            if index == len(request.page_hashes):
                ahead = min(pages, 2 * index + 1)
                extend_page_hashes(request.page_hashes, request.tokens, self.limits.page_size, ahead)
            yield request.page_hashes[index]

    def _make_room_to_decode(self) -> bool:
        """Retracts the newest requests until the rest can take a step. False means wait for a commit."""
        size = self.limits.page_size
        while self.pool.available < len(self.running):
            needed = sum(len(r.pages) * size <= r.planned < r.max_length - 1 for r in self.running)
            if needed <= self.pool.available:
                break
            if self._in_flight:  # a commit may free pages, and a step's pages cannot be taken away
                return False
            request, _ = self.running.popitem()
            self._release(request)
            request.computed = request.planned = 0
            self.waiting.appendleft(request)
            self.stats.num_retractions_total += 1
        return True

    def _admitted(self) -> Iterator[Request]:
        """Starts waiting requests, in order, for as long as the caller asks and they fit."""
        if not (self.waiting and self._free_rows):
            return
        spare = sum(map(self.growth_pages, self.running))
        while self.waiting and self._free_rows:
            request = self.waiting[0]
            # The last token is always computed, since its logits choose the next one.
            cached_pages = self.claim_pages(request, len(request.tokens) - 1, spare)
            if cached_pages is None:
                return
            request.computed = request.planned = cached_pages * self.limits.page_size
            if request.cached_tokens is None:
                request.cached_tokens = request.computed
                self.stats.prompt_tokens_cached_total += request.computed
            self._start(self.waiting.popleft())
            spare += self.growth_pages(request)
            yield request

    def _start(self, request: Request) -> None:
        request.row = self._free_rows.pop()
        request.pages_in_table = 0
        self.running[request] = None

    def _add_span(self, plan: Plan, request: Request, count: int) -> None:
        start, end = request.planned, request.planned + count
        if end > len(request.pages) * self.limits.page_size:
            request.pages += self.pool.allocate(1)
        if request.pages_in_table < len(request.pages):
            first = request.pages_in_table
            plan.page_updates.append(PageUpdate(request.row, first, request.pages[first:]))
            request.pages_in_table = len(request.pages)
        samples = end == len(request.tokens) + request.unseen
        tokens = request.tokens[start:end] or [LAST_SAMPLED]
        plan.spans.append(Span(request.row, start, tokens, request.sampling if samples else None))
        plan.marks_blocks = plan.marks_blocks or request.on_blocks is not None
        request.planned = end
        request.unseen += samples
        request.steps_in_flight += 1

    def _publish(self, request: Request) -> None:
        complete = request.computed // self.limits.page_size
        if complete > request.published_pages and self.limits.prefix_cache:
            extend_page_hashes(request.page_hashes, request.tokens, self.limits.page_size, complete)
            for index in range(request.published_pages, complete):
                self.pool.publish(request.pages[index], request.page_hashes[index])
            request.published_pages = complete

    def _append_token(self, request: Request, token: int) -> None:
        """Every output token passes here, wherever it was sampled."""
        position = len(request.tokens) - request.prompt_length
        request.tokens.append(token)
        finish: Literal["stop", "length"] | None = None
        if token in request.sampling.stop_token_ids:
            finish = "stop"
        elif len(request.tokens) == request.max_length:
            finish = "length"
        cached = request.cached_tokens or 0
        event = TokenEvent(request.request_id, request.attempt, position, token, finish, cached)
        self.outbox.append((request, event))
        if request.on_progress is not None:
            request.on_progress(request)
        if finish is not None:
            self._finish(request)

    def _finish(self, request: Request) -> None:
        request.finished = True
        if request in self.running:
            del self.running[request]
        elif request in self.arrived:
            self.arrived.remove(request)
        elif request in self.waiting:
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
