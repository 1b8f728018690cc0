"""A model's configuration in the engine's own terms, and the helpers with which a family's file reads it.

`ModelConfig.digest` is part of the fingerprint, which decides whether two workers may exchange pages. It
hashes the encoded name and the value of every field of these structs, so no encoded name may change. A field
that has been renamed keeps its old one through `field(name=...)`.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from itertools import pairwise
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ...common.errors import SetupError
from ...common.kv_layout import ITEM_BYTES, GroupShape, KvLayout
from ..kernels.delta_net.interface import DeltaNetShape
from ..kernels.interface import Routing
from ..kernels.mla.interface import IndexerShape

# The values of transformers' `layer_types`, in the order in which their KV cache groups are numbered.
LAYER_TYPES = FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
GATED_MLP_MODULES = ("gate_proj", "up_proj", "down_proj")  # as most checkpoints name them

_MIN_STATE_PIECE_BYTES = 64
_MAX_PADDING = 1 / 8  # the share of unused layer slots in pages that is accepted in return for fewer groups


class MoeConfig(Struct, frozen=True):
    """The MoE layers of a model."""

    layers: tuple[int, ...]  # the other layers have a dense MLP
    routing: Routing
    intermediate_size: int = field(name="width")  # of one routed expert
    shared_intermediate_size: int = field(default=0, name="shared_width")  # of all shared experts together
    module: str = "mlp"  # the MoE block's name in published checkpoints
    names: tuple[str, str, str] = GATED_MLP_MODULES  # of an expert's gate, up and down projections


class IndexerConfig(Struct, frozen=True):
    """The indexers of a model with sparse MLA."""

    layers: tuple[int, ...]  # each other layer reuses the selection of the last of these before it
    shape: IndexerShape
    interleaved: bool  # whether an indexer's RoPE pairs neighbouring features, instead of the two halves


class MlaConfig(Struct, frozen=True, omit_defaults=True):
    """The sizes of multi-head latent attention (MLA), named as in DeepSeek's config.json."""

    kv_lora_rank: int = field(name="rank")
    q_lora_rank: int | None = field(name="query_rank")
    qk_nope_head_dim: int = field(name="plain_size")
    qk_rope_head_dim: int = field(name="rotary_size")
    v_head_dim: int = field(name="value_size")
    scale: float  # multiplies the attention scores
    interleaved: bool  # whether RoPE pairs neighbouring features, instead of the two halves
    indexer: IndexerConfig | None = None

    @property
    def cached_values(self) -> int:
        """The values that a layer caches for a token: the latent, the rotary key and any indexer's key."""
        return (
            self.kv_lora_rank + self.qk_rope_head_dim + (self.indexer.shape.head_size if self.indexer else 0)
        )


class StateConfig(Struct, frozen=True):
    """The recurrent layers of a model, as the cache sees them."""

    layers: tuple[int, ...]
    heads: int  # the units that tensor parallelism divides, such as a key head with its value heads
    head_values: int  # the float32 values of one head's state, including its convolution's inputs


