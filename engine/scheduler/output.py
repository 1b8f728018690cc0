"""The messages between the scheduler and the model runner.

Each step, the runner gets a `SchedulerOutput` for the forward pass and a list of `ProcessorInput` for
sampling, and returns a `RunnerOutput`. The runner never sees a `Request`. It knows a request by its *row*,
the request's index in the page table and in the sampler's per-request tensors.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from ...common.protocol.engine import ExpertStats, Logprobs, Sampling, Scoring

# Stands for a row's last sampled token while the step that samples it is in flight.
LAST_SAMPLED = -1


def draft_placeholders(length: int) -> range:
    """Returns what stands for a row's draft tokens, which are only on the device: -2, -3 and so on."""
    return range(LAST_SAMPLED - 1, LAST_SAMPLED - 1 - length, -1)


class TokenSpan(Struct, array_like=True, gc=False):
    """Consecutive tokens of one request: a prefill chunk, or a decode token and any draft tokens."""

    row: int
    start: int  # the position of the first token; an upper bound while a draft of the request is in flight
    tokens: list[int]
    sampling: Sampling | None  # how to sample the next token; None if this span samples none

    @property
    def draft_length(self) -> int:
        """The number of draft tokens. The span samples a token after each, as well as after its first."""
        return max(0, LAST_SAMPLED - self.tokens[-1])


class PageUpdate(Struct, array_like=True, gc=False):
    """New entries of a row's page table for one KV cache group, from index `first` on.

    In a group of recurrent layers, the first `RecurrentStateSpec.num_pages` entries are the request's state.
    """

    row: int
    first: int
    pages: list[int]
    group: int = 0


class PromptLogprobsSpan(Struct, array_like=True, gc=False):
    """Prompt tokens whose logprobs are wanted. The logits at `offset` in the span score the first of them."""

    span: int  # an index into `SchedulerOutput.spans`
    offset: int
    tokens: list[int]
    scoring: Scoring


class EncoderSlice(Struct, array_like=True, gc=False):
    """Work for the vision tower on one image. A large image takes a slice in each of several steps."""

    key: bytes  # under which the encoder keeps the output
    ticket: int  # under which the preprocessor holds the tower's inputs
    total_flops: int | None  # pause after this much work since the image's start; None runs to its end


class ImageSpan(Struct, array_like=True, gc=False):
    """The positions of one image that a step computes. Those that hold the image token get its features."""

    row: int
    start: int
    length: int
    key: bytes
    first_feature: int  # how many of the image's features belong to earlier positions
    rope_offset: int  # for M-RoPE: what the earlier images add to a position
    columns: int  # for M-RoPE: of the image's grid of tokens


class ImageStep(Struct, array_like=True):
    """What a step does about images, in this order. Only rank 0 runs the encoder."""

    evicted: list[bytes] = field(default_factory=list)  # the keys of outputs to drop
    slices: list[EncoderSlice] = field(default_factory=list)
    # For M-RoPE: what its images add to a row's positions from now on, if that has changed.
    rope_offsets: dict[int, int] = field(default_factory=dict)
    spans: list[ImageSpan] = field(default_factory=list)


class Speculation(Struct, array_like=True):
    """What a step needs for speculation beyond its spans. `speculation/runner.py` describes such a step."""

    max_drafts: int  # the longest draft that this worker ever makes
    # An entry for each of the leading spans that are speculative (see `Sequences`): its `start` minus the
    # true start of its row's previous span, or 0 if it has no such span to follow. The true start is then
    # `start - slack + RowState.num_kept`.
    slacks: list[int] = field(default_factory=list)
    # For a draft head. Each span has the token that follows it, or None if it continues from its row's hidden
    # state. The other two say which rows get a `Request.draft_state` before the step, and return one.
    next_tokens: list[int | None] = field(default_factory=list)
    restored_states: list[tuple[int, bytes]] = field(default_factory=list)
    returned_states: list[int] = field(default_factory=list)
    # For n-gram drafting: rows, each with the tokens that its request has so far.
    histories: list[tuple[int, list[int]]] = field(default_factory=list)
    # For a draft model. Each row with a draft has the draft model's own row, and the token before the span if
    # none of the draft in flight is accepted. The other two are the draft model's own work before it drafts.
    draft_model_rows: dict[int, tuple[int, int]] = field(default_factory=dict)
    draft_model_pages: list[PageUpdate] = field(default_factory=list)
    draft_model_prefill: list[TokenSpan] | None = None
    # These two are filled just before sampling, when the previous step has ended, so only rank 0 has them.
    # They are the speculative spans' true starts, and for a row whose grammar masks do not cover its whole
    # span, the number of positions that they do cover.
    starts: list[int] = field(default_factory=list)
    num_valid: dict[int, int] = field(default_factory=dict)

    def spans_by_draw(self, spans: list[TokenSpan]) -> list[TokenSpan]:
        """Returns spans to sample from: each token of a speculative span alone, at its true position."""
        by_draw = []
        for span, start in zip(spans, self.starts, strict=False):
            if start == span.start and len(span.tokens) == 1:
                by_draw.append(span)
            else:
                by_draw += (
                    TokenSpan(span.row, p, [t], span.sampling) for p, t in enumerate(span.tokens, start)
                )
        return by_draw + spans[len(self.starts) :]


