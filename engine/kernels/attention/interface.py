"""The attention back-end interface, and the batch that a forward pass receives.

An attention layer asks `Kernels.attention` for the back end that suits its head shape, and layers with the
same shape share one. In every step the runner asks each back end for its metadata, which is a few int32
tables. The runner copies the tables to the device with the tokens, in one buffer, and never looks inside
them. The back end then finds them in `ForwardBatch.attention_metadata`. So one model can mix kinds of
attention, and a new back end changes neither the runner nor the CUDA graphs.

`hopper_backend.py` implements the interface for Hopper, `backend.py` for any GPU, and
`reference/attention.py` for the CPU. MLA extends it in `mla/interface.py`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
TableShape = tuple[int, ...]

# The scratch memory in which a GPU's decode attention keeps the results of KV splits, in deterministic mode.
PARTIAL_SOFTMAX_BYTES = 128 * 2**20
WIDENED_CACHE_BYTES = 256 * 2**20  # the scratch memory into which long prefill chunks convert an FP8 cache


@dataclass(frozen=True)
class Sequences:
    """The token spans of a step, on the host. It unpacks to four arrays, each with one entry for each span.

    A span is the run of consecutive tokens that the step computes for one request. A *speculative span* has a
    request's last token and then any draft tokens, and a later step may take back any of them. A *decode
    span* is speculative or has one token. All other spans are prefill spans.

    The host may not know yet how many of a request's draft tokens were accepted. So a decode span's entry in
    `context_lens` is only an upper bound, and `ForwardBatch.positions` has its true positions.
    """

    query_starts: Ints  # the index of the span's first token among the step's tokens
    rows: Ints  # the span's row of the page table
    context_lens: Ints  # the number of tokens that precede the span in its request
    query_lens: Ints  # the number of tokens in the span
    num_speculative: int = 0  # this many leading spans are speculative
    # No speculative span is longer than this, and 0 means that there are none. It selects the kernels, so a
    # CUDA graph serves only steps with the value that it was captured with.
    max_decode_len: int = 0

    @classmethod
    def empty(cls, max_decode_len: int = 0) -> "Sequences":
        """Returns the `sequences` with which a CUDA graph is captured."""
        none = np.zeros(0, np.int32)
        return cls(none, none, none, none, 0, max_decode_len)

    def __iter__(self) -> Iterator[Ints]:
        return iter((self.query_starts, self.rows, self.context_lens, self.query_lens))

    @property
    def is_decode(self) -> NDArray[np.bool_]:
        is_decode: NDArray[np.bool_] = self.query_lens == 1
        is_decode[: self.num_speculative] = True
        return is_decode

    def stacked(self) -> Ints:
        """Returns the four arrays as the columns of one, [spans, 4]."""
        return np.array(tuple(self)).T

    def by_token(self) -> "Sequences":
        """Returns the same tokens, with each token of a speculative span as a span of its own."""
        if not self.num_speculative:
            return self
        pieces = np.where(self.is_decode, self.query_lens, 1)
        offsets = (np.arange(pieces.sum()) - (pieces.cumsum() - pieces).repeat(pieces)).astype(np.int32)
        firsts, rows, starts, counts = (column.repeat(pieces) for column in self)
        return Sequences(firsts + offsets, rows, starts + offsets, counts // pieces.repeat(pieces))

    def within(self, tokens: slice) -> "Sequences":
        """Returns the parts of the spans that lie in a range of the step's tokens, as a step of their own."""
        firsts = np.maximum(self.query_starts, tokens.start)
        counts = np.minimum(self.query_starts + self.query_lens, tokens.stop) - firsts
        starts, is_kept = self.context_lens + firsts - self.query_starts, counts > 0
        firsts, rows, starts, counts = (
            column[is_kept] for column in (firsts - tokens.start, self.rows, starts, counts)
        )
        num_speculative = int(is_kept[: self.num_speculative].sum())
        return Sequences(firsts, rows, starts, counts, num_speculative, self.max_decode_len)


