"""One step as the scheduler keeps it: a plan, and the requests that are in it."""

from collections.abc import Iterator
from enum import Enum

from ..kv_cache.allocator import KvAllocator
from ..request import Request
from .output import LAST_SAMPLED, SamplingRequest, SchedulerOutput, Scored, TokenSpan


class BatchKind(Enum):
    """What a lane takes."""

    ALL = "all"
    DECODE = "decode"
    PREFILL = "prefill"


class ScheduledBatch:
    def __init__(self, paging: KvAllocator, work: BatchKind) -> None:
        self.output = SchedulerOutput()
        self.work = work
        self.requests: list[Request] = []  # one for each span, up to those of drafted tokens
        self.streams = 0  # leading requests that decode
        self.drafts: dict[int, list[int]] = {}  # by the span that each follows
        self.is_round = False  # speculation has spent time on it
        self.has_grammars = False
        self.prompt_tokens = 0
        self.is_paced = False  # the gap target has limited them
        self._choosing: list[Request] = []
        self._paging = paging

    def add(self, request: Request, count: int) -> None:
        """The request's next tokens. The caller has seen to it that their pages are available."""
        plan, start, end = self.output, request.num_scheduled_tokens, request.num_scheduled_tokens + count
        if end > request.kv.num_tokens_in_page_table:
            self._page(request, end)
        samples = end == len(request.tokens) + request.num_pending_outputs
        if not request.plain:
            samples = self._add_wishes(request, start, end, is_last=samples)
        tokens = request.tokens[start:end] or [LAST_SAMPLED]
        plan.spans.append(TokenSpan(request.row, start, tokens, request.draw if samples else None))
        if request.adapter is not None:
            plan.adapters[request.row] = request.adapter
        if request.callbacks.on_blocks is not None:
            plan.marks_blocks = True
        request.num_scheduled_tokens = end
        request.num_pending_outputs += samples
        request.steps_in_flight += 1
        self.requests.append(request)

    def room_for_draft(self, request: Request) -> int:
        """A draft ends before the request's last token, and leaves each stream its next page."""
        return (
            min(self._paging.max_tokens(request, self.streams), request.max_length - 1)
            - request.num_scheduled_tokens
        )

    def add_draft(self, span: int, draft: list[int]) -> None:
        """After every `add`. Drafted tokens count as neither planned nor computed until they are kept."""
        request = self.requests[span]
        if (end := request.num_scheduled_tokens + len(draft)) > request.kv.num_tokens_in_page_table:
            self._page(request, end)
        for position, token in enumerate(draft, request.num_scheduled_tokens):
            self.output.spans.append(TokenSpan(request.row, position, [token], request.draw))
        if request.constraint is not None:
            request.constraint.foresee(draft)
        self.drafts[span] = draft

    def spans(self) -> Iterator[tuple[TokenSpan, Request]]:
        """Without those of drafted tokens."""
        return zip(self.output.spans, self.requests, strict=False)

    @property
    def awaits_masks(self) -> bool:
        return self.has_grammars and (
            any(request.awaits_mask for request in self._choosing)
            or any(self.requests[span].awaits_masks_ahead for span in self.drafts)
        )

    def choices(self) -> list[SamplingRequest]:
        """Called once, after the step before has been committed and before the next is planned.

        A request whose mask is late gets no token. Its last position is planned again when it has the mask.
        """
        choices = []
        for request in self._choosing:
            request.had_mask = not request.awaits_mask
            if not request.had_mask:
                request.num_scheduled_tokens -= 1
                request.num_pending_outputs -= 1
            elif not request.finished:
                choices.append(request.choice())
        for span, draft in self.drafts.items():
            if (request := self.requests[span]).had_mask and not request.finished:
                choices += request.choices_ahead(draft)
        return choices

    def _page(self, request: Request, tokens: int) -> None:
        self._paging.extend(request, tokens)
        self._paging.update_page_table(request, self.output)

    def _add_wishes(self, request: Request, start: int, end: int, is_last: bool) -> bool:
        """What a request wants of its span beyond a plain draw. Says whether the span samples."""
        span, scoring = len(self.output.spans), request.sampling.scoring
        first, stop = request.next_scored, min(end + 1, request.prompt_length)
        if scoring is not None and first < stop:
            self.output.scored.append(Scored(span, first - 1 - start, request.tokens[first:stop], scoring))
            request.next_scored = stop
        if is_last and request.embed:
            self.output.embedded.append(span)
        elif is_last:
            self._choosing.append(request)
            self.has_grammars = self.has_grammars or request.constraint is not None
        return is_last and not request.embed
