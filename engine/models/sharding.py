"""Which matrices a model has, and which part of each a rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import SetupError
from ...common.kv_layout import KvLayout
from ..loader.checkpoint import ShardRange
from .config import ModelConfig
from .registry import MlaConfig, MoeConfig


class Matrix(NamedTuple):
    """A rank's parts of some modules' matrices, one below the other."""

    rows: dict[str, ShardRange]  # by the module's Hugging Face name
    columns: ShardRange

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(cut.kept) for cut in self.rows.values()), len(self.columns.kept)


@dataclass(frozen=True)
class Sharding:
    """Heads, an MLP's width and the output's vocabulary are divided among a stage's ranks.

    The first stage has the embedding, whole on each rank, and the last has the head.
    Experts are divided among `expert_groups` groups of ranks, and each one's width within its group.
    """

    config: ModelConfig
    layers: range
    kv_heads: ShardRange
    rank: int
    ranks: int
    expert_groups: int

    @classmethod
    def of(cls, config: ModelConfig, layout: KvLayout, rank: int, ranks: int, ep_size: int = 1) -> "Sharding":
        fitting = [n for n in range(1, config.heads + 1) if config.heads % n == 0 and layout.divides_among(n)]
        if ranks not in fitting:
            raise SetupError(
                f"--tp-size {ranks} cannot divide this model's {config.heads} heads and {config.kv_heads} KV "
                f"heads evenly; these sizes can: {', '.join(map(str, fitting))}"
            )
        experts = config.traits.mixture.routing.num_experts if config.traits.mixture else 0
        if ep_size > max(1, experts):
            raise SetupError(f"--ep-size {ep_size} cannot divide this model's {experts} experts")
        kv_heads = ShardRange(config.kv_heads, layout.heads_of(rank, ranks))
        return cls(config, config.layers_of(layout.held_layers), kv_heads, rank, ranks, ep_size)

    @property
    def has_embedding(self) -> bool:
        return self.layers.start == 0

    @property
    def has_head(self) -> bool:
        return self.layers.stop == self.config.layers

    @property
    def hidden(self) -> ShardRange:
        return ShardRange.whole(self.config.hidden_size)

    @property
    def vocabulary(self) -> ShardRange:
        return ShardRange(
            self.config.vocab_size, vocabulary_parts(self.config.vocab_size, self.ranks)[self.rank]
        )

    def attention(self, index: int) -> tuple[Matrix, Matrix]:
        """Queries with keys and values, and the output."""
        at, size, own = f"model.layers.{index}.self_attn", self.config.head_size, self.kv_heads.kept
        queries = self._share(self.config.heads * size)
        keys = ShardRange(self.kv_heads.length * size, range(own.start * size, own.stop * size))
        qkv = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        return Matrix(qkv, self.hidden), Matrix({f"{at}.o_proj": self.hidden}, queries)

    def latent_attention(self, index: int, latent: MlaConfig) -> tuple[Matrix, Matrix | None, Matrix, Matrix]:
        """What makes queries with latents, what expands each if it is compressed, and the output."""
        at, heads = f"model.layers.{index}.self_attn", self.config.heads
        queries = self._share(heads * (latent.plain_size + latent.rotary_size))
        first, expansion = {f"{at}.q_proj": queries}, None
        if latent.query_rank:
            first = {f"{at}.q_a_proj": ShardRange.whole(latent.query_rank)}
            expansion = Matrix({f"{at}.q_b_proj": queries}, ShardRange.whole(latent.query_rank))
        keys_values = self._share(heads * (latent.plain_size + latent.value_size))
        return (
            Matrix(
                first | {f"{at}.kv_a_proj_with_mqa": ShardRange.whole(latent.rank + latent.rotary_size)},
                self.hidden,
            ),
            expansion,
            Matrix({f"{at}.kv_b_proj": keys_values}, ShardRange.whole(latent.rank)),
            Matrix({f"{at}.o_proj": self.hidden}, self._share(heads * latent.value_size)),
        )

    def mlp(self, index: int) -> tuple[Matrix, Matrix] | None:
        """Gate with up, and down, of the MLP that every token passes."""
        at, width = f"model.layers.{index}.mlp", self.config.mlp_size
        if mixture := self.config.mixture_at(index):
            at, width = f"{at}.shared_experts", mixture.shared_width
        return self._gated(at, ("gate_proj", "up_proj", "down_proj"), self._share(width)) if width else None

    def experts(self, index: int, mixture: MoeConfig) -> dict[int, tuple[Matrix, Matrix]]:
        """The same of this rank's experts, by their numbers."""
        members, at = self.ranks // self.expert_groups, f"model.layers.{index}.{mixture.module}.experts"
        width = _part(mixture.width, self.rank % members, members)
        own = _part(mixture.routing.num_experts, self.rank // members, self.expert_groups).kept
        return {number: self._gated(f"{at}.{number}", mixture.names, width) for number in own}

    def matrices(self) -> Iterator[tuple[Matrix, bool]]:
        """Those of the stage's layers, and whether each can stay in FP8."""
        for index in self.layers:
            if latent := self.config.traits.latent:
                first, queries, keys_values, output = self.latent_attention(index, latent)
                yield from (
                    (each, each is not keys_values) for each in (first, queries, keys_values, output) if each
                )
            else:
                yield from ((each, True) for each in self.attention(index))
            yield from ((each, True) for each in self.mlp(index) or ())
            if mixture := self.config.mixture_at(index):
                yield from ((each, False) for pair in self.experts(index, mixture).values() for each in pair)

    def _share(self, length: int) -> ShardRange:
        return _part(length, self.rank, self.ranks)

    def _gated(self, at: str, names: tuple[str, str, str], width: ShardRange) -> tuple[Matrix, Matrix]:
        gate, up, down = (f"{at}.{name}" for name in names)
        return Matrix({gate: width, up: width}, self.hidden), Matrix({down: self.hidden}, width)


def _part(length: int, index: int, parts: int) -> ShardRange:
    return ShardRange(length, range(length * index // parts, length * (index + 1) // parts))


def vocabulary_parts(size: int, ranks: int) -> list[range]:
    """Equally long, as a collective needs them. So the last may repeat the end of the one before it."""
    length = -(-size // ranks)
    starts = (min(rank * length, size - length) for rank in range(ranks))
    return [range(start, start + length) for start in starts]
