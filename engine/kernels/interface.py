"""What a step needs from a device, and the inputs that the Triton kernels and their twins share."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0


class Sequences(NamedTuple):
    """A step's spans on the host, one entry each."""

    first_tokens: Ints  # where each starts among the step's tokens
    rows: Ints
    starts: Ints  # the position of its first token
    counts: Ints


class AttentionMetadata(NamedTuple):
    """How attention is divided among a GPU's programs. A table may end in rows of zeros, which do nothing."""

    pieces: Ints  # token, row, first position, end position, whether it needs a merge
    merges: Ints  # token, first piece, number of pieces
    tiles: Ints  # first token, row, first position, number of tokens, keys that are done already


@dataclass(eq=False)
class ForwardBatch:
    """A step's inputs, all int32. In a CUDA graph only these tensors change, and `sequences` is not read."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]
    pieces: Tensor
    merges: Tensor
    tiles: Tensor
    page_table: Tensor  # [rows, pages]
    sequences: Sequences

    def by_group(self, groups: int) -> list["ForwardBatch"]:
        """A row of the table has the pages of each group in turn, and a kernel reads those of one."""
        return [replace(self, page_table=table) for table in self.page_table.chunk(groups, 1)]


class Rope(NamedTuple):
    cos_sin: Tensor  # [positions, head], float32: the cosines, then the sines
    query_norm: Tensor | None  # [head]; both norms or neither
    key_norm: Tensor | None
    eps: float


class LatentRope(NamedTuple):
    cos_sin: Tensor
    norm: Tensor  # [rank], of the latent
    eps: float
    interleaved: bool


class Routing(NamedTuple):
    """How a token chooses its experts."""

    experts: int
    chosen: int
    sigmoid: bool = (
        False  # or a softmax. With it, a bias joins the choice, and a group counts as its two best
    )
    normalised: bool = False  # the chosen scores sum to 1
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1


class Experts(NamedTuple):
    """Those of one layer on one rank."""

    routing: Routing
    bias: Tensor | None  # [all experts], float32
    first: int
    gate_up: Tensor  # [experts, 2 * width, hidden]
    down: Tensor  # [experts, hidden, width]


class AdapterStack(NamedTuple):
    """Every LoRA adapter's factors for a matrix of up to three stacked parts, padded with zeros."""

    down: Tensor  # [adapters, parts, rank, inputs]; the rank is a multiple of 16
    up: Tensor  # [adapters, outputs, rank], scaled
    bounds: tuple[int, ...]  # of the parts among the outputs, from 0 on


class AdapterWork(NamedTuple):
    """A step's tokens, in tiles that have one adapter each. A place that is not used holds -1."""

    adapters: Tensor  # [tiles]
    tokens: Tensor  # [tiles, tokens]


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Fp8Matrix(NamedTuple):
    values: Tensor  # [outputs, inputs]; int8 for a head that was quantised as it loaded
    scales: Tensor  # [groups, outputs], float32; a weight is its value times its scale
    group: int  # inputs that share a scale; the last group may be shorter
    rounds_inputs: bool
    input_scale: float | None  # None gives each token a scale of its own


class Weights(NamedTuple):
    """A matrix as our products for Hopper take it. With `scales` it is FP8, and rounds its inputs."""

    values: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    input_scale: float | None = None

    @property
    def has_blocks(self) -> bool:
        return self.scales is not None and len(self.scales) > 1


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Projection:
    """A product together with the kernel before it, which for an FP8 product can round its input too."""

    def __init__(self, kernels: "Kernels", linear: Linear) -> None:
        self._kernels = kernels
        self.of = linear

    def of_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self.of(self._kernels.add_norm(x, residual, norm))

    def of_gated(self, gate_up: Tensor) -> Tensor:
        return self.of(self._kernels.silu_mul(gate_up))

    def onto(self, x: Tensor, residual: Tensor) -> Tensor | None:
        """What `add_norm` must still add to `residual` for the product: all of it, its parts, or nothing."""
        return self.of(x)

    def through(
        self, down: "Projection", x: Tensor | None, residual: Tensor, norm: Norm, is_whole: bool
    ) -> Tensor | None:
        """An MLP, of which this is the first product. If it `is_whole`, the result is as of `onto`."""
        return down.of_gated(self.of_norm(x, residual, norm))


class Kernels(Protocol):
    """`qkv` is [tokens, heads + 2 * kv heads, head]. `kv` is one layer: [pages, kv heads, 2, page, head].

    Only the last three dimensions of `kv` are contiguous. An FP8 `kv` comes with `kv_scales`, float32
    [key or value, kv heads], by which what it holds is multiplied.
    """

    num_sms: int  # that the launches from now on will run on

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Linear:
        """Prepares a product. A `shared` weight has another use, so a copy of it takes extra memory."""

    def projection(self, weight: Tensor, bias: Tensor | None) -> Projection: ...

    def fp8_projection(self, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Projection: ...

    def add_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place, and returns the sum's RMS norm.

        `x` may come as [parts, tokens, width], and the norm's weight may be float32.
        """

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        """With GELU's approximation by tanh."""

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, kv_scales: Tensor | None = None
    ) -> None:
        """Normalises and rotates queries and keys in place, and writes keys and values to their pages.

        `qkv` is left with the keys and values as the pages round them, for attention that reads no pages.
        """

    def divide_attention(self, sequences: Sequences) -> AttentionMetadata: ...

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Causal attention over the pages: [tokens, heads * head]. A token is the last of its `window`."""

    def store_latent(
        self, latent: Tensor, queries: Tensor, cache: Tensor, batch: ForwardBatch, rope: LatentRope
    ) -> None:
        """Rotates [tokens, heads, rotary] in place, and finishes and stores [tokens, rank + rotary]."""

    def attend_latent(
        self, queries: Tensor, cache: Tensor, batch: ForwardBatch, rank: int, scale: float
    ) -> Tensor:
        """Contiguous [tokens, heads, rank + rotary] to [tokens, heads, rank]. See `latent.py`."""

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        """What this rank's experts make of the tokens that choose them, plus `shared`."""

    def divide_adapters(self, chosen: Tensor, adapters: int) -> AdapterWork:
        """`chosen` has the number of each token's adapter, or -1."""

    def add_adapters(self, out: Tensor, x: Tensor, stack: AdapterStack, work: AdapterWork) -> Tensor:
        """Adds to contiguous `out` what each token's adapter makes of `x`, and returns it."""

    def sample(
        self, logits: Tensor, draws: Tensor, last_sampled: Tensor, filtered: bool, raw: bool
    ) -> Tensor:
        """One token for each row of `logits`, also stored in `last_sampled`. See `draws.py`.

        Only the result holds `NO_TOKEN`, and only if the logits are `raw`: the next step embeds the other.
        """
