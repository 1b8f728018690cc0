"""The state of one sequence in an engine. `intake.py` creates it, and the scheduler advances it.

A request for `n` samples prefills its prompt once, and then forks into one `Request` for each sample.
"""

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from hashlib import blake2b
from typing import Protocol, cast

from msgspec.structs import replace

from ..common.observability.request_timing import Stage, TraceMark
from ..common.protocol.engine import Logprobs, PackedLogprobs, Sampling, TokenEvent
from ..common.protocol.images import PromptImage
from .kv_cache.request_pages import RequestPages
from .scheduler.output import ProcessorInput
from .speculation.draft_lengths import RequestSpecState

_serials = itertools.count()
# The samples of a shorter prompt each copy it, because a plain list is faster in the scheduler's loop.
MIN_SHARED_PROMPT_TOKENS = 8192


class RequestStatus(IntEnum):
    """Which of the scheduler's queues holds a request. Only the scheduler changes it."""

    NEW = auto()  # in no queue yet; a KV connector may be holding it
    WAITING_FOR_GRAMMAR = auto()  # its grammar is being compiled
    WAITING = auto()  # it needs pages and a row; a retracted request returns here
    WAITING_FOR_PREFETCH = auto()  # the cache tiers are loading its prefix
    PREFILLED = auto()  # it has its prompt's KV from a hand-off or a fork, and needs a row
    RUNNING = auto()
    FINISHED = auto()


class Constraint(Protocol):
    """A request's position in its grammar. Masks are computed on other threads, so no method blocks.

    `_Constraint` in `sampling/grammar.py` implements it.
    """

    mask: bytes | None  # the tokens that may come next; None while that is being computed
    draft_masks: list[bytes] | None  # the same after each draft token, up to the first that is not allowed

    def advance(self, token: int) -> None:
        """Consumes a sampled token, and starts computing the next `mask`."""

    def start_draft_masks(self, draft: list[int]) -> None:
        """Starts computing `draft_masks`, without consuming the draft."""

    def fork(self, sample: "Request") -> "Constraint":
        """Returns a constraint for one of the request's samples. No token may have been consumed yet."""


@dataclass(slots=True)
class ProcessorState:
    """The host's state for a request that samples through the logits processors."""

    num_sent_tokens: int = 0  # the leading tokens that the processors have been given for its current row
    had_mask: bool = False  # its grammar mask was ready in time when it last sampled


@dataclass(slots=True)
class RequestTiming:
    """The state that `scheduler/timing.py` keeps for a request's metrics and trace."""

    trace: TraceMark | None = None  # set if the client wants the request's stages as trace spans
    began_at: float | None = None  # when it entered its first stage
    stage: Stage | None = None


@dataclass(slots=True)
class PrefillCallbacks:
    """How the exporter and the NaN guard follow a request's prefill."""

    # Called after each chunk, while the request still holds its pages. The last chunk's call has the first
    # token of each sample, and their logprobs.
    on_progress: Callable[[list[int], list[Logprobs]], None] | None = None
    # Called during a chunk, with the number of tokens and of leading layer slices whose KV is written.
    on_layer_slices: Callable[[int, int], None] | None = None


class SampleTokens:
    """The tokens of one of `n` samples: a prompt that all samples share, and then this sample's output.

    It has the part of a list's interface that the engine uses. Copies of a prompt of 128,000 tokens for 128
    samples would take 130 MB. Callers must not change a slice, which may be the shared prompt itself.
    """

    __slots__ = ("_output", "_prompt")

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        self._output: list[int] = []

    def __len__(self) -> int:
        return len(self._prompt) + len(self._output)

    def __getitem__(self, part: slice) -> list[int]:
        prompt_length = len(self._prompt)
        start, stop, _ = part.indices(len(self))
        if (start, stop) == (0, prompt_length):
            return self._prompt
        output = self._output[max(start - prompt_length, 0) : max(stop - prompt_length, 0)]
        return self._prompt[start:stop] + output

    def append(self, token: int) -> None:
        self._output.append(token)


