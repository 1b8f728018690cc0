"""Which part of each matrix a rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import SetupError
from ...common.kv_layout import KvLayout
from .config import ModelConfig
from .weights import Cut


class Matrix(NamedTuple):
    """A rank's parts of some modules' matrices, one below the other."""

    rows: dict[str, Cut]  # by the module's Hugging Face name
    columns: Cut


@dataclass(frozen=True)
class Sharding:
    """Heads, the MLP's width and the output's vocabulary are divided. Every rank has the whole embedding."""

    queries: Cut
    keys: Cut
    mlp: Cut
    vocabulary: Cut
    parameters: int  # of this rank's matrices, which are all but a thousandth

    @classmethod
    def of(cls, config: ModelConfig, layout: KvLayout, rank: int, ranks: int) -> "Sharding":
        fitting = [n for n in range(1, config.heads + 1) if config.heads % n == 0 and layout.divides_among(n)]
        if ranks not in fitting:
            raise SetupError(
                f"--tp-size {ranks} cannot divide this model's {config.heads} heads and {config.kv_heads} KV "
                f"heads evenly; these sizes can: {', '.join(map(str, fitting))}"
            )
        head, kv_heads = config.head_size, layout.heads_of(rank, ranks)
        queries, mlp = (
            Cut(size, range(size * rank // ranks, size * (rank + 1) // ranks))
            for size in (config.heads * head, config.mlp_size)
        )
        keys = Cut(config.kv_heads * head, range(kv_heads.start * head, kv_heads.stop * head))
        vocabulary = Cut(config.vocab_size, vocabulary_parts(config.vocab_size, ranks)[rank])
        layer = 2 * (len(queries.kept) + len(keys.kept)) + 3 * len(mlp.kept)
        tables = config.vocab_size + (0 if config.tied_embeddings else len(vocabulary.kept))
        return cls(queries, keys, mlp, vocabulary, config.hidden_size * (config.layers * layer + tables))

    def layer_matrices(self, index: int, hidden_size: int) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """Queries with keys and values, attention's output, gate with up, and down."""
        attention, mlp = (f"model.layers.{index}.{part}" for part in ("self_attn", "mlp"))
        qkv, hidden = (("q", self.queries), ("k", self.keys), ("v", self.keys)), Cut.whole(hidden_size)
        return (
            Matrix({f"{attention}.{n}_proj": cut for n, cut in qkv}, hidden),
            Matrix({f"{attention}.o_proj": hidden}, self.queries),
            Matrix({f"{mlp}.gate_proj": self.mlp, f"{mlp}.up_proj": self.mlp}, hidden),
            Matrix({f"{mlp}.down_proj": hidden}, self.mlp),
        )


def vocabulary_parts(size: int, ranks: int) -> list[range]:
    """Equally long, as a collective needs them. So the last may repeat the end of the one before it."""
    length = -(-size // ranks)
    starts = (min(rank * length, size - length) for rank in range(ranks))
    return [range(start, start + length) for start in starts]
