"""The interface of the MLA back ends, which `MlaAttention` and `Indexer` call.

`backend.py` and `sparse.py` implement it for GPUs, and `reference/mla.py` and `reference/sparse_mla.py` for
the CPU.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..attention.interface import AttentionBackend, ForwardBatch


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
    scale: float  # multiplies the attention scores
    indexer: IndexerShape | None = None  # set if the attention is sparse


class MlaRope(NamedTuple):
    """One MLA layer's rotary embedding, and the RMSNorm of its latent vector."""

    cos_sin: Tensor  # [positions, rope size], float32
    norm: Tensor  # [kv_lora_rank]
    eps: float
    interleaved: bool  # whether neighbouring features rotate as a pair, instead of the two halves


class IndexerRope(NamedTuple):
    """The rotary embedding of an indexer's leading features, and the LayerNorm of its key."""

    cos_sin: Tensor  # [positions, rope size], float32
    weight: Tensor  # [head size]
    bias: Tensor
    eps: float
    interleaved: bool


class MlaBackend(AttentionBackend, Protocol):
    """MLA over the paged latent cache, with the key and value up-projections absorbed by the layer.

    `cache` is one layer's [pages, page size, kv_lora_rank + rope size]. All heads share a token's entry: its
    first `kv_lora_rank` features serve as both key and value, and the rest are the rotary part of the key.
    """

    def rope_and_store(
        self, latent: Tensor, queries: Tensor, cache: Tensor, batch: ForwardBatch, rope: MlaRope
    ) -> None:
        """Normalises and rotates `latent`, [tokens, kv_lora_rank + rope size], and writes it to `cache`.

        It also rotates `queries`, [tokens, heads, rope size], in place.
        """

    def attend(self, queries: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
        """Maps contiguous [tokens, heads, kv_lora_rank + rope size] to [tokens, heads, kv_lora_rank]."""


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
