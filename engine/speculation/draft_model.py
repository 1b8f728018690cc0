"""Schedules the steps of a draft model, which has its own page pool and prefix cache.

A hand-off does not send the draft model's KV. The draft model prefills a request itself, one chunk before
each step of the target model, while the request decodes as usual. Its steps run in order on one executor, so
its pages can be reused at once, without a fence.
"""

from collections.abc import Iterator
from itertools import takewhile

from ...common.protocol.engine import Sampling
from ..kv_cache.allocator import KvAllocator
from ..kv_cache.page_pool import PagePool
from ..request import Request
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import LAST_SAMPLED, RunnerOutput, SchedulerOutput, TokenSpan

# After a fully accepted draft, the draft model lacks KV for two tokens. Up to this many are scheduled as
# single-token spans, which keeps the step on the decode CUDA graphs.
_MAX_DECODE_TOKENS = 2


class ModelDrafter:
    """A `Drafter` that runs a smaller model.

    For each request it keeps a *draft request*, which shares the request's token list and holds the draft
    model's row, pages and token counts. The two vocabularies may differ at their ends, so only token ids
    below `shared_vocab_size` pass between the models.
    """

    def __init__(self, config: SchedulerConfig, num_pages: int, shared_vocab_size: int) -> None:
        self.pool = PagePool(num_pages)
        self._config = config
        self._allocator = KvAllocator(config, self.pool)
        self._shared_vocab_size = shared_vocab_size
        self._draft_requests: dict[Request, Request] = {}
        # By row, the latest draft. It follows the computed tokens, and all but its last token have KV.
        self._drafts: dict[int, list[int]] = {}
        self._sampling_rows: list[int] = []  # of the step in flight
        self._free_rows = list(range(config.max_running))

    def may_draft(self, request: Request, count: int) -> bool:
        return len(request.tokens) + request.num_pending_outputs + count <= self._config.context_length

    def schedule(self, requests: list[Request], count: int) -> SchedulerOutput | None:
        """Returns the draft model's next step for these requests, or None if it has nothing to compute.

        A request that is no longer listed frees its pages. It may find them in the prefix cache later.
        """
        for request, draft_request in list(self._draft_requests.items()):
            self._keep_accepted(draft_request)
            if request not in requests or not self._extend(draft_request, count):
                self._remove(request)
        for request in requests:
            if request not in self._draft_requests:
                self._admit(request, count)
        step, budget = SchedulerOutput(draft_tokens=count), self._config.chunk_tokens
        for draft_request in self._draft_requests.values():
            budget -= self._add_spans(step, draft_request, budget)
        self._sampling_rows = [span.row for span in step.spans if span.sampling is not None]
        return step if step.spans else None

    def update_from_output(self, output: RunnerOutput) -> None:
        for index, row in enumerate(self._sampling_rows):
            tokens = output.tokens[index :: len(self._sampling_rows)]
            self._drafts[row] = list(takewhile(lambda token: 0 <= token < self._shared_vocab_size, tokens))

    def draft(self, request: Request, count: int) -> list[int]:
        draft_request = self._draft_requests.get(request)
        return self._drafts.get(draft_request.row, [])[:count] if draft_request else []

    def _keep_accepted(self, draft_request: Request) -> None:
        """Counts the accepted tokens of the latest draft as computed, so that their KV is reused."""
        draft, start = self._drafts.pop(draft_request.row, [])[:-1], draft_request.num_computed_tokens
        for drafted, actual in zip(draft, draft_request.tokens[start : start + len(draft)], strict=False):
            if drafted != actual:
                break
            draft_request.num_computed_tokens += 1
        self._allocator.cache_full_pages(draft_request)

    def _admit(self, request: Request, count: int) -> None:
        """Creates the request's draft request, if the draft model's pool has room for it.

        The draft uses the request's seed and temperature, so similar models mostly sample alike.
        """
        params, length, allocator = request.sampling, len(request.tokens), self._allocator
        sampling = Sampling(1, params.temperature, params.top_k, params.top_p, params.min_p, params.seed)
        draft_request = Request("", request.tokens, sampling, hash_seed=request.hash_seed)
        draft_request.kv.page_hashes = request.kv.page_hashes
        own_growth = allocator.pages_for(length + count) - allocator.pages_for(length)
        spare_pages = (own_growth + 2 * len(self._draft_requests)) * len(self._config.kv_specs)
        if (cached := allocator.allocate_prompt(draft_request, length - 1, spare_pages)) is not None:
            draft_request.row = self._free_rows.pop()
            draft_request.num_computed_tokens = cached * self._config.page_size
            self._draft_requests[request] = draft_request
            if not self._extend(draft_request, count):
                self._remove(request)

    def _remove(self, request: Request) -> None:
        draft_request = self._draft_requests.pop(request)
        self._allocator.free(draft_request)
        self._free_rows.append(draft_request.row)

    def _extend(self, draft_request: Request, count: int) -> bool:
        """Allocates pages for the next chunk and a draft. Returns False if the pool has too few."""
        step_tokens = max(self._config.chunk_tokens, _MAX_DECODE_TOKENS)
        num_tokens = min(len(draft_request.tokens), draft_request.num_computed_tokens + step_tokens) + count
        if fits := num_tokens <= self._allocator.max_tokens(draft_request, 0):
            self._allocator.extend(draft_request, num_tokens)
        return fits

    def _add_spans(self, step: SchedulerOutput, draft_request: Request, budget: int) -> int:
        """Schedules the tokens that the draft model lacks, and returns how much prefill budget they use."""
        known, kv = draft_request.tokens, draft_request.kv
        start, end = min(draft_request.num_computed_tokens, len(known) - 1), len(known)
        if is_prefill := end - start > _MAX_DECODE_TOKENS:
            end = min(end, start + budget)
        if end == start:
            return 0
        if kv.num_tokens_in_page_table < kv.num_allocated_tokens:
            self._allocator.update_page_table(draft_request, step)
        length = end - start if is_prefill else 1
        for first in range(start, end, length):
            tokens = [min(token, self._shared_vocab_size - 1) for token in known[first : first + length]]
            sampling = draft_request.span_sampling if first + length == len(known) else None
            step.spans.append(TokenSpan(draft_request.row, first, tokens, sampling))
        draft_request.num_computed_tokens = end
        return end - start if is_prefill else 0


def passes_of(step: SchedulerOutput) -> Iterator[SchedulerOutput]:
    """Yields the forward passes of a draft step. Each reads the previous pass's tokens on the device."""
    yield SchedulerOutput(step.spans, step.page_updates)
    drafting = [span for span in step.spans if span.sampling is not None]
    for n in range(step.draft_tokens - 1 if drafting else 0):
        yield SchedulerOutput(
            [TokenSpan(s.row, s.start + len(s.tokens) + n, [LAST_SAMPLED], s.sampling) for s in drafting]
        )