class ArchConfig(Struct, frozen=True, omit_defaults=True):
    """How a model differs from a plain Llama. Each family's `read_arch` fills it in.

    The family's name is not in the fingerprint, so every difference that changes the output needs a field
    here, even one that the family's code builds in without reading the field. Defaults are not hashed, so a
    new field leaves the fingerprints of the other families as they are.
    """

    transformers: str | None = None  # for the transformers back end: a digest of the whole configuration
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
    full_kv_shape: tuple[int, int] | None = None  # the KV heads and head size of full layers, if they differ
    full_values_from_keys: bool = False  # full-attention layers have no `v_proj`, and use `k_proj` for both
    value_norm: bool = False  # an RMSNorm without a weight on each value head
    attention_sinks: bool = False  # each head has a learned score that joins its softmax and has no value
    clamped_swiglu: tuple[float, float] | None = None  # the alpha and the limit of gpt-oss's activation
    logit_cap: float | None = None  # the logits become `cap * tanh(logits / cap)`
    state: StateConfig | None = None
    delta_net: DeltaNetShape | None = None  # of the layers in `state`
    has_rope: bool = True  # without it, attention gets no positions
    partial_rope: bool = False  # RoPE turns only the first `partial_rotary_factor` of each head
    attention_gate: bool = False  # attention's output is multiplied by the sigmoid of a gate from `q_proj`
    kv_latent_scale: float = 1.0  # multiplies MLA's normalised KV latent
    shortcut_moe: bool = False  # routed experts read the input of the previous layer's MLP
    zero_experts: int = 0  # how many of the router's last experts have no weights, and return their input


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

    def layer_type_at(self, layer: int) -> str:
        if self.arch.state and layer in self.arch.state.layers:
            return LINEAR
        return FULL if self.arch.window is None or layer in self.arch.full_layers else SLIDING

    def window_at(self, layer: int) -> int | None:
        return self.arch.window if self.layer_type_at(layer) == SLIDING else None

    def kv_shape_at(self, layer: int) -> tuple[int, int]:
        """Returns an attention layer's number of KV heads and its head size."""
        own_shape = self.arch.full_kv_shape if self.layer_type_at(layer) == FULL else None
        return own_shape or (self.kv_heads, self.head_size)

    @cached_property
    def pattern(self) -> list[str]:
        """The type of each layer, over the shortest run of layers that repeats.

        Each position in the pattern is one KV cache group. Gemma 3 has five sliding layers and then a full
        one, and so has six groups. A model whose layers are all alike has one.

        If the groups differ in shape, a repeat may also lack some of the pattern's layers. Kimi Linear has
        three recurrent layers before each MLA layer, but only two before the last, and has four groups. In
        other models the pattern must repeat exactly, because stored pages are named by their group numbers.
        """
        types = [self.layer_type_at(layer) for layer in range(self.layers)]

        def repeats(length: int) -> bool:
            if types[length:] == types[: self.layers - length]:
                return True
            if not self._has_unequal_groups or set(types[:length]) != set(types):
                return False
            return length * len(_cut_into_repeats(types, types[:length])) <= (1 + _MAX_PADDING) * self.layers

        return types[: next(filter(repeats, range(1, self.layers + 1)))]

    @cached_property
    def _repeats(self) -> list[range]:
        return _cut_into_repeats([self.layer_type_at(layer) for layer in range(self.layers)], self.pattern)

    @property
    def _has_unequal_groups(self) -> bool:
        return bool(self.arch.state or self.arch.full_kv_shape)

    def repeat_at(self, layer: int) -> int:
        """Returns the repeat of the pattern that a layer is in, which is also its index within a page."""
        return next(index for index, layers in enumerate(self._repeats) if layer in layers)

    def group_at(self, layer: int) -> int:
        """Returns a layer's KV cache group. Full attention is numbered first, and recurrent state last."""
        own_type, earlier = (
            self.layer_type_at(layer),
            range(self._repeats[self.repeat_at(layer)].start, layer),
        )
        first = sorted(self.pattern, key=LAYER_TYPES.index).index(own_type)
        return first + sum(self.layer_type_at(other) == own_type for other in earlier)

    def layers_of(self, repeats: range) -> range:
        """Returns the layers in these repeats of the pattern."""
        return range(self._repeats[repeats.start].start, self._repeats[repeats.stop - 1].stop)

    def kv_layout(
        self, page_size: int, dtype: str, kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    ) -> KvLayout:
        """Returns the layout of a page, which has room for one layer from each repeat of the pattern."""
        layout = KvLayout(len(self._repeats), self.kv_heads, page_size, self.head_size, dtype, kv_cache_dtype)
        extra = 0
        if layout.is_fp8 and self.arch.mla:  # a head's size then counts bytes, and the RoPE key is not FP8
            extra = self.arch.mla.qk_rope_head_dim * (ITEM_BYTES[dtype] - 1) // 2
            layout = replace(layout, head_size=self.head_size + extra)
        if not self._has_unequal_groups:
            return layout
        layers = sorted(range(len(self.pattern)), key=self.group_at)
        heads = [self.kv_shape_at(layer) for layer in layers if self.pattern[layer] != LINEAR]
        groups = [layout.attention_shape(count, size + extra) for count, size in heads]
        if not groups:
            raise SetupError(f"layer_types needs an attention layer; all of this model's are {LINEAR!r}")
        if state := self.arch.state:
            groups += [_cut_into_pages(state, groups)] * self.pattern.count(LINEAR)
        return replace(layout, groups=tuple(groups))

    @property
    def activations(self) -> int:
        """An upper bound on the number of activation values that one token needs at once inside a layer."""
        head_size = max(self.kv_shape_at(layer)[1] for layer in range(self.layers))
        count = 3 * self.mlp_size + 4 * self.hidden_size + 4 * self.heads * head_size
        count += 3 * self.heads * head_size if self.arch.attention_gate else 0
        # In the prefill kernels of Gated DeltaNet, each value head also has two rows of 64 factors.
        if net := self.arch.delta_net:
            count += 2 * net.num_heads * net.channels + net.value_heads * (2 * net.value_size + 132)
            count += net.num_heads * net.channels + 4 * net.num_decays if net.is_kda else 0
        if moe := self.arch.moe:
            count += moe.routing.top_k * (
                3 * moe.intermediate_size // 2 + self.hidden_size
            )  # with an 8-bit copy
            count += 6 * moe.routing.num_experts + 3 * moe.shared_intermediate_size + 2 * self.hidden_size
        if (mla := self.arch.mla) and mla.indexer:  # the selection is int64
            index_heads, index_size, top_k = mla.indexer.shape
            count += index_heads * index_size + 8 * top_k
        return count + (2 * self.heads * self.head_size if self.arch.mla else 0)

    def context_length(self, requested: int | None) -> int:
        """Returns the value of `--context-length`, which defaults to the model's limit."""
        if requested is not None and requested > self.max_positions:
            limit = self.max_positions
            raise SetupError(f"--context-length {requested} is beyond this model's limit of {limit}")
        return self.max_positions if requested is None else requested