def sampling_of(sampling: Sampling, sample: int) -> Sampling:
    """Returns the parameters of one of `n` samples. Sample 0 keeps the seed, so `n` does not change it."""
    digest = blake2b(struct.pack("<QQ", sampling.seed, sample), digest_size=8, person=b"sample").digest()
    return replace(sampling, samples=1, seed=int.from_bytes(digest) >> 1 if sample else sampling.seed)


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


@dataclass(eq=False, slots=True)
class Request:
    """One sequence, with a small object for each other part of the engine that keeps state for it.

    Always `num_computed_tokens <= num_scheduled_tokens <= len(tokens) + num_pending_outputs`. The last
    difference is the number of tokens that the scheduler still has to schedule. While a draft is in flight,
    the scheduled and the pending tokens include all of it.
    """

    # What was submitted.
    request_id: str
    tokens: list[int]  # the prompt, then the output
    sampling: Sampling
    client: bytes = b""
    attempt: int = 0
    embed: bool = False
    sample: int = 0  # which of the `n` samples this is
    priority: int = 0
    resumed: int = 0  # output tokens that another worker sampled before a failover; here they end the prompt
    rid: str = ""  # the id that the API's client sees, for logs
    # If set, `PrefillBudget` limits its prefill chunks so that the decode requests meet their ITL target.
    is_itl_limited: bool = False
    hash_seed: bytes = b""  # only requests with the same seed share cached pages
    adapter: str | None = None  # the digest of its LoRA adapter
    images: tuple[PromptImage, ...] = ()

    # The state of other parts of the engine.
    kv: RequestPages = field(default_factory=RequestPages)
    constraint: Constraint | None = None
    processor_state: ProcessorState | None = None  # None if it needs no logits processor
    speculation: RequestSpecState = field(default_factory=RequestSpecState)
    # A draft head's input at the prompt's last position, in the model's dtype. The head's KV there depends on
    # the first output token, so it is written after a hand-off or a fork, by the first decode step.
    draft_state: bytes = b""
    timing: RequestTiming = field(default_factory=RequestTiming)
    callbacks: PrefillCallbacks = field(default_factory=PrefillCallbacks)

    # Derived from what was submitted.
    serial: int = field(init=False, default_factory=_serials.__next__)  # counts requests in order of arrival
    prompt_length: int = field(init=False)
    output_start: int = field(init=False)  # `prompt_length` without the resumed tokens
    max_length: int = field(init=False)
    will_fork: bool = field(init=False)
    # `sampling` without its large fields, because every rank gets it in every step. None for an embedding.
    span_sampling: Sampling | None = field(init=False)

    # The scheduler's state.
    status: RequestStatus = RequestStatus.NEW
    # The unfinished samples, each with the `Request` that computes it. All forks share this dictionary.
    samples: dict[int, "Request"] = field(init=False)
    num_computed_tokens: int = 0  # tokens whose KV has been written
    num_scheduled_tokens: int = 0  # the same, once the steps in flight have run
    num_pending_outputs: int = 0  # tokens, or the embedding, that the steps in flight will produce
    steps_in_flight: int = 0
    row: int = -1  # its index in the device's per-request tensors, while it runs
    cached_tokens: int | None = None  # prompt tokens found in the prefix cache; None until first admitted
    next_scored: int = field(init=False)  # the first prompt token whose logprob is still to be scheduled
    prompt_logprobs: list[PackedLogprobs] | None = None  # collected here until the first event sends them

    def __post_init__(self) -> None:
        params = self.sampling
        self.prompt_length = self.next_scored = len(self.tokens)
        self.output_start = self.prompt_length - self.resumed
        self.max_length = self.output_start + (1 if self.embed else params.max_new_tokens)
        self.will_fork = params.samples > 1
        self.samples = dict.fromkeys(range(params.samples) if self.will_fork else [self.sample], self)
        small = replace(params, stop_token_ids=frozenset(), logit_bias=(), grammar=None)
        self.span_sampling = None if self.embed else small
        changes_logits = has_penalties(params) or params.logit_bias or params.min_new_tokens
        # A fork needs no processor, but the processed rows' chunks also bound the draws of a kernel call.
        if (changes_logits or params.grammar is not None or self.will_fork) and not self.embed:
            self.processor_state = ProcessorState()
        if params.scoring and params.scoring.prompt_from:
            self.next_scored, self.prompt_logprobs = min(params.scoring.prompt_from, len(self.tokens)), []

    @property
    def finished(self) -> bool:
        return self.status is RequestStatus.FINISHED

    @property
    def will_decode_next(self) -> bool:
        """Whether it is decoding, or will be once the steps in flight have run."""
        return self.num_scheduled_tokens >= len(self.tokens) - 1 and self.max_length > self.prompt_length + 1

    @property
    def has_images_left(self) -> bool:
        """Whether a request with `images` has yet to schedule a token of one."""
        return self.num_scheduled_tokens < self.images[-1].end

    @property
    def awaits_mask(self) -> bool:
        return self.constraint is not None and self.constraint.mask is None

    @property
    def skips_step(self) -> bool:
        """Whether a request with a `processor_state` must stay out of the next batch.

        A prompt does not decode before it forks. A request whose last mask was late waits for that mask.
        """
        if self.will_fork:
            return self.num_scheduled_tokens == self.prompt_length
        assert self.processor_state is not None
        return self.awaits_mask and not (self.num_pending_outputs or self.processor_state.had_mask)

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache. A token whose logits are needed may not."""
        return (self.next_scored if self.next_scored < self.prompt_length else len(self.tokens)) - 1

    def fork(self, sample: int) -> "Request":
        """Returns a new request that takes over one sample. The first fork reports the prompt logprobs."""
        sampling = sampling_of(self.sampling, sample)
        is_long = self.prompt_length >= MIN_SHARED_PROMPT_TOKENS
        tokens = cast(list[int], SampleTokens(self.tokens)) if is_long else self.tokens.copy()
        fork = Request(self.request_id, tokens, sampling, self.client, self.attempt, sample=sample)
        fork.samples, self.samples[sample] = self.samples, fork
        fork.rid, fork.timing = self.rid, RequestTiming(self.timing.trace, self.timing.began_at)
        fork.hash_seed, fork.adapter, fork.images = self.hash_seed, self.adapter, self.images
        fork.cached_tokens, fork.next_scored = self.cached_tokens, self.prompt_length
        fork.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        fork.draft_state = self.draft_state
        fork.constraint = self.constraint and self.constraint.fork(fork)
        return fork

    def processor_inputs(self, draft: list[int]) -> list[ProcessorInput]:
        """Returns an input for the next position, and one for the position after each draft token.

        The list ends at the first position whose grammar mask is missing, so it may be empty.
        """
        state, constraint = self.processor_state, self.constraint
        assert state is not None
        state.had_mask = not self.awaits_mask
        if not state.had_mask:
            return []
        row, length, start, sent = self.row, len(self.tokens), self.output_start, state.num_sent_tokens
        prompt, new_output = None if sent else self.tokens[:start], self.tokens[max(sent, start) :]
        state.num_sent_tokens, mask = length, constraint.mask if constraint else None
        inputs = [ProcessorInput(row, length, self.sampling, length - start, prompt, new_output, mask)]
        draft_masks = (constraint.draft_masks or []) if constraint and draft else [None] * len(draft)
        for n, mask in enumerate(draft_masks, 1):
            end = length + n
            inputs.append(ProcessorInput(row, end, self.sampling, end - start, None, [], mask, draft[:n]))
        return inputs

    def append(self, token: int, logprobs: Logprobs | None) -> TokenEvent:
        """Appends an output token, whichever worker sampled it, and returns the event for the client."""
        position = len(self.tokens) - self.output_start
        self.tokens.append(token)
        event = TokenEvent(
            self.request_id, self.attempt, position, token, None, self.cached_tokens or 0, None, self.sample
        )
        if token in self.sampling.stop_token_ids:
            event.finish = "stop"
        elif len(self.tokens) == self.max_length:
            event.finish = "length"
        elif self.constraint is not None:
            self.constraint.advance(token)
        if logprobs is not None:
            event.logprobs, event.prompt_logprobs, self.prompt_logprobs = logprobs, self.prompt_logprobs, None
        return event
