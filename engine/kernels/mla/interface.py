"""The interface of the MLA back ends, which `MlaAttention` and `Indexer` call.

`backend.py` and `sparse.py` implement it for GPUs, and `reference/mla.py` and `reference/sparse_mla.py` for
the CPU.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..attention.interface import AttentionBackend, ForwardBatch

# The elements of the workspace into which a GPU's prefill expands keys and values: 160 MiB in 16 bits.
WORKSPACE_VALUES = 80 * 2**20


class IndexerShape(NamedTuple):
    """The sizes of sparse MLA's indexer. Each token attends to the `top_k` tokens that it scores best."""

    num_heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True)
class MlaHeadShape:
    """The head shape of DeepSeek's multi-head latent attention (MLA) on one rank."""

    num_heads: int
    kv_lora_rank: int
    rope_size: int  # `qk_rope_head_dim` in the model's configuration
    nope_size: int  # `qk_nope_head_dim`
    value_size: int  # `v_head_dim`
    scale: float  # multiplies the attention scores
    indexer: IndexerShape | None = None  # set if the attention is sparse

    def entry_size(self, size_ratio: int) -> int:
        """Returns the length of a token's cache entry, in elements of the cache's dtype.

        `size_ratio` is the size of the model's dtype over that of the cache's: 2 for bf16 with an FP8 cache.
        """
        return self.kv_lora_rank + self.rope_size * size_ratio


class MlaRope(NamedTuple):
    """One MLA layer's rotary embedding, and the RMSNorm of its latent vector."""

    cos_sin: Tensor  # [positions, rope size], float32
    norm: Tensor  # [kv_lora_rank]
    eps: float
    interleaved: bool  # whether neighbouring features rotate as a pair, instead of the two halves


class MlaWeights(NamedTuple):
    """One MLA layer's up-projections, and the scale of its cache."""

    # `kv_b_proj`, [heads * (nope size + value size), kv_lora_rank]. All key rows precede all value rows.
    kv_up: Tensor
    kv_scale: float = 1.0  # multiplies the latents that an FP8 cache stores; it is 1 for any other cache


class IndexerRope(NamedTuple):
    """The rotary embedding of an indexer's leading features, and the LayerNorm of its key."""

    cos_sin: Tensor  # [positions, rope size], float32
    weight: Tensor  # [head size]
    bias: Tensor
    eps: float
    interleaved: bool


class MlaBackend(AttentionBackend, Protocol):
    """MLA over the paged latent cache.

    `cache` is one layer's [pages, page size, entry size]. All heads share a token's entry, which is its
    normalised latent followed by its RoPE key. In an FP8 cache only the latent is FP8, and the remaining
    bytes hold the RoPE key in the model's dtype.
    """

    def attend(
        self,
        queries: Tensor,
        latent: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        rope: MlaRope,
        weights: MlaWeights,
    ) -> Tensor:
        """Stores the step's tokens in `cache`, and returns causal attention as [tokens, heads * value size].

        `queries` is [tokens, heads * (nope size + rope size)] and may be overwritten. `latent` is [tokens,
        kv_lora_rank + rope size]. Neither is normalised or rotated yet, and their rows may be strided.
        """


class SparseMlaBackend(MlaBackend, Protocol):
    """MLA whose `attend` reads only the tokens that the last `select_tokens` on the same batch chose."""

    def select_tokens(
        self,
        queries: Tensor,
        key: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        rope: IndexerRope,
    ) -> None:
        """Runs an indexer, and keeps its selection in `batch.memo`.

        It normalises and rotates `key`, [tokens, head size], writes it to `cache`, [pages, page size, head
        size], and rotates `queries`, [tokens, heads, head size], in place. A key's score is the sum over the
        heads of `weights`, [tokens, heads], times ReLU(query . key). Of equal scores the earlier token wins,
        so the selection does not depend on how a prompt is chunked.
        """