class StepSize(Struct, array_like=True):
    """One attention rank's part of a step under DP attention, as far as the other ranks must know it."""

    num_tokens: int  # 0 in an idle step
    has_prefill: bool = False
    draft_passes: list[int] = field(default_factory=list)  # the number of requests in each pass of a drafter
    has_images: bool = False


class SchedulerOutput(Struct, array_like=True):
    """What one step computes. Rank 0 broadcasts it to all other ranks."""

    spans: list[TokenSpan] = field(default_factory=list)
    page_updates: list[PageUpdate] = field(default_factory=list)
    # If set, the executor reports each layer slice that has written its KV, so a hand-off can send it early.
    reports_layer_progress: bool = False
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target), before the pass
    prompt_logprobs: list[PromptLogprobsSpan] = field(default_factory=list)
    embedded: list[int] = field(default_factory=list)  # the spans whose last hidden state is an embedding
    speculation: Speculation | None = None  # set in every step of a worker with speculation
    adapters: dict[int, str] = field(default_factory=dict)  # the digest of each row's LoRA adapter, if any
    processed_rows: set[int] = field(default_factory=set)  # these sample through the logits processors
    images: ImageStep | None = None  # A step with a slice of the vision tower may have no spans.
    # The rest is only for models with recurrent layers, whose `page_copies` also bring in a row's state, from
    # a checkpoint or from another sample. A span at position 0 starts from a zero state instead.
    checkpoint_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target), after the pass
    # These two are indices into `spans`. The runner keeps the last hidden state of a span whose grammar mask
    # may be late, and a later step samples from it again without computing (see `runner/resampling.py`).
    kept_spans: list[int] = field(default_factory=list)
    resampled_spans: list[int] = field(default_factory=list)
    # With DP attention, the size of each attention rank's part of the step. An idle step has no spans.
    rank_sizes: list[StepSize] = field(default_factory=list)


class ProcessorInput(Struct, gc=False):
    """What the logits processors need to know to sample one position of a request.

    It is not part of `SchedulerOutput`, because penalties and grammar masks depend on the previous step's
    token, which the host learns only after this step's forward pass has been launched.
    """

    row: int
    position: int  # of the token to sample
    sampling: Sampling
    num_output_tokens: int  # before that position
    prompt: list[int] | None  # only in the first input after the request got this row
    new_output: list[int]  # the output tokens since the row's previous input
    mask: bytes | None  # the tokens that the grammar allows, one bit each, lowest first
    draft: Sequence[int] = ()  # draft tokens before the position, which count for this position only


class RunnerOutput(Struct):
    """The results of one step, on the host. All dictionaries are keyed by row."""

    tokens: list[int]  # one for each span that samples, and one more after each draft token
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by sample, or by draft position
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    extra_samples: dict[int, list[int]] = field(default_factory=dict)  # first tokens of samples 1 to n - 1
    embeddings: dict[int, list[float]] = field(default_factory=dict)
    # Rows with NaN or infinity in a prompt's hidden states, its logprobs or its embedding. NaN in the logits
    # of a sampled token shows as `NO_TOKEN` in `tokens` instead.
    nan_rows: set[int] = field(default_factory=set)
    image_errors: dict[bytes, str] = field(default_factory=dict)  # why the tower has failed, by image key
    # For each row with draft tokens, how many the drafter found and how many were accepted.
    drafts: dict[int, tuple[int, int]] = field(default_factory=dict)
    draft_states: dict[int, bytes] = field(default_factory=dict)  # see `Speculation.returned_states`
    experts: ExpertStats | None = None  # this step's part of `EngineStats.experts`
