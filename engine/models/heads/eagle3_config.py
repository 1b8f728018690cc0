"""Reads the config.json of an EAGLE-3 head in either published layout, and checks that it suits the target.

The EAGLE authors and SpecForge publish a Llama configuration with a few more fields, and call the layer
`midlayer`. The `speculators` library nests the layer's configuration under `transformer_layer_config`, calls
the layer `layers.0`, and by default starts the residual stream after `hidden_norm`.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from ....common.errors import SetupError
from ...layers.parameter import TensorSource
from ...loader.hub import read_json
from ..config import FULL, ModelConfig
from ..source import ModelSource, read_layer_fields
from .eagle3 import Eagle3Head, Eagle3Options
from .source import HeadSource

log = logging.getLogger(__name__)

_LAYER_TYPES = ("llama", "qwen3")
_LEGACY_FC_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")
Size = Annotated[int, Meta(ge=1)]


class _EagleConfig(Struct):
    """SpecForge's `eagle_config`."""

    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_fc: bool | None = None


class _Fields(Struct):
    """The fields of config.json that describe the head, and not its layer."""

    speculators_model_type: str | None = None
    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: _EagleConfig | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    norm_before_residual: bool | None = None
    norm_before_fc: bool | None = None
    fc_norm: bool | None = None
    use_aux_norm: bool | None = None  # the former name of `fc_norm`
    norm_output: bool | None = None


def read_eagle3_head(target: ModelSource, folder: Path, tensors: TensorSource | None) -> HeadSource:
    """Describes the EAGLE-3 head in `folder`. `tensors` is None if its weights are random."""
    whole = read_json(folder / "config.json")
    try:
        fields = msgspec.convert(whole, _Fields)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot use {folder / 'config.json'}: {error}") from None
    if fields.speculators_model_type not in (None, "eagle3"):
        raise SetupError(f"speculators_model_type is {fields.speculators_model_type!r}, and must be 'eagle3'")
    layer = _read_layer(fields.transformer_layer_config or whole, folder, target.config)
    options = _read_options(fields, layer.config, target.config, tensors)
    _check_sizes(fields, options, layer.config, target.config)
    if tensors:
        _warn_of_unused_tensors(options, layer.config, tensors)
    return HeadSource("EAGLE-3", layer, partial(Eagle3Head, layer, options), options=options)


def _read_layer(fields: dict[str, Any], folder: Path, target: ModelConfig) -> ModelSource:
    """Reads the configuration of the head's layer, as that of a model with only this layer."""
    fields = {"model_type": "llama", "num_hidden_layers": 1} | fields
    if (model_type := fields["model_type"]) not in _LAYER_TYPES:
        raise SetupError(f"its layer has model_type={model_type!r}, and must be {' or '.join(_LAYER_TYPES)}")
    if (layers := fields["num_hidden_layers"]) != 1:
        raise SetupError(f"it has num_hidden_layers={layers!r}, and only heads with one layer are supported")
    for name in ("rope_scaling", "rope_parameters"):  # For text, M-RoPE is plain RoPE.
        if isinstance(rope := fields.get(name), dict) and "mrope_section" in rope:
            theta = {key: value for key, value in rope.items() if key == "rope_theta"}
            fields[name] = theta | {"rope_type": "default"}
    source = read_layer_fields(fields, folder)
    if FULL in target.pattern or not target.arch.window:
        return source
    # The head's KV is in the target's pages, and this target frees all those that leave its window.
    window = min(target.arch.window, source.config.window_at(0) or target.arch.window)
    arch = structs.replace(source.config.arch, window=window, full_layers=())
    return replace(source, config=structs.replace(source.config, arch=arch))


