"""A model's configuration in the engine's own terms, and the helpers with which a family's file reads it.

`ModelConfig.digest` is part of the fingerprint, which decides whether two workers may exchange pages. It
hashes the encoded name and the value of every field of these structs, so no encoded name may change. A field
that has been renamed keeps its old one through `field(name=...)`.
"""

from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct, field

from ...common.errors import SetupError
from ..kernels.interface import Routing

FULL, SLIDING = "full_attention", "sliding_attention"  # the values of transformers' `layer_types`
GATED_MLP_MODULES = ("gate_proj", "up_proj", "down_proj")  # as most checkpoints name them


class MoeConfig(Struct, frozen=True):
    """The MoE layers of a model."""

    layers: tuple[int, ...]  # the other layers have a dense MLP
    routing: Routing
    intermediate_size: int = field(name="width")  # of one routed expert
    shared_intermediate_size: int = field(default=0, name="shared_width")  # of all shared experts together
    module: str = "mlp"  # the MoE block's name in published checkpoints
    names: tuple[str, str, str] = GATED_MLP_MODULES  # of an expert's gate, up and down projections


class MlaConfig(Struct, frozen=True):
    """The sizes of multi-head latent attention (MLA), named as in DeepSeek's config.json."""

    kv_lora_rank: int = field(name="rank")
    q_lora_rank: int | None = field(name="query_rank")
    qk_nope_head_dim: int = field(name="plain_size")
    qk_rope_head_dim: int = field(name="rotary_size")
    v_head_dim: int = field(name="value_size")
    scale: float  # multiplies the attention scores
    interleaved: bool  # whether RoPE pairs neighbouring features, instead of the two halves


class ArchConfig(Struct, frozen=True, omit_defaults=True):
    """How a model differs from a plain Llama. Each family's `read_arch` fills it in.

    The family's name is not in the fingerprint, so every difference that changes the output needs a field
    here, even one that the family's code builds in without reading the field. Defaults are not hashed, so a
    new field leaves the fingerprints of the other families as they are.
    """

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = field(default=False, name="head_norm")  # an RMSNorm on each query and key head
    window: int | None = None  # the sliding window in tokens, which counts the token itself
    full_layers: tuple[int, ...] = ()  # the layers that have full attention although there is a window
    moe: MoeConfig | None = field(default=None, name="mixture")
    mla: MlaConfig | None = field(default=None, name="latent")
    gelu: bool = False  # the MLP's activation is GELU, not SiLU
    offset_norms: bool = False  # each norm multiplies by 1 + weight
    output_norms: bool = False  # a norm also follows each attention and MLP block
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # multiplies the attention scores, in addition to 1 / sqrt(head size)


class ModelConfig(Struct, frozen=True, dict=True):
    """The shape of a whole model, before it is split among ranks."""

    layers: int
    hidden_size: int
    mlp_size: int  # the intermediate size of a dense MLP
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    eps: float
    tied_embeddings: bool
    arch: ArchConfig = field(name="traits")
    rope: dict[str, Any]
    max_positions: int

    def digest(self) -> str:
        return sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]

    def moe_at(self, layer: int) -> MoeConfig | None:
        moe = self.arch.moe
        return moe if moe and layer in moe.layers else None

    def window_at(self, layer: int) -> int | None:
        return None if layer in self.arch.full_layers else self.arch.window

    @cached_property
    def pattern(self) -> list[bool]:
        """Whether each layer has a sliding window, over the shortest run of layers that repeats.

        Each position in the pattern is one KV cache group. Gemma 3 has five sliding layers and then a full
        one, and so has six groups. A model whose layers are all alike has one.
        """
        kinds = [self.window_at(layer) is not None for layer in range(self.layers)]
        return next(kinds[:n] for n in range(1, self.layers + 1) if kinds[n:] == kinds[: self.layers - n])

    @property
    def layers_in_a_page(self) -> int:
        """A page has room for one layer from each repeat of the pattern, even if the last one is partial."""
        return -(-self.layers // len(self.pattern))

    def group_at(self, layer: int) -> int:
        """Returns a layer's KV cache group. The groups with full attention are numbered first."""
        pattern = self.pattern
        return sorted(range(len(pattern)), key=pattern.__getitem__).index(layer % len(pattern))

    def layers_of(self, repeats: range) -> range:
        """Returns the layers in these repeats of the pattern."""
        return range(self.layers)[repeats.start * len(self.pattern) : repeats.stop * len(self.pattern)]

    @property
    def activations(self) -> int:
        """An upper bound on the number of activation values that one token needs at once inside a layer."""
        count = 3 * self.mlp_size + 4 * self.hidden_size + 4 * self.heads * self.head_size
        if moe := self.arch.moe:
            count += moe.routing.top_k * (moe.intermediate_size + self.hidden_size)
            count += 4 * moe.routing.num_experts + 3 * moe.shared_intermediate_size + 2 * self.hidden_size
        return count + (2 * self.heads * self.head_size if self.arch.mla else 0)

    def context_length(self, requested: int | None) -> int:
        """Returns the value of `--context-length`, which defaults to the model's limit."""
        if requested is not None and requested > self.max_positions:
            limit = self.max_positions
            raise SetupError(f"--context-length {requested} is beyond this model's limit of {limit}")
        return self.max_positions if requested is None else requested


def require(hf: Any, **allowed: tuple[object, ...]) -> None:
    """Refuses a configuration in which one of these fields is set to a value that is not listed."""
    for name, values in allowed.items():
        if (value := getattr(hf, name, None)) is not None and value not in values:
            raise SetupError(f"{name}={value!r} is not supported; these are: {', '.join(map(repr, values))}")


def read_window(hf: Any, layer_types: list[str] | None = None) -> dict[str, Any]:
    """Returns the sliding-window fields of `ArchConfig`. Without `layer_types`, all layers are alike."""
    if unknown := set(layer_types or ()) - {FULL, SLIDING}:
        raise SetupError(f"the layer type {min(unknown)!r} is not supported; these are: {FULL}, {SLIDING}")
    if not (SLIDING in layer_types if layer_types else hf.sliding_window is not None):
        return {}
    if hf.sliding_window is None or hf.sliding_window < 1:
        raise SetupError(f"layers with a window need a positive sliding_window, not {hf.sliding_window}")
    full_layers = tuple(index for index, kind in enumerate(layer_types or ()) if kind == FULL)
    return {"window": hf.sliding_window, "full_layers": full_layers}


def make_moe_config(layers: Sequence[int], routing: Routing, size: int, **fields: Any) -> MoeConfig | None:
    """Checks the routing, and returns a `MoeConfig` with experts of this intermediate size.

    Returns None if no layer has experts.
    """
    if not layers:
        return None
    experts, groups, kept = routing.num_experts, routing.num_groups, routing.top_k_groups
    if not 0 < kept <= groups or experts % groups or (routing.sigmoid and 1 < groups == experts):
        raise SetupError(f"cannot keep {kept} of {groups} groups of {experts} experts (topk_group, n_group)")
    if not 0 < routing.top_k <= (candidates := experts // groups * kept):
        raise SetupError(f"num_experts_per_tok is {routing.top_k}, of {candidates} to choose from")
    return MoeConfig(tuple(layers), routing, size, **fields)