class HalfBatch(NamedTuple):
    """One half of a `ForwardBatch` under two-batch overlap. The attention back ends take it for a step."""

    tokens: slice  # of the whole batch
    attention_metadata: dict["AttentionBackend", list[Tensor]]
    sequences: Sequences


class ImageFeatures(NamedTuple):
    """The vision tower's outputs, at the rows of a step's image tokens. The other rows are zero."""

    is_image: Tensor  # [tokens, 1], bool
    # [1 + DeepStack layers, tokens, hidden size]. Entry 0 replaces the embeddings, and entry n is added to
    # the input of layer n.
    by_layer: Tensor

    def replace_embeddings(self, embeddings: Tensor) -> Tensor:
        return self.by_layer[0].where(self.is_image, embeddings)


@dataclass(eq=False)
class ForwardBatch:
    """The inputs of one forward pass. All tensors are int32 and on the device.

    A CUDA graph replays with new contents in the same tensors. It is captured with empty `sequences`, so a
    kernel that can run in a graph must take everything that varies from the tensors.
    """

    tokens: Tensor  # [tokens]
    # [tokens]. Kernels read it before their PDL wait, so a kernel that corrects it must not use PDL.
    positions: Tensor
    rows: Tensor  # [tokens], each token's row of the page table
    attention_metadata: dict["AttentionBackend", list[Tensor]]  # what each back end's `build_metadata` made
    page_table: Tensor  # [rows, pages]
    sequences: Sequences
    # [tokens], the last position that each prefill token sees in a bidirectional layer: its image's last, or
    # for text its own. An image must end within the token's span. None stands for `positions`.
    last_visible: Tensor | None = None
    # [tokens], each token's row of `Rope.cos_sin` if that is not its position, as with M-RoPE.
    rope_positions: Tensor | None = None
    # [rows of the page table], for recurrent layers: how many tokens of the row's previous span were kept, if
    # that span was speculative, and otherwise 0. Only a step with speculative spans needs it.
    num_accepted: Tensor | None = None
    images: ImageFeatures | None = None  # None if no token can be an image's
    is_prefill_graph: bool = False  # whether a CUDA graph for steps with prefill is built with this batch
    halves: Sequence[HalfBatch] = ()  # two of them if this pass uses two-batch overlap
    # A back end may keep here what it computes in one layer and reuses in the later layers of the same group.
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def cos_sin_rows(self) -> Tensor:
        return self.positions if self.rope_positions is None else self.rope_positions

    def exact_sequences(self) -> Sequences:
        """Returns `sequences` with true context lengths. It waits for the device, so it is for the CPU."""
        return replace(self.sequences, context_lens=self.positions.cpu().numpy()[self.sequences.query_starts])

    def of_half(self, half: HalfBatch) -> "ForwardBatch":
        """Returns one of `halves` as a batch. It has copies, since Triton recompiles for unaligned views."""
        tokens, positions, rows = (
            each[half.tokens].clone() for each in (self.tokens, self.positions, self.rows)
        )
        batch = ForwardBatch(
            tokens, positions, rows, half.attention_metadata, self.page_table, half.sequences
        )
        batch.num_accepted = self.num_accepted
        if self.rope_positions is not None:
            batch.rope_positions = self.rope_positions[half.tokens].clone()
        return batch

    def by_group(self, groups: int) -> list["ForwardBatch"]:
        """Returns a batch for each KV cache group, with only that group's columns of the page table."""
        return [replace(self, page_table=table) for table in self.page_table.chunk(groups, 1)]


