"""One stream inside an engine. A request for several samples reads the prompt, and then forks into them."""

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
from .kv_cache.request_pages import RequestPages
from .scheduler.output import SamplingRequest
from .speculation.auto_disable import RequestSpecState

_GREEDY = Sampling(1)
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
    # Called during a chunk, with the number of tokens and of leading blocks of layers whose KV is written.
    on_blocks: Callable[[int, int], None] | None = None


class Constraint(Protocol):
    """A grammar's hold on one stream. No call waits."""

    mask: bytes | None  # of the tokens that may come next; None until that is known
    masks_ahead: list[bytes] | None  # the same after each drafted token, for as long as those are allowed

    def advance(self, token: int) -> None: ...

    def foresee(self, draft: list[int]) -> None:
        """Has `masks_ahead` made, and stays where it is."""

    def fork(self, sample: "Request") -> "Constraint":
        """Only before the first token."""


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
    """One sample by itself. Sample 0 keeps the seed, so asking for more samples does not change it."""
    digest = blake2b(struct.pack("<QQ", sampling.seed, sample), digest_size=8, person=b"sample").digest()
    return replace(sampling, samples=1, seed=int.from_bytes(digest) >> 1 if sample else sampling.seed)


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


@dataclass(eq=False, slots=True)
class Request:
    """Always `computed <= planned <= len(tokens) + unseen`. The scheduler works on the last difference."""

    request_id: str
    tokens: list[int]  # the prompt, then the output
    sampling: Sampling
    client: bytes = b""
    attempt: int = 0
    embed: bool = False
    sample: int = 0
    priority: int = 0
    resumed: int = 0  # output tokens that were sampled elsewhere, and count as the end of its prompt here
    rid: str = ""
    timing: RequestTiming = field(default_factory=RequestTiming)
    is_paced: bool = False  # its prompt keeps within the gap target
    hash_seed: bytes = b""  # of its page hashes
    adapter: str | None = None  # the digest of its LoRA adapter
    constraint: Constraint | None = None
    callbacks: PrefillCallbacks = field(default_factory=PrefillCallbacks)

    serial: int = field(init=False, default_factory=_serials.__next__)  # lower for one that came earlier
    prompt_length: int = field(init=False)
    output_start: int = field(init=False)
    max_length: int = field(init=False)
    will_fork: bool = field(init=False)
    plain: bool = field(init=False)  # the draws of its spans are all that it needs
    draw: Sampling = field(init=False)  # for its spans; small, because every rank gets it in every step
    # The samples that have not ended, and the request that stands for each. All of them share this table.
    samples: dict[int, "Request"] = field(init=False)
    next_scored: int = field(init=False)  # the first prompt token that is still to be planned for scoring
    prompt_logprobs: list[PackedLogprobs] | None = None  # until the first event takes them
    num_computed_tokens: int = 0  # tokens whose KV is in the pages
    num_scheduled_tokens: int = 0  # the same, once the steps in flight have run
    num_pending_outputs: int = 0  # tokens that steps in flight will sample; they exist only on the device
    steps_in_flight: int = 0
    row: int = -1  # of the device's tables, while the request runs
    tokens_in_row: int = 0  # leading tokens that choices have told the row of
    kv: RequestPages = field(default_factory=RequestPages)  # only the allocator writes it
    cached_tokens: int | None = None  # of the prompt; None until the request is first admitted
    had_mask: bool = False  # in time for its last choice
    speculation: RequestSpecState = field(default_factory=RequestSpecState)
    status: RequestStatus = RequestStatus.NEW

    def __post_init__(self) -> None:
        asked = self.sampling
        self.prompt_length = self.next_scored = len(self.tokens)
        self.output_start = self.prompt_length - self.resumed
        self.max_length = self.output_start + asked.max_new_tokens
        self.will_fork = asked.samples > 1
        self.samples = dict.fromkeys(range(asked.samples) if self.will_fork else [self.sample], self)
        shaped = has_penalties(asked) or asked.logit_bias or asked.min_new_tokens or asked.grammar is not None
        self.plain = not (shaped or asked.scoring or self.will_fork or self.embed)
        self.draw = replace(asked, stop_token_ids=frozenset()) if self.plain else _GREEDY
        if asked.scoring and asked.scoring.prompt_from:
            self.next_scored, self.prompt_logprobs = min(asked.scoring.prompt_from, len(self.tokens)), []

    @property
    def finished(self) -> bool:
        return self.status is RequestStatus.FINISHED

    @property
    def will_decode_next(self) -> bool:
        """It is a stream, or becomes one with the steps that are planned."""
        return self.num_scheduled_tokens >= len(self.tokens) - 1 and self.max_length > self.prompt_length + 1

    @property
    def awaits_mask(self) -> bool:
        return self.constraint is not None and self.constraint.mask is None

    @property
    def awaits_masks_ahead(self) -> bool:
        return self.constraint is not None and self.constraint.masks_ahead is None

    @property
    def skips_step(self) -> bool:
        """Whether its next token is not to be planned now."""
        if self.embed or self.will_fork:
            return self.num_scheduled_tokens == self.prompt_length
        return self.awaits_mask and not (self.num_pending_outputs or self.had_mask)

    @property
    def reusable_tokens(self) -> int:
        """A token is computed anew if its logits are needed: to score the next one, or to choose it."""
        return (self.next_scored if self.next_scored < self.prompt_length else len(self.tokens)) - 1

    def fork(self, sample: int) -> "Request":
        """Takes one sample over. The first to do so reports the prompt's logprobs."""
        sampling = sampling_of(self.sampling, sample)
        is_long = self.prompt_length >= MIN_SHARED_PROMPT_TOKENS
        tokens = cast(list[int], SampleTokens(self.tokens)) if is_long else self.tokens.copy()
        fork = Request(self.request_id, tokens, sampling, self.client, self.attempt, sample=sample)
        fork.samples, self.samples[sample] = self.samples, fork
        fork.rid, fork.timing = self.rid, RequestTiming(self.timing.trace, self.timing.began_at)
        fork.hash_seed, fork.adapter = self.hash_seed, self.adapter
        fork.cached_tokens, fork.next_scored = self.cached_tokens, self.prompt_length
        fork.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        fork.constraint = self.constraint and self.constraint.fork(fork)
        return fork

    def choice(self) -> SamplingRequest:
        told, self.tokens_in_row, length = self.tokens_in_row, len(self.tokens), self.output_start
        return SamplingRequest(
            row=self.row,
            sampling=self.sampling,
            position=len(self.tokens),
            output_length=len(self.tokens) - length,
            prompt=None if told else self.tokens[:length],
            new_output=self.tokens[max(told, length) :],
            mask=self.constraint.mask if self.constraint else None,
        )

    def choices_ahead(self, draft: list[int]) -> list[SamplingRequest]:
        """One after each drafted token, as if that had been sampled. They follow `choice`."""
        masks = (self.constraint.masks_ahead or []) if self.constraint else [None] * len(draft)
        length, output_length = len(self.tokens), len(self.tokens) - self.output_start
        return [
            SamplingRequest(self.row, self.sampling, length + n, output_length + n, None, [], mask, draft[:n])
            for n, mask in enumerate(masks, 1)
        ]

    def append(self, token: int, logprobs: Logprobs | None) -> TokenEvent:
        """Every output token passes here, wherever it was sampled."""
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
