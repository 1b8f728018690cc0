"""The scheduler's record of one step: the `SchedulerOutput` for the runner, and the requests behind it."""

from collections.abc import Iterator
from enum import Enum
from itertools import islice, takewhile

from ..kv_cache.allocator import KvAllocator
from ..kv_cache.checkpoints import Checkpoints, PendingCheckpoint
from ..request import Request
from .output import (
    LAST_SAMPLED,
    ProcessorInput,
    PromptLogprobsSpan,
    SchedulerOutput,
    TokenSpan,
    draft_placeholders,
)


class BatchKind(Enum):
    """What a batch may contain. With `--enable-pdmux`, decode and prefill each have their own executor."""

    ALL = "all"
    DECODE = "decode"
    PREFILL = "prefill"


class ScheduledBatch:
    """One step's batch, from its scheduling until its results have been applied.

    Its decode spans, with any draft tokens, come before its prefill chunks.
    """

    def __init__(self, allocator: KvAllocator, kind: BatchKind) -> None:
        self.output = SchedulerOutput()
        self.kind = kind
        self.requests: list[Request] = []  # one for each span
        self.num_decodes = 0
        self.num_prefill_tokens = 0
        self.is_itl_limited = False  # the ITL target limited the prefill tokens
        self.encoder_tokens = 0  # the vision encoder's work, in the unit of `scheduler/images.py`
        self.has_itl_limited_slice = False  # the ITL target limited that work
        self.num_waiting_for_images = 0  # requests that the batch has passed over while an image is decoded
        self.drafts: dict[Request, int] = {}  # the length of each draft
        # Whether the logits processors need draft tokens that have not reached the host yet.
        self.awaits_drafts = False
        self.has_grammars = False
        self.late: set[Request] = set()  # their grammar masks were not ready in time for sampling
        self.checkpoints: list[PendingCheckpoint] = []
        self._processed: list[Request] = []  # the requests that sample through the logits processors
        self._draft_tokens: dict[Request, list[int]] = {}  # of those requests
        self._allocator = allocator

    def add(self, request: Request, count: int) -> None:
        """Schedules the request's next `count` tokens. The caller has checked that pages are available."""
        output, start = self.output, request.num_scheduled_tokens
        end = request.num_scheduled_tokens = start + count
        if end > request.kv.num_tokens_in_page_table:
            self._allocate(request, end)
        sampling = None
        if end == len(request.tokens) + request.num_pending_outputs:
            sampling = request.span_sampling
            request.num_pending_outputs += 1
            if request.processor_state is not None:
                self._processed.append(request)
                output.processed_rows.add(request.row)
                self.has_grammars |= request.constraint is not None
        if start < request.prompt_length:
            self._add_prompt_outputs(request, start, end)
        tokens = request.tokens[start:end] or [LAST_SAMPLED]
        output.spans.append(TokenSpan(request.row, start, tokens, sampling))
        if request.adapter is not None:
            output.adapters[request.row] = request.adapter
        request.steps_in_flight += 1
        self.requests.append(request)

    def advance_states(self, checkpoints: Checkpoints) -> None:
        """Records how far each recurrent state advances, and adds the checkpoints that are due.

        Call it after the last `add`. No position may be applied to a state twice. So a position that is
        scheduled again, because its grammar mask was late, is only sampled again.

        A speculative span leaves the state at the span's start, and its row's next span applies the tokens
        that were kept. So it can be computed again, and its checkpoint is of the tokens before it.
        """
        output = self.output
        num_speculative = len(output.speculation.slacks) if output.speculation else 0
        for index, (span, request) in enumerate(self.spans()):
            state = request.kv.state
            assert state is not None
            if index < num_speculative:
                if span.start > len(request.tokens):  # A draft is in flight, so the true start is unknown.
                    continue
                span = TokenSpan(span.row, span.start, [], span.sampling)
            elif span.start < state.num_tokens:
                output.resampled_spans.append(index)
                continue
            else:
                state.num_tokens = request.num_scheduled_tokens
                if request.constraint is not None and span.sampling is not None:
                    output.kept_spans.append(index)
            if checkpoint := checkpoints.schedule(request, span, output):
                self.checkpoints.append(checkpoint)

    def add_draft(self, request: Request, span: TokenSpan, max_length: int) -> None:
        """Appends up to `max_length` draft tokens to a decode span. Call it after the last `add`.

        A draft ends before the request's last token, and leaves each decode request its next page. It also
        ends before the next checkpoint, so that a later span is known to start exactly there.
        """
        start, allocator = request.num_scheduled_tokens, self._allocator
        end = min(start + max_length, allocator.max_tokens(request, self.num_decodes), request.max_length - 1)
        if allocator.checkpoints:
            end = min(end, allocator.checkpoints.next_rolling(request, start) - 1)
        if end <= start:
            return
        if end > request.kv.num_tokens_in_page_table:
            self._allocate(request, end)
        span.tokens += draft_placeholders(end - start)
        self.drafts[request], request.num_scheduled_tokens = end - start, end
        request.num_pending_outputs += end - start
        self.awaits_drafts |= request.processor_state is not None

    def set_draft_tokens(self, tokens_by_row: list[list[int]]) -> None:
        """Takes the device's drafts, and starts their grammar masks. The previous batch must have ended."""
        self.awaits_drafts = False
        for request in self._processed:
            if request in self.drafts and not request.finished:
                stops = request.sampling.stop_token_ids  # nothing is sampled after a stop token
                tokens = tokens_by_row[request.row][: self.drafts[request]]
                draft = list(takewhile(lambda token: token >= 0 and token not in stops, tokens))  # noqa: B023
                if draft:
                    self._draft_tokens[request] = draft
                    if request.constraint is not None:
                        request.constraint.start_draft_masks(draft)

    def spans(self) -> Iterator[tuple[TokenSpan, Request]]:
        return zip(self.output.spans, self.requests, strict=True)

    def hash_prefill_pages(self) -> None:
        """Hashes the pages that the prefill chunks fill, while the device computes them.

        The prefix cache needs the hashes when the step ends, where computing them would add to the TTFT.
        """
        for span, request in islice(self.spans(), self.num_decodes, None):
            if num_full_pages := self._allocator.pages_for(span.start + len(span.tokens) + 1) - 1:
                self._allocator.prefix_lookup.hash_pages(request, num_full_pages)

    @property
    def awaits_masks(self) -> bool:
        """Whether a grammar mask that this batch needs for sampling is still being computed."""
        return self.has_grammars and (
            any(request.awaits_mask for request in self._processed)
            or any(
                request.constraint and request.constraint.draft_masks is None
                for request in self._draft_tokens
            )
        )

    def processor_inputs(self) -> list[ProcessorInput]:
        """Returns the inputs of the logits processors for this batch.

        Call it once, after the previous batch's update and before the next batch is scheduled. Only then are
        the true starts of the speculative spans known, so this also records those.

        A request whose grammar mask is late gets no input, and its token will be discarded. Its last position
        is scheduled again when the mask is ready.
        """
        inputs: list[ProcessorInput] = []
        if plan := self.output.speculation:
            for request in self.requests[: len(plan.slacks)]:
                request.speculation.last_start = request.num_computed_tokens
                plan.starts.append(request.num_computed_tokens)
        for request in self._processed:
            if request.finished:
                continue
            inputs += (own := request.processor_inputs(self._draft_tokens.get(request, [])))
            num_positions = 1 + self.drafts.get(request, 0)
            if plan and len(own) < num_positions:
                plan.num_valid[request.row] = len(own)
            if not own:
                self.late.add(request)
                request.num_scheduled_tokens -= num_positions
                request.num_pending_outputs -= num_positions
                request.speculation.can_draft, request.speculation.last_start = False, None
        return inputs

    def _allocate(self, request: Request, num_tokens: int) -> None:
        self._allocator.extend(request, num_tokens)
        self._allocator.update_page_table(request, self.output)

    def _add_prompt_outputs(self, request: Request, start: int, end: int) -> None:
        """Asks for what only prompt tokens produce: prompt logprobs, an embedding and layer progress."""
        output, span, scoring = self.output, len(self.output.spans), request.sampling.scoring
        first, stop = request.next_scored, min(end + 1, request.prompt_length)
        if scoring is not None and first < stop:
            tokens = request.tokens[first:stop]
            output.prompt_logprobs.append(PromptLogprobsSpan(span, first - 1 - start, tokens, scoring))
            request.next_scored = stop
        if request.embed and end == request.prompt_length:
            output.embedded.append(span)
        output.reports_layer_progress |= request.callbacks.on_layer_slices is not None