@dataclass(frozen=True)
class MhaHeadShape:
    """The head shape of multi-head or grouped-query attention on one rank.

    Layers with and without a sliding window share a back end, so a step builds their metadata only once.
    """

    num_heads: int
    num_kv_heads: int
    head_size: int
    softcap: float | None = None  # each scaled score becomes softcap * tanh(score / softcap), as in Gemma 2
    is_gated: bool = False  # whether `qkv` has a gate after each query head, which the back end skips
    has_fp8_cache: bool = False  # this only guides the choice of launch parameters
    # Whether prefill follows `ForwardBatch.last_visible`, so that an image's tokens all see each other. A
    # sliding window still hides old keys, but never later ones.
    is_bidirectional: bool = False

    def last_visible(self, batch: ForwardBatch) -> Tensor | None:
        """Returns the last position that each token sees, or None if these layers are always causal."""
        if not self.is_bidirectional:
            return None
        return batch.positions if batch.last_visible is None else batch.last_visible


class Rope(NamedTuple):
    """One layer's rotary embedding, and the optional RMSNorm of each query and key head that precedes it."""

    # [positions, rotary size], float32: the cosines, then the sines. With partial RoPE the rotary size is
    # less than the head size, and only that many leading features of a head rotate.
    cos_sin: Tensor
    query_norm: Tensor | None  # [head size]; a layer has both norms or neither
    key_norm: Tensor | None
    eps: float
    value_norm: bool = False  # whether value heads get an RMSNorm too, without a weight; needs the other two


class AttentionBackend(Protocol):
    """What the runner needs from a back end of any kind. The defaults suit one that has no device tables.

    Two executors may use a back end at once, so it must keep nothing about a step in itself.
    """

    def build_metadata(self, sequences: Sequences) -> Sequence[Ints]:
        """Returns the tables that the kernels read in this step. It runs on the host, once for all layers."""
        return ()

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        """Returns table shapes that hold any step with at most these numbers of tokens and spans.

        A CUDA graph is captured with tables of these shapes. The runner pads a step's tables with rows of
        zeros, which the kernels must skip. `num_decodes` counts spans, and `max_decode_len` is that of
        `Sequences`.
        """
        return []


class MhaBackend(AttentionBackend, Protocol):
    """Multi-head and grouped-query attention over the paged KV cache.

    `qkv` is contiguous [tokens, heads + 2 * KV heads, head size], apart from gates. `kv` is a layer's cache,
    [pages, KV heads, key or value, page size, head size], and only its last three dimensions are contiguous.
    An FP8 `kv` comes with `kv_scales`, float32 [key or value, KV heads], which multiply the stored values.
    """

    def rope_and_store(
        self, qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, kv_scales: Tensor | None
    ) -> None:
        """Normalises and rotates the queries and keys, and writes the keys and values to `kv`.

        The queries are changed in place. The keys and values in `qkv` may or may not be.
        """

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Returns causal attention as [tokens, heads * head size]. A `window` counts the token itself.

        `sinks` is float32 [heads]. Each is one more score in its head's softmax, which has no value.
        """

    def store_and_attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        rope: Rope,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Runs `rope_and_store` and then `attend`. A back end may fuse the two, and leave `qkv` unchanged."""
        self.rope_and_store(qkv, kv, batch, rope, kv_scales)
        return self.attend(qkv, kv, batch, kv_scales, window, sinks)


_Spec = TypeVar("_Spec", bound=Hashable)
_Backend = TypeVar("_Backend", bound=AttentionBackend)


@dataclass
class AttentionBackends:
    """The back ends of one model on one device. The first layer that asks for a spec creates its back end."""

    create_mha: Callable[[MhaHeadShape], MhaBackend]
    in_use: dict[Hashable, AttentionBackend] = field(default_factory=dict)

    def for_mha(self, spec: MhaHeadShape) -> MhaBackend:
        return self.get(spec, self.create_mha)

    def get(self, spec: _Spec, create: Callable[[_Spec], _Backend]) -> _Backend:
        """Returns the back end for a spec of any kind, and creates it if it is the first."""
        if spec not in self.in_use:
            self.in_use[spec] = create(spec)
        return cast(_Backend, self.in_use[spec])
