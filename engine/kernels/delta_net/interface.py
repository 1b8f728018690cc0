"""The back-end interface of Gated DeltaNet, which `layers/delta_net.py` calls.

A token's queries, keys and values first pass a short causal convolution and a SiLU, and its queries and keys
are scaled to unit length. Each value head then updates a matrix `S`, [value size, key size]:

    S = S * exp(-rate * softplus(a + dt_bias))
    S = S + sigmoid(b) * outer(v - S @ k, k)
    output = RMSNorm(S @ q / sqrt(key size)) * SiLU(z)

Kimi Delta Attention (KDA) differs in two ways. Each column of `S` has its own `a`, and so its own decay, and
the output's gate is sigmoid(z).

A *state head* is one key head with its value heads. Its *channels* are its query, its key and its values, in
that order. Its state is float32, and holds each value head's `S` and then the convolution's earlier inputs,
[convolution width - 1, channels]. Those form a ring buffer, in which position `p` has row `p % (width - 1)`.

A token cannot be taken out of a state again, so a speculative span adds none of its tokens to the stored
state. It keeps their inputs instead, which are far smaller. The row's next span, which must be speculative
too, first *replays* the tokens that were accepted. A step thus reads and writes the state once, and
afterwards the pages hold the state from just before each speculative span's first token.

`TritonDeltaNetBackend` in `backend.py` implements the interface for GPUs, and `ReferenceDeltaNetBackend` in
`reference/delta_net.py` for the CPU.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..attention.interface import AttentionBackend, ForwardBatch

L2_NORM_EPS = 1e-6  # of the queries and keys


@dataclass(frozen=True)
class DeltaNetShape:
    """The head shape of a Gated DeltaNet layer, in a whole model or on one rank."""

    num_heads: int  # state heads
    group_size: int  # the value heads of each state head
    key_size: int
    value_size: int
    conv_width: int
    is_kda: bool = False  # `group_size` is then 1

    @property
    def value_heads(self) -> int:
        return self.num_heads * self.group_size

    @property
    def num_decays(self) -> int:
        """The number of decays that a token has in all heads."""
        return self.value_heads * (self.key_size if self.is_kda else 1)

    @property
    def channels(self) -> int:
        """The convolution's channels in one state head."""
        return 2 * self.key_size + self.group_size * self.value_size

    @property
    def matrix_values(self) -> int:
        """The values that one state head's matrices take at the start of its state."""
        return self.group_size * self.value_size * self.key_size

    @property
    def state_values(self) -> int:
        return self.matrix_values + (self.conv_width - 1) * self.channels

    @property
    def kept_widths(self) -> tuple[int, int, int]:
        """The widths of `qkv`, `b` and `a`, which are what a speculative span keeps of each token."""
        return self.num_heads * self.channels, self.value_heads, self.num_decays

    @property
    def kept_width(self) -> int:
        """The sum of `kept_widths`, padded so that each token's inputs are aligned."""
        return -(-sum(self.kept_widths) // 16) * 16


class DeltaNetInputs(NamedTuple):
    """The projections of a step's tokens. They may be column ranges of one GEMM's output."""

    qkv: Tensor  # [tokens, state heads * channels]
    z: Tensor  # [tokens, value heads * value size]
    b: Tensor  # [tokens, value heads]
    a: Tensor  # [tokens, decays]


class DeltaNetWeights(NamedTuple):
    """One layer's weights apart from its projections. All are contiguous and float32."""

    conv: Tensor  # [convolution width, state heads * channels]; the last row multiplies the current token
    rate: Tensor  # [value heads]: exp(A_log)
    dt_bias: Tensor  # [decays]
    norm: Tensor  # [value size]
    eps: float


class DeltaNetBackend(AttentionBackend, Protocol):
    """Gated DeltaNet over a paged state."""

    def attend(
        self,
        inputs: DeltaNetInputs,
        weights: DeltaNetWeights,
        state: Tensor,
        batch: ForwardBatch,
        kept: Tensor | None = None,
    ) -> Tensor:
        """Advances each span's state by its tokens, and returns [tokens, value heads * value size].

        `state` is one layer's view of the pool, [pages, state heads, values]. A head's state is the
        concatenation of its values in the first pages of the span's row of the page table. A span at
        position 0 starts from zeros, whatever those pages hold. The page table's last row is scratch, and
        its spans neither read nor write any state.

        Speculative spans need `kept`, [rows of the page table, longest span, `kept_width`] in the
        model's dtype. It holds the inputs of each row's last speculative span.
        """
