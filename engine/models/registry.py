"""What each model family does differently from the common decoder."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ...common.errors import SetupError
from ..kernels.interface import Routing

FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' types of layers


class MoeConfig(Struct, frozen=True):
    """Experts in place of the MLP."""

    layers: tuple[int, ...]
    routing: Routing
    width: int
    shared_width: int = 0  # of an MLP that every token passes too
    module: str = "mlp"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


class MlaConfig(Struct, frozen=True):
    """Keys and values are made from one short vector a token, and only that is cached."""

    rank: int
    query_rank: int | None
    plain_size: int  # of a query or key head, before its rotated part
    rotary_size: int
    value_size: int
    scale: float
    interleaved: bool  # whether the features that rotate together are neighbours


# Defaults are left out of the fingerprint, so that a new trait does not change that of older families.
class ArchConfig(Struct, frozen=True, omit_defaults=True):
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # an RMS norm on each query and key head, before the rotation
    window: int | None = None  # how many tokens a layer sees, the token itself included
    full_layers: tuple[int, ...] = ()  # those that see all tokens in spite of the window
    mixture: MoeConfig | None = None
    latent: MlaConfig | None = None
    gelu: bool = False  # in place of SiLU
    offset_norms: bool = False  # a norm multiplies by one plus its weight
    output_norms: bool = False  # what a block adds to the residual passes a norm too
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # beyond the inverse root of a head's size; it needs `head_norm`


def check_common_fields(config: Any) -> None:
    """Refuses the fields with which transformers changes the result of any family.

    test_config_fields.py fails when transformers reads a field that this package does not.
    """
    if not (is_causal := getattr(config, "is_causal", True)):  # transformers takes null for false here
        raise SetupError(f"is_causal={is_causal!r} is not supported; only causal attention is")
    if getattr(config, "is_heterogeneous", False):
        raise SetupError("per_layer_config is not supported; all layers must have the same configuration")
    _require(config, is_encoder_decoder=(False,), attention_chunk_size=(None,), kv_sharing_modes=(None,))
    _require(config, transformers_weights=("model.safetensors", "model.safetensors.index.json"))


def _window(c: Any, layer_types: list[str] | None = None) -> dict[str, Any]:
    """The traits that say which layers have one. Without `layer_types`, all do."""
    if unknown := set(layer_types or ()) - {FULL, SLIDING}:
        raise SetupError(f"the layer type {min(unknown)!r} is not supported; these are: {FULL}, {SLIDING}")
    if not (SLIDING in layer_types if layer_types else c.sliding_window is not None):
        return {}
    if c.sliding_window is None or c.sliding_window < 1:
        raise SetupError(f"layers with a window need a positive sliding_window, not {c.sliding_window}")
    full_layers = tuple(index for index, kind in enumerate(layer_types or ()) if kind == FULL)
    return {"window": c.sliding_window, "full_layers": full_layers}


def _gemma3(c: Any) -> ArchConfig:
    _require(c, use_bidirectional_attention=(False,))
    _require(c, attn_logit_softcapping=(None,), final_logit_softcapping=(None,))
    return ArchConfig(
        c.attention_bias,
        c.attention_bias,
        head_norm=True,
        gelu=True,
        offset_norms=True,
        output_norms=True,
        embedding_scale=c.hidden_size**0.5,
        query_scale=math.sqrt(c.head_dim / c.query_pre_attn_scalar),
        **_window(c, c.layer_types),
    )


def _qwen3_moe(c: Any) -> ArchConfig:
    layers = range(
        c.decoder_sparse_step - 1, c.num_hidden_layers if c.num_experts else 0, c.decoder_sparse_step
    )
    routing = Routing(c.num_experts, c.num_experts_per_tok, renormalize=c.norm_topk_prob)
    mixture = _mixture([n for n in layers if n not in c.mlp_only_layers], routing, c.moe_intermediate_size)
    return ArchConfig(c.attention_bias, c.attention_bias, head_norm=True, mixture=mixture, **_window(c))


def _mixtral(c: Any) -> ArchConfig:
    routing = Routing(c.num_local_experts, c.num_experts_per_tok, renormalize=True)
    names = {"module": "block_sparse_moe", "names": ("w1", "w3", "w2")}
    mixture = _mixture([*range(c.num_hidden_layers)], routing, c.intermediate_size, **names)
    return ArchConfig(mixture=mixture, **_window(c))


def _deepseek_v2(c: Any) -> ArchConfig:
    # DeepSeek's own code honours these, and transformers does not. So no reference could check them.
    _require(c, norm_topk_prob=(False,), scoring_func=("softmax",))
    _require(c, topk_method=("greedy", "group_limited_greedy"))
    groups = (1, 1) if c.topk_method == "greedy" else (c.n_group, c.topk_group)
    routing = Routing(
        c.n_routed_experts, c.num_experts_per_tok, False, False, c.routed_scaling_factor, *groups
    )
    return _deepseek(c, routing, interleaved=True)


def _deepseek_v3(c: Any) -> ArchConfig:
    _require(c, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    shares = bool(c.norm_topk_prob), c.routed_scaling_factor
    routing = Routing(c.n_routed_experts, c.num_experts_per_tok, True, *shares, c.n_group, c.topk_group)
    return _deepseek(c, routing, bool(c.rope_interleave))


def _deepseek(c: Any, routing: Routing, interleaved: bool) -> ArchConfig:
    _require(c, attention_bias=(False,), mlp_bias=(False,), moe_layer_freq=(1,))
    scale, rope = (c.qk_nope_head_dim + c.qk_rope_head_dim) ** -0.5, c.rope_parameters
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
    sizes = c.kv_lora_rank, c.q_lora_rank, c.qk_nope_head_dim, c.qk_rope_head_dim, c.v_head_dim
    layers, width = [*range(c.first_k_dense_replace, c.num_hidden_layers)], c.moe_intermediate_size
    mixture = _mixture(layers, routing, width, shared_width=width * (c.n_shared_experts or 0))
    return ArchConfig(mixture=mixture, latent=MlaConfig(*sizes, scale, interleaved))


def _mixture(layers: list[int], routing: Routing, width: int, **more: Any) -> MoeConfig | None:
    if not layers:
        return None
    experts, groups, kept = routing.num_experts, routing.num_groups, routing.top_k_groups
    if not 0 < kept <= groups or experts % groups or (routing.sigmoid and 1 < groups == experts):
        raise SetupError(f"cannot keep {kept} of {groups} groups of {experts} experts (topk_group, n_group)")
    if not 0 < routing.top_k <= experts // groups * kept:
        raise SetupError(
            f"num_experts_per_tok is {routing.top_k}, of {experts // groups * kept} to choose from"
        )
    return MoeConfig(tuple(layers), routing, width, **more)


def _require(config: Any, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if (value := getattr(config, name, None)) is not None and value not in values:
            raise SetupError(f"{name}={value!r} is not supported; these are: {', '.join(map(repr, values))}")


# Each takes a transformers configuration: of the text model, where a checkpoint has others too.
FAMILIES: dict[str, Callable[[Any], ArchConfig]] = {
    "LlamaForCausalLM": lambda c: ArchConfig(c.attention_bias, c.attention_bias, c.mlp_bias),
    "MistralForCausalLM": lambda c: ArchConfig(**_window(c, getattr(c, "layer_types", None))),
    "Qwen2ForCausalLM": lambda c: ArchConfig(qkv_bias=True, **_window(c, c.layer_types)),
    "Qwen3ForCausalLM": lambda c: ArchConfig(
        c.attention_bias, c.attention_bias, head_norm=True, **_window(c, c.layer_types)
    ),
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "MixtralForCausalLM": _mixtral,
    "DeepseekV2ForCausalLM": _deepseek_v2,
    "DeepseekV3ForCausalLM": _deepseek_v3,
    "Gemma3ForCausalLM": _gemma3,
    "Gemma3ForConditionalGeneration": _gemma3,
}
