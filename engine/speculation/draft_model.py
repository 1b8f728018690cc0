"""Plans the steps of a draft model, whose KV has a pool and a prefix cache of its own.

No peer sends that KV. The draft model reads a request's tokens itself, a chunk before each step, while the
request decodes as usual. Its steps run in order on one lane, so its pages need no fence.

The passes of one step of the draft model. Each takes its tokens from the one before, on the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from ...common.protocol.engine import Sampling
from ..kv_cache.allocator import KvAllocator
from ..kv_cache.page_pool import PagePool
from ..kv_cache.request_pages import RequestPages
from ..request import Request
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import LAST_SAMPLED, RunnerOutput, SchedulerOutput, TokenSpan

_MOST_SINGLE_TOKENS = 2  # which it lacks after a draft that was kept whole


@dataclass
class _Seat:
    twin: Request  # shares the request's tokens, and counts the draft model's row, pages and KV
    draft: list[int] = field(
        default_factory=list
    )  # follows `twin.num_computed_tokens` tokens; all but the last have KV


class ModelDrafter:
    """The two vocabularies may differ in the tokens at their ends, so only the shared ones pass between."""

    def __init__(self, limits: SchedulerConfig, pages: int, shared_tokens: int) -> None:
        self.pool = PagePool(pages)
        self._limits = limits
        self._paging = KvAllocator(limits, self.pool)
        self._shared_tokens = shared_tokens
        self._seats: dict[Request, _Seat] = {}
        self._free_rows = list(range(limits.max_running))

    def may_draft(self, request: Request, count: int) -> bool:
        return len(request.tokens) + request.num_pending_outputs + count <= self._limits.context_length

    def plan(self, requests: list[Request], count: int) -> SchedulerOutput | None:
        """Those that it is not asked about again give their pages up, and may find them in the cache."""
        for request, seat in list(self._seats.items()):
            self._confirm(seat)
            if request not in requests or not self._grow(seat.twin, count):
                self._leave(request)
        for request in requests:
            if request not in self._seats:
                self._enter(request, count)
        plan, budget = SchedulerOutput(draft_tokens=count), self._limits.chunk_tokens
        for seat in self._seats.values():
            budget -= self._add(plan, seat.twin, budget)
        return plan if plan.spans else None

    def commit(self, outcome: RunnerOutput) -> None:
        for seat in self._seats.values():
            if detail := outcome.details.get(seat.twin.row):
                seat.draft = list(takewhile(lambda token: 0 <= token < self._shared_tokens, detail.tokens))

    def draft(self, request: Request, count: int) -> list[int]:
        seat = self._seats.get(request)
        return seat.draft[:count] if seat else []

    def _confirm(self, seat: _Seat) -> None:
        """Keeps the KV of the drafted tokens that were right."""
        twin = seat.twin
        for token in seat.draft[:-1]:
            if twin.tokens[twin.num_computed_tokens : twin.num_computed_tokens + 1] != [token]:
                break
            twin.num_computed_tokens += 1
        seat.draft = []
        self._paging.cache_full_pages(twin)

    def _enter(self, request: Request, count: int) -> None:
        """With the request's seed and temperature, two like models mostly draw the same token."""
        asked = request.sampling
        draw = Sampling(1, asked.temperature, asked.top_k, asked.top_p, asked.min_p, asked.seed)
        twin = Request(
            "",
            request.tokens,
            draw,
            hash_seed=request.hash_seed,
            kv=RequestPages(page_hashes=request.kv.page_hashes),
        )
        size, length = self._limits.page_size, len(request.tokens)
        own_growth = self._paging.pages_for(length + count) - self._paging.pages_for(length)
        spare_pages = (own_growth + 2 * len(self._seats)) * len(self._limits.kv_specs)
        if (cached := self._paging.allocate_prompt(twin, length - 1, spare_pages)) is not None:
            twin.row, twin.num_computed_tokens = self._free_rows.pop(), cached * size
            self._seats[request] = _Seat(twin)
            if not self._grow(twin, count):
                self._leave(request)

    def _leave(self, request: Request) -> None:
        twin = self._seats.pop(request).twin
        self._paging.free(twin)
        self._free_rows.append(twin.row)

    def _grow(self, twin: Request, count: int) -> bool:
        step_tokens = max(self._limits.chunk_tokens, _MOST_SINGLE_TOKENS)
        tokens = min(len(twin.tokens), twin.num_computed_tokens + step_tokens) + count
        if tokens > self._paging.max_tokens(twin, 0):
            return False
        self._paging.extend(twin, tokens)
        return True

    def _add(self, plan: SchedulerOutput, twin: Request, budget: int) -> int:
        """Returns how much of the budget it took. Single tokens keep a step on the decode graphs."""
        start, end = min(twin.num_computed_tokens, len(twin.tokens) - 1), len(twin.tokens)
        reads = end - start > _MOST_SINGLE_TOKENS
        if reads:
            end = min(end, start + budget)
        if end == start:
            return 0
        if twin.kv.num_tokens_in_page_table < twin.kv.num_allocated_tokens:
            self._paging.update_page_table(twin, plan)
        length = end - start if reads else 1
        for at in range(start, end, length):
            tokens = [min(token, self._shared_tokens - 1) for token in twin.tokens[at : at + length]]
            plan.spans.append(
                TokenSpan(twin.row, at, tokens, twin.draw if at + length == len(twin.tokens) else None)
            )
        twin.num_computed_tokens = end
        return end - start if reads else 0


def passes_of(plan: SchedulerOutput) -> Iterator[SchedulerOutput]:
    yield SchedulerOutput(plan.spans, plan.page_updates)
    drafting = [span for span in plan.spans if span.sampling is not None]
    for n in range(plan.draft_tokens - 1 if drafting else 0):
        yield SchedulerOutput(
            [TokenSpan(s.row, s.start + len(s.tokens) + n, [LAST_SAMPLED], s.sampling) for s in drafting]
        )
