"""The scheduler's record of one step: the `SchedulerOutput` for the runner, and the requests behind it."""

from collections.abc import Iterator
from enum import Enum
from itertools import islice

from ..kv_cache.allocator import KvAllocator
from ..kv_cache.checkpoints import Checkpoints, PendingCheckpoint
from ..request import Request
from .output import LAST_SAMPLED, ProcessorInput, PromptLogprobsSpan, SchedulerOutput, TokenSpan


class BatchKind(Enum):
    """What a batch may contain. With `--enable-pdmux`, decode and prefill each have their own executor."""

    ALL = "all"
    DECODE = "decode"
    PREFILL = "prefill"


class ScheduledBatch:
    """One step's batch, from its scheduling until its results have been applied.

    Its spans are in this order: decode tokens, prefill chunks, draft tokens.
    """

    def __init__(self, allocator: KvAllocator, kind: BatchKind) -> None:
        self.output = SchedulerOutput()
        self.kind = kind
        self.requests: list[Request] = []  # one for each span, apart from the draft tokens' spans
        self.num_decodes = 0
        self.num_prefill_tokens = 0
        self.is_itl_limited = False  # the ITL target limited the prefill tokens
        self.encoder_tokens = 0  # the vision encoder's work, in the unit of `scheduler/images.py`
        self.has_itl_limited_slice = False  # the ITL target limited that work
        self.num_waiting_for_images = 0  # requests that the batch has passed over while an image is decoded
        self.drafts: dict[Request, list[int]] = {}
        self.is_speculative = False  # speculation has spent time on this step, even if it found no draft
        self.has_grammars = False
        # For each request that lacked a grammar mask at sampling time, how many of its positions had one.
        self.num_valid_positions: dict[Request, int] = {}
        self.checkpoints: list[PendingCheckpoint] = []
        self._processed: list[Request] = []  # the requests that sample through the logits processors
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
        """
        output = self.output
        for index, (span, request) in enumerate(self.spans()):
            state = request.kv.state
            assert state is not None
            if span.start < state.num_tokens:
                output.resampled_spans.append(index)
                continue
            state.num_tokens = request.num_scheduled_tokens
            if request.constraint is not None and span.sampling is not None:
                output.kept_spans.append(index)
            if checkpoint := checkpoints.schedule(request, span, output):
                self.checkpoints.append(checkpoint)

    def max_draft_length(self, request: Request) -> int:
        """Returns how many draft tokens the request may get in this batch.

        A draft ends before the request's last token, and leaves each decode request its next page.
        """
        end = min(self._allocator.max_tokens(request, self.num_decodes), request.max_length - 1)
        return end - request.num_scheduled_tokens

    def add_draft(self, request: Request, draft: list[int]) -> None:
        """Adds a span for each draft token. Call it after the last `add`.

        Draft tokens count as neither scheduled nor computed until they have been accepted.
        """
        if (end := request.num_scheduled_tokens + len(draft)) > request.kv.num_tokens_in_page_table:
            self._allocate(request, end)
        for position, token in enumerate(draft, request.num_scheduled_tokens):
            self.output.spans.append(TokenSpan(request.row, position, [token], request.span_sampling))
        if request.constraint is not None:
            request.constraint.start_draft_masks(draft)
        self.drafts[request] = draft

    def spans(self) -> Iterator[tuple[TokenSpan, Request]]:
        """Yields each span with its request, apart from the draft tokens' spans."""
        return zip(self.output.spans, self.requests, strict=False)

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
            or any(request.constraint and request.constraint.draft_masks is None for request in self.drafts)
        )

    def processor_inputs(self) -> list[ProcessorInput]:
        """Returns the inputs of the logits processors for this batch.

        Call it once, after the previous batch's update and before the next batch is scheduled.

        A request whose grammar mask is late gets no input, and its token will be discarded. Its last position
        is scheduled again when the mask is ready.
        """
        inputs: list[ProcessorInput] = []
        for request in self._processed:
            if request.finished:
                continue
            draft = self.drafts.get(request, [])
            inputs += (own := request.processor_inputs(draft))
            if len(own) <= len(draft):
                self.num_valid_positions[request] = len(own)
            if not own:
                request.num_scheduled_tokens -= 1
                request.num_pending_outputs -= 1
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
