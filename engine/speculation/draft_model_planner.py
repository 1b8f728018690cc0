"""Schedules the pages and the prefill of a draft model, which has its own page pool and prefix cache.

A hand-off does not send the draft model's KV. The draft model prefills a request itself, one chunk before
each step of the target model, while the request decodes as usual. Its passes run in order on one executor, so
its pages can be reused at once, without a fence. The `Speculator` calls this module, and `model_drafter.py`
runs what it schedules.
"""

from ..kv_cache.allocator import KvAllocator
from ..kv_cache.page_pool import PagePool
from ..request import Request
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import SchedulerOutput, Speculation, TokenSpan


class DraftModelPlanner:
    """The `DraftPlanner` of a draft model.

    For each request it keeps a *draft request*, which shares the request's token list and holds the draft
    model's row, pages and token counts. A draft's first pass computes a request's last two tokens, so the
    draft request needs KV for all tokens before those. The draft model may have fewer tokens than the
    target model, so it reads only ids below its `vocab_size`.
    """

    def __init__(self, config: SchedulerConfig, num_pages: int, vocab_size: int) -> None:
        self.pool = PagePool(num_pages)
        self._config = config
        self._allocator = KvAllocator(config, self.pool)
        self._vocab_size = vocab_size
        self._draft_requests: dict[Request, Request] = {}
        self._free_rows = list(range(config.max_running))

    def select(self, plan: Speculation, spans: dict[Request, TokenSpan], length: int) -> list[Request]:
        """A request that is no longer listed frees its pages. It may find them in the prefix cache later."""
        ends = {request: span.start + length for request, span in spans.items()}
        ends = {request: end for request, end in ends.items() if end <= self._config.context_length}
        for request, draft_request in list(self._draft_requests.items()):
            if request.speculation.last_draft_length:  # Drafting has written the KV of the accepted tokens.
                draft_request.num_computed_tokens = len(request.tokens) - 2
            self._allocator.cache_full_pages(draft_request)
            if request not in ends or not self._extend(draft_request, ends[request]):
                self._remove(request)
        for request, end in ends.items():
            # While a draft is in flight, the host lacks tokens that a new draft request would have to read.
            if request not in self._draft_requests and not request.speculation.last_draft_length:
                self._admit(request, end)
        step, budget, ready = SchedulerOutput(), self._config.chunk_tokens, []
        for request, draft_request in self._draft_requests.items():
            span, kv = spans[request], draft_request.kv
            if kv.num_tokens_in_page_table < kv.num_allocated_tokens:
                self._allocator.update_page_table(draft_request, step)
            if not request.speculation.last_draft_length:
                budget -= self._add_chunk(step, draft_request, span.start - 1, budget)
                if draft_request.num_computed_tokens < span.start - 1:
                    continue
            if kv.num_allocated_tokens >= ends[request]:
                before = min(span.start, len(request.tokens))
                plan.draft_model_rows[span.row] = draft_request.row, request.tokens[before - 1 : before][0]
                ready.append(request)
        plan.draft_model_pages = step.page_updates
        plan.draft_model_prefill = step.spans or None
        return ready

    def _admit(self, request: Request, end: int) -> None:
        """Creates the request's draft request, if the draft model has a row and pages for it."""
        draft_request = Request("", request.tokens, request.sampling, hash_seed=request.hash_seed)
        draft_request.kv.page_hashes, draft_request.images = request.kv.page_hashes, request.images
        allocator, num_known = self._allocator, len(request.tokens)
        own_growth = allocator.pages_for(end) - allocator.pages_for(num_known)
        spare_pages = (own_growth + 2 * len(self._draft_requests)) * len(self._config.kv_specs)
        if not self._free_rows:
            return
        reusable = max(0, num_known - 2)
        if (cached := allocator.allocate_prompt(draft_request, reusable, spare_pages)) is not None:
            draft_request.row = self._free_rows.pop()
            draft_request.num_computed_tokens = cached * self._config.page_size
            self._draft_requests[request] = draft_request
            if not self._extend(draft_request, end):
                self._remove(request)

    def _remove(self, request: Request) -> None:
        draft_request = self._draft_requests.pop(request)
        self._allocator.free(draft_request)
        self._free_rows.append(draft_request.row)

    def _extend(self, draft_request: Request, end: int) -> bool:
        """Allocates pages up to `end`, or for the next chunk. Returns False if the pool has too few."""
        chunk_end = draft_request.num_computed_tokens + self._config.chunk_tokens
        if chunk_end < len(draft_request.tokens) - 2:
            end = chunk_end
        if fits := end <= self._allocator.max_tokens(draft_request, 0):
            self._allocator.extend(draft_request, end)
        return fits

    def _add_chunk(self, step: SchedulerOutput, draft_request: Request, end: int, budget: int) -> int:
        """Schedules up to `budget` of the tokens before `end` that lack KV, and returns their number."""
        start = draft_request.num_computed_tokens
        chunk = draft_request.tokens[start : min(end, start + budget)]
        if chunk:
            tokens = [min(token, self._vocab_size - 1) for token in chunk]
            step.spans.append(TokenSpan(draft_request.row, start, tokens, None))
            draft_request.num_computed_tokens += len(chunk)
        return len(chunk)
