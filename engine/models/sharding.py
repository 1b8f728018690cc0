"""How tensor, expert and pipeline parallelism split a model. Layers ask `Sharding` for their slices."""

from dataclasses import dataclass

from ...common.errors import SetupError
from ...common.kv_layout import KvLayout, heads_of
from ..layers.parameter import ShardRange
from .config import ModelConfig

_CUT_MULTIPLES = (128, 64, 32, 16, 8, 4, 2)  # ranks meet at a multiple of the first of these that is usable
_SMALLEST_FAST_GROUP = 32  # smaller groups cost more than any imbalance between the ranks does
_MAX_IMBALANCE = 1.05  # the largest slice over an even share


@dataclass(frozen=True)
class Sharding:
    """One rank's position in the split.

    A pipeline stage holds a range of layers. Within a stage, tensor parallelism splits the attention heads,
    the MLP's intermediate size and the LM head's vocabulary among `tp_size` ranks. With DP attention there
    are `attn_dp_size` such groups of ranks, and only the routed experts are split among the ranks of all.
    """

    config: ModelConfig
    layers: range
    tp_rank: int
    tp_size: int
    ep_size: int
    has_scale_groups: bool = False  # whether consecutive inputs of quantised matrices share their scales
    attn_dp_rank: int = 0
    attn_dp_size: int = 1

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        layout: KvLayout,
        tp_rank: int,
        tp_size: int,
        ep_size: int = 1,
        has_scale_groups: bool = False,
        attn_dp_rank: int = 0,
        attn_dp_size: int = 1,
    ) -> "Sharding":
        """Checks that the sizes divide the model. `layout` is that of the rank's whole pipeline stage."""
        valid = [n for n in range(1, config.heads + 1) if config.heads % n == 0 and layout.divides_among(n)]
        if state := config.arch.state:  # a replicated state head would count twice in the all-reduce
            valid = [n for n in valid if state.heads % n == 0]
        if tp_size not in valid:
            size = (
                f"--tp-size {tp_size}" if attn_dp_size == 1 else f"an attention rank's TP size of {tp_size}"
            )
            raise SetupError(
                f"{size} cannot divide this model's {config.heads} heads and "
                f"{layout.describe_heads()} evenly; these sizes can: {', '.join(map(str, valid))}"
            )
        experts = config.arch.moe.routing.num_experts - config.arch.zero_experts if config.arch.moe else 0
        if ep_size > max(1, experts):
            raise SetupError(f"--ep-size {ep_size} cannot divide this model's {experts} experts")
        layers = config.layers_of(layout.held_layers)
        return cls(config, layers, tp_rank, tp_size, ep_size, has_scale_groups, attn_dp_rank, attn_dp_size)

    @property
    def moe_rank(self) -> int:
        """This rank's index among the `moe_size` ranks that split the routed experts."""
        return self.attn_dp_rank * self.tp_size + self.tp_rank

    @property
    def moe_size(self) -> int:
        return self.attn_dp_size * self.tp_size

    @property
    def num_heads(self) -> int:
        """The number of query heads on this rank."""
        return self.config.heads // self.tp_size

    @property
    def kv_heads(self) -> ShardRange:
        """This rank's KV heads, in the layers that have `config.kv_heads` of them."""
        return self.split_heads(self.config.kv_heads)

    def split_heads(self, heads: int) -> ShardRange:
        """Returns this rank's share of a layer's KV heads or state heads, as the KV pool holds them."""
        return ShardRange(heads, heads_of(heads, self.tp_rank, self.tp_size))

    @property
    def hidden(self) -> ShardRange:
        """The hidden dimension, which is never split."""
        return ShardRange.whole(self.config.hidden_size)

    def split(self, length: int) -> ShardRange:
        """Returns this rank's slice of a dimension that tensor parallelism splits."""
        return ShardRange.part(length, self.tp_rank, self.tp_size)

    def split_intermediate(self, size: int) -> ShardRange:
        """Returns this rank's slice of an MLP's intermediate dimension."""
        return self._split_intermediate(size, self.tp_rank, self.tp_size)

    def split_experts(self, num_experts: int, intermediate_size: int) -> tuple[ShardRange, ShardRange]:
        """Returns this rank's experts, and its slice of each one's intermediate dimension.

        The ranks form `ep_size` groups, which split the experts. Each group's members split every expert.
        """
        members = self.moe_size // self.ep_size
        group, member = divmod(self.moe_rank, members)
        experts = ShardRange.part(num_experts, group, self.ep_size)
        return experts, self._split_intermediate(intermediate_size, member, members)

    def _split_intermediate(self, size: int, index: int, parts: int) -> ShardRange:
        """Splits an intermediate dimension, where possible between the groups of a quantised down projection.

        A cut inside a group would leave that rank with smaller groups, which take more memory and run slower.
        So four ranks split gpt-oss's 2,880 inputs, in groups of 32, into 704, 736, 704 and 736.
        """
        for unit in _CUT_MULTIPLES if self.has_scale_groups else ():
            units = -(-size // unit)
            is_balanced = -(-units // parts) * unit <= _MAX_IMBALANCE * size / parts
            if units >= parts and (is_balanced or unit <= _SMALLEST_FAST_GROUP):
                kept = ShardRange.part(units, index, parts).kept
                return ShardRange(size, range(kept.start * unit, min(size, kept.stop * unit)))
        return ShardRange.part(size, index, parts)
