"""What a step needs from a device, and the inputs that the Triton kernels and their twins share."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]


class Sequences(NamedTuple):
    """A step's spans on the host, one entry each."""

    first_tokens: Ints  # where each starts among the step's tokens
    rows: Ints
    starts: Ints  # the position of its first token
    counts: Ints


class AttentionWork(NamedTuple):
    """How attention is divided among a GPU's programs. A table may end in rows of zeros, which do nothing."""

    pieces: Ints  # token, row, first position, end position, whether it needs a merge
    merges: Ints  # token, first piece, number of pieces
    tiles: Ints  # first token, row, first position, number of tokens


@dataclass(eq=False)
class Batch:
    """A step's inputs, all int32. In a CUDA graph only these tensors change, and `sequences` is not read."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]
    pieces: Tensor
    merges: Tensor
    tiles: Tensor
    page_table: Tensor  # [rows, pages]
    sequences: Sequences


class Rope(NamedTuple):
    cos_sin: Tensor  # [positions, head], float32: the cosines, then the sines
    query_norm: Tensor | None  # [head]; both norms or neither
    key_norm: Tensor | None
    eps: float


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Kernels(Protocol):
    """`qkv` is [tokens, heads + 2 * kv heads, head]. `kv` is one layer: [pages, kv heads, 2, page, head].

    Only the last three dimensions of `kv` are contiguous.
    """

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Linear:
        """Prepares a product. A `shared` weight has another use, so a copy of it takes extra memory."""

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the sum's RMS norm."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def rope_store(self, qkv: Tensor, kv: Tensor, batch: Batch, rope: Rope) -> None:
        """Normalises and rotates queries and keys in place, and writes keys and values to their pages."""

    def divide_attention(self, sequences: Sequences) -> AttentionWork: ...

    def attend(self, qkv: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Causal attention over the pages: [tokens, heads * head]."""

    def sample(
        self, logits: Tensor, draws: Tensor, last_sampled: Tensor, filtered: bool, raw: bool
    ) -> Tensor:
        """One token for each row of `logits`, also stored in `last_sampled`. See `draws.py`.

        Only the result holds `NO_TOKEN`, and only if the logits are `raw`: the next step embeds the other.
        """