def _read_options(
    fields: _Fields, layer: ModelConfig, target: ModelConfig, tensors: TensorSource | None
) -> Eagle3Options:
    """Joins what config.json states with what only the names of the stored tensors show."""

    def find(*names: str) -> str | None:
        return next(filter(tensors.dtype_of, names), None) if tensors else names[0]

    layers = [prefix + module for prefix in ("", "model.") for module in ("midlayer", "layers.0")]
    if not (norm := find(*(f"{module}.hidden_norm.weight" for module in layers))):
        raise SetupError(
            "the checkpoint has no tensor 'midlayer.hidden_norm.weight' or 'layers.0.hidden_norm.weight', so "
            "it is not an EAGLE-3 head; EAGLE-1 and EAGLE-2 heads are not supported"
        )
    prefix, nested = "model." if norm.startswith("model.") else "", fields.eagle_config or _EagleConfig()
    target_layers = _read_target_layers(fields, target) if nested.use_aux_hidden_state else ()
    fc_norms = [f"fc_norm.{index}" for index in range(len(target_layers))]
    if tensors and find(f"{prefix}{_LEGACY_FC_NORMS[0]}.weight"):
        fc_norms = list(_LEGACY_FC_NORMS)
    has_fc_norms = target_layers and (fields.fc_norm or fields.use_aux_norm)
    norm_before_fc = fields.norm_before_fc if nested.norm_before_fc is None else nested.norm_before_fc
    is_speculators, before_residual = fields.speculators_model_type is not None, fields.norm_before_residual
    draft_vocab_size = fields.draft_vocab_size or layer.vocab_size
    has_all_tokens, is_as_wide = draft_vocab_size == layer.vocab_size, layer.hidden_size == target.hidden_size
    has_lm_head = tensors.has_matrix("lm_head") if tensors else fields.draft_vocab_size is not None
    d2t_name = find("d2t", "model.d2t")
    return Eagle3Options(
        target_layers,
        draft_vocab_size if has_lm_head or not (has_all_tokens and is_as_wide) else None,
        bool(target_layers and norm_before_fc),
        tuple(prefix + module for module in fc_norms) if has_fc_norms else (),
        has_fc_bias=bool(tensors and find(f"{prefix}fc.bias")),
        norm_before_residual=is_speculators if before_residual is None else before_residual,
        norm_output=bool(fields.norm_output),
        has_embedding=not is_as_wide or bool(tensors and tensors.has_matrix(f"{prefix}embed_tokens")),
        d2t_name=d2t_name if has_all_tokens else d2t_name or "d2t",
        prefix=prefix,
        layer=norm.removesuffix(".hidden_norm.weight"),
    )


def _read_target_layers(fields: _Fields, target: ModelConfig) -> tuple[int, ...]:
    """Returns the target's layers whose inputs the head reads.

    The two layouts count differently. A top-level list, as vLLM reads it, names the layers whose inputs are
    read. The list in `eagle_config`, as SGLang reads it, names those whose outputs are. SGLang makes two
    exceptions for published heads, which this follows: a list that reaches the number of layers, and for
    an MLA model a list that does not start at 1.
    """
    count, layers = target.layers, fields.eagle_aux_hidden_state_layer_ids
    if not layers and (
        nested := fields.eagle_config and fields.eagle_config.eagle_aux_hidden_state_layer_ids
    ):
        names_inputs = max(nested) == count or (target.arch.mla and nested[0] != 1)
        layers = nested if names_inputs else [layer + 1 for layer in nested]
    layers = layers or [2, count // 2, count - 3]
    if not all(0 <= layer <= count for layer in layers):
        raise SetupError(
            f"it reads the inputs of layers {layers} (eagle_aux_hidden_state_layer_ids), and the model has "
            f"{count} layers; use the head that was trained for this model"
        )
    return tuple(layers)


def _warn_of_unused_tensors(options: Eagle3Options, layer: ModelConfig, tensors: TensorSource) -> None:
    """Names each stored part that config.json leaves out, as only a low acceptance rate would show that."""
    prefix, attention = options.prefix, f"{options.layer}.self_attn"
    optional_parts = (
        (f"{prefix}input_norm.weight", options.norm_before_fc, "norm_before_fc: true"),
        (f"{prefix}fc_norm.0.weight", options.fc_norms, "fc_norm: true"),
        (f"{prefix}{_LEGACY_FC_NORMS[0]}.weight", options.fc_norms, "fc_norm: true"),
        (f"{attention}.q_norm.weight", layer.arch.qk_norm, 'model_type: "qwen3"'),
        (f"{attention}.q_proj.bias", layer.arch.qkv_bias, "attention_bias: true"),
    )
    for name, is_used, field in optional_parts:
        if not is_used and tensors.dtype_of(name):
            log.warning(
                "the EAGLE-3 head's tensor %r is not used, because its config.json lacks `%s`; "
                "add that if few draft tokens are accepted",
                name,
                field,
            )


def _check_sizes(fields: _Fields, options: Eagle3Options, layer: ModelConfig, target: ModelConfig) -> None:
    """Refuses a head that was trained for a model of another width or with another vocabulary."""
    width = (options.target_layers and fields.target_hidden_size) or layer.hidden_size
    sizes = {"hidden_size": (width, target.hidden_size), "vocab_size": (layer.vocab_size, target.vocab_size)}
    for name, (trained_for, actual) in sizes.items():
        if trained_for != actual:
            raise SetupError(
                f"it is for a model with {name}={trained_for}, and this model has {actual}; "
                "use the head that was trained for this model"
            )
    if (size := options.draft_vocab_size or 0) > target.vocab_size:
        raise SetupError(f"its draft_vocab_size={size} is more than the model's {target.vocab_size} tokens")
