"""What the scheduler asks of one step, and gets back. A runner reads these and never the live requests."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from ...common.protocol.engine import Logprobs, Sampling, Scoring

LAST_SAMPLED = -1  # in place of a token that only the device knows yet


class TokenSpan(Struct, array_like=True, gc=False):
    """Consecutive tokens of one request."""

    row: int
    start: int
    tokens: list[int]
    sampling: Sampling | None  # of a plain draw; None while more of the known tokens remain to be computed


class PageUpdate(Struct, array_like=True, gc=False):
    """Entries of a row's page table, from index `first` on."""

    row: int
    first: int
    pages: list[int]
    group: int = 0


class Scored(Struct, array_like=True, gc=False):
    """Prompt tokens whose logprobs are wanted. The span's token at `offset` predicts the first of them."""

    span: int
    offset: int
    tokens: list[int]
    scoring: Scoring


class SchedulerOutput(Struct, array_like=True):
    """All that every rank must know."""

    spans: list[TokenSpan] = field(default_factory=list)
    page_updates: list[PageUpdate] = field(default_factory=list)
    marks_blocks: bool = False  # somebody wants to know as each block of layers has written its KV
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # from and to, before the step
    scored: list[Scored] = field(default_factory=list)
    embedded: list[int] = field(default_factory=list)  # spans whose last hidden state is wanted
    draft_tokens: int = 0  # if any, the plan is the draft model's, and each span that samples draws so many
    adapters: dict[int, str] = field(default_factory=dict)  # by row, the digests of those that have one


class SamplingRequest(Struct, gc=False):
    """Replaces a span's plain draw. It is made once the step before has ended, so it knows every token."""

    row: int
    sampling: Sampling
    position: int  # of the token to draw
    output_length: int
    prompt: list[int] | None  # only if the row has a new owner
    new_output: list[int]  # since the row's last choice
    mask: bytes | None  # a bit for each token, lowest first
    drafted: Sequence[int] = ()  # tokens before the position that the row must not remember


class RowOutput(Struct, gc=False):
    """What a step found for one row, beyond a plain draw."""

    tokens: list[int] = field(default_factory=list)  # of its choices: one for each sample or position
    logprobs: list[Logprobs] = field(default_factory=list)  # of those, if asked for
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    embedding: list[float] | None = None
    has_nan_states: bool = False  # the hidden state of one of its prompt tokens is NaN or infinite


class RunnerOutput(NamedTuple):
    tokens: list[int]  # one for each span that samples
    details: dict[int, RowOutput]  # by row