def _cut_into_repeats(types: list[str], pattern: list[str]) -> list[range]:
    """Cuts the layers into the longest runs that have no more layers of any type than the pattern has."""
    starts, free = [0], Counter(pattern)
    for layer, layer_type in enumerate(types):
        if not free[layer_type]:
            starts.append(layer)
            free = Counter(pattern)
        free[layer_type] -= 1
    return [range(*ends) for ends in pairwise([*starts, len(types)])]


def _cut_into_pages(state: StateConfig, attention_groups: list[GroupShape]) -> GroupShape:
    """Cuts each head's state into the largest pieces that fit the pages of the attention groups.

    A piece's size is a power of two, so that kernels find a value's page with a shift. It does not depend on
    tensor parallelism, so that workers of any `--tp-size` can exchange the pages.
    """
    room = max(shape.heads * shape.head_bytes for shape in attention_groups) // state.heads
    piece_bytes = 1 << (max(room, _MIN_STATE_PIECE_BYTES).bit_length() - 1)
    return GroupShape(state.heads, piece_bytes, state_pages=-(-4 * state.head_values // piece_bytes))


def require(hf: Any, **allowed: tuple[object, ...]) -> None:
    """Refuses a configuration in which one of these fields is set to a value that is not listed."""
    for name, values in allowed.items():
        if (value := getattr(hf, name, None)) is not None and value not in values:
            raise SetupError(f"{name}={value!r} is not supported; these are: {', '.join(map(repr, values))}")


def config_of_layers(hf: Any, layer_type: str | None) -> Any:
    """Returns transformers' configuration as the layers of one type see it, with their `per_layer_config`.

    If the model has no such layer, the first layer's configuration stands in.
    """
    if not getattr(hf, "is_heterogeneous", False):
        return hf
    try:
        return hf.per_layer_config[layer_type if layer_type in getattr(hf, "layer_types", ()) else 0]
    except ValueError:
        raise SetupError(f"per_layer_config must give all {layer_type} layers the same values") from None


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


def read_recurrent_layers(hf: Any, shape: DeltaNetShape) -> dict[str, Any]:
    """Returns the fields of `ArchConfig` for a hybrid whose linear-attention layers have this shape."""
    if unknown := {str(kind) for kind in hf.layer_types} - {FULL, LINEAR}:
        raise SetupError(f"the layer type {min(unknown)!r} is not supported; these are: {FULL}, {LINEAR}")
    if shape.conv_width < 2:
        raise SetupError(f"linear_conv_kernel_dim={shape.conv_width} is not supported; it must be at least 2")
    if not (layers := tuple(index for index, kind in enumerate(hf.layer_types) if kind == LINEAR)):
        return {}
    return {"state": StateConfig(layers, shape.num_heads, shape.state_values), "delta_net": shape}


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
