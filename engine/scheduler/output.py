"""The messages between the scheduler and the model runner.

Each step, the runner gets a `SchedulerOutput` for the forward pass and a list of `ProcessorInput` for
sampling, and returns a `RunnerOutput`. The runner never sees a `Request`. It knows a request by its *row*,
the request's index in the page table and in the sampler's per-request tensors.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from ...common.protocol.engine import Logprobs, Sampling, Scoring

# Stands for a row's last sampled token while the step that samples it is in flight.
LAST_SAMPLED = -1


class TokenSpan(Struct, array_like=True, gc=False):
    """Consecutive tokens of one request: a prefill chunk, a decode token or a draft token."""

    row: int
    start: int  # the position of the first token
    tokens: list[int]
    sampling: Sampling | None  # how to sample the next token; None if this span samples none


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


class SchedulerOutput(Struct, array_like=True):
    """What one step computes. Rank 0 broadcasts it to all other ranks."""

    spans: list[TokenSpan] = field(default_factory=list)
    page_updates: list[PageUpdate] = field(default_factory=list)
    # If set, the executor reports each layer slice that has written its KV, so a hand-off can send it early.
    reports_layer_progress: bool = False
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target), before the pass
    prompt_logprobs: list[PromptLogprobsSpan] = field(default_factory=list)
    embedded: list[int] = field(default_factory=list)  # the spans whose last hidden state is an embedding
    draft_tokens: int = 0  # if positive, the draft model runs the step and proposes this many tokens a row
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

    # One token for each span that samples. A draft model's step has that for each of its passes in turn.
    tokens: list[int]
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by sample, or by draft position
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    extra_samples: dict[int, list[int]] = field(default_factory=dict)  # first tokens of samples 1 to n - 1
    embeddings: dict[int, list[float]] = field(default_factory=dict)
    # Rows with NaN or infinity in a prompt's hidden states, its logprobs or its embedding. NaN in the logits
    # of a sampled token shows as `NO_TOKEN` in `tokens` instead.
    nan_rows: set[int] = field(default_factory=set)
    image_errors: dict[bytes, str] = field(default_factory=dict)  # why the tower has failed, by image key
