"""Reads a model's config.json through transformers, picks its family, and refuses what the engine cannot run.

This module reads the fields that all families share, and a family's `read_arch` reads the rest. Every field
that changes transformers' output must be honoured or refused by name, which `test_config_fields.py` audits.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...common.errors import SetupError
from ..kernels.reference.arithmetic import TORCH_ARITHMETIC, Arithmetic
from ..layers.base import LayerContext
from ..loader.hub import read_json
from ..quantization.configs.base import CheckpointConfig
from ..quantization.configs.reader import read_quant_config
from .causal_lm import CausalLM
from .config import FULL, SLIDING, ModelConfig, config_of_layers, require
from .decoder import Decoder
from .hf_config import load_hf_config
from .registry import (
    VISION_WRAPPERS,
    causal_lm_name,
    check_architecture,
    find_family,
    has_native_family,
    is_native,
)

log = logging.getLogger(__name__)

# The other types change their frequencies with a sequence's length, so cached keys would go stale.
_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


@dataclass(frozen=True)
class ModelSource:
    """Everything that a model's folder says, apart from its weights."""

    family: Callable[[LayerContext], CausalLM]
    config: ModelConfig
    dtype: str  # of the checkpoint
    quant: CheckpointConfig | None  # None if the checkpoint is not quantised
    eos_token_ids: list[int]
    # Each RoPE's inverse frequencies and scale. Full-attention layers use the first, sliding ones the last.
    ropes: list[tuple[torch.Tensor, float]]

    def cos_sin(self, positions: int, math: Arithmetic = TORCH_ARITHMETIC) -> list[torch.Tensor]:
        """Returns [positions, rotary size] for each RoPE. The CPU computes it, so that all devices agree."""
        tables = []
        for frequencies, scale in self.ropes:
            angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
            tables.append(math.cos_sin(angles) * scale)
        return tables

    def cos_sin_bytes(self, positions: int) -> int:
        return positions * sum(2 * frequencies.nbytes for frequencies, _ in self.ropes)


def is_head_config(raw: dict[str, Any]) -> bool:
    """Whether the fields of a config.json are those of a draft head, and not of a whole model."""
    has_head_fields = bool(raw.keys() & {"speculators_model_type", "draft_vocab_size"})
    return has_head_fields and raw.get("num_hidden_layers", 1) == 1 and "text_config" not in raw


def read_model(folder: Path, model_impl: str = "auto") -> ModelSource:
    raw = read_json(folder / "config.json")
    if is_head_config(raw):
        raise SetupError(
            f"{folder} holds a draft head, and not a whole model; serve the model that it was trained for, "
            "with --speculative-algorithm EAGLE3 and the head in --speculative-draft-model-path"
        )
    # Only `model_type` selects the family. But a listed architecture can show that this is a classifier.
    names, model_type, read_source = raw.get("architectures"), str(raw.get("model_type")), _read_source
    architecture = causal_lm_name(str(names[0] if isinstance(names, list) else names)) if names else None
    has_family = is_native(architecture, model_type, is_multimodal="text_config" in raw)
    if is_wrapper := model_type in VISION_WRAPPERS:
        with _config_errors(folder):
            text_type = load_hf_config(folder, raw).get_text_config().model_type
        has_family = has_native_family(text_type)
    if model_impl == "transformers" or (model_impl == "auto" and not has_family):
        from .transformers_backend.source import check_is_causal_lm  # native models do not wait for it

        check_is_causal_lm(model_type, architecture)
        reason = "has no native implementation, so it runs" if model_impl == "auto" else "runs"
        log.info("%s %s on the transformers back end", architecture or model_type, reason)
        read_source = _read_transformers_source
    elif is_wrapper:
        find_family(text_type)
    elif architecture:
        check_architecture(architecture)
    else:
        find_family(model_type)
    quant = read_quant_config(raw, folder)
    with _config_errors(folder):
        return read_source(load_hf_config(folder, raw), folder, quant)


def read_layer_fields(fields: dict[str, Any], folder: Path) -> ModelSource:
    """Reads the part of a draft head's config.json that describes its layer, as if it were a model's."""
    with _config_errors(folder):
        return _read_source(AutoConfig.for_model(**fields), folder, None)


@contextmanager
def _config_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers has no single exception type for a bad value
        raise SetupError(f"cannot use {folder / 'config.json'}: {' '.join(str(error).split())}") from None


def _read_source(whole: Any, folder: Path, quant: CheckpointConfig | None) -> ModelSource:
    """Builds the `ModelSource`.

    `whole` is transformers' configuration of the checkpoint, which may contain that of a text model.
    """
    hf = whole.get_text_config()
    family = find_family(hf.model_type)
    for each in (whole, hf):
        _check_per_layer_fields(each, family)
        _check_common_fields(each)
    sliding = config_of_layers(hf, SLIDING)  # if full layers have another shape, `arch` holds it
    arch, heads, kv_heads = family.read_arch(hf), hf.num_attention_heads, sliding.num_key_value_heads
    field, supported = family.activation
    if (activation := getattr(hf, field)) != supported:
        raise SetupError(f"the activation {activation!r} is not supported; only {supported!r} is")
    for count in (kv_heads, config_of_layers(hf, FULL).num_key_value_heads):
        if heads % count:
            raise SetupError(f"{heads} heads cannot share {count} KV heads evenly")
    head_size = _read_head_size(sliding)
    rope, max_positions = dict(hf.rope_parameters) if arch.has_rope else {}, hf.max_position_embeddings
    layer_types = (FULL, SLIDING) if FULL in rope else (None,)
    ropes = [(torch.zeros(head_size // 2), 1.0)]  # without RoPE, the kernels turn every pair by zero
    if arch.has_rope:
        ropes = [_read_rope(config_of_layers(hf, kind), kind, arch.partial_rope) for kind in layer_types]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's recipe leaves the old limit in place
        max_positions = max(max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if mla := arch.mla:  # a page stores the latent as one KV head, with its halves in place of key and value
        kv_heads, head_size = 1, mla.cached_values // 2
    config = ModelConfig(
        layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        mlp_size=getattr(hf, "intermediate_size", 0),  # a model with only MoE layers may lack it
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=hf.vocab_size,
        eps=hf.rms_norm_eps,
        tied_embeddings=bool(whole.tie_word_embeddings),
        arch=arch,
        rope=rope,
        max_positions=max_positions,
    )
    _check_windows(hf, config)
    return ModelSource(family, config, _read_dtype(whole), quant, _read_eos_token_ids(whole, folder), ropes)


def _read_transformers_source(whole: Any, folder: Path, quant: CheckpointConfig | None) -> ModelSource:
    """Builds the `ModelSource` of a model that applies RoPE itself, for which the kernels rotate by zero."""
    from .transformers_backend.model import TransformersDecoder
    from .transformers_backend.source import read_config

    if quant and not quant.is_fp8:
        raise SetupError(
            f"this checkpoint is quantised with {quant.flags[0]} as {quant.name}, which is not implemented "
            "for the transformers back end; use an FP8 or unquantised checkpoint of this model"
        )
    config, found = read_config(whole)
    dtype, no_rope = _read_dtype(whole), (torch.zeros(config.head_size // 2), 1.0)
    family = partial(TransformersDecoder, found)
    return ModelSource(family, config, dtype, quant, _read_eos_token_ids(whole, folder), [no_rope])


def _read_dtype(whole: Any) -> str:
    return str(whole.dtype or "bfloat16").removeprefix("torch.")


def _check_common_fields(hf: Any) -> None:
    """Refuses the fields with which transformers changes the output of any family."""
    if not (is_causal := getattr(hf, "is_causal", True)):  # transformers takes null for false here
        raise SetupError(f"is_causal={is_causal!r} is not supported; only causal attention is")
    require(hf, is_encoder_decoder=(False,), attention_chunk_size=(None,), num_kv_shared_layers=(0,))
    if "reuse" in (modes := getattr(hf, "kv_sharing_modes", None) or ()):
        raise SetupError(f"kv_sharing_modes={modes!r} is not supported; no layer can reuse another's KV")
    require(hf, transformers_weights=("model.safetensors", "model.safetensors.index.json"))


def _check_per_layer_fields(hf: Any, family: type[Decoder]) -> None:
    """Refuses a `per_layer_config` that sets a field which the family reads only once for all layers."""
    if not getattr(hf, "is_heterogeneous", False):
        return
    stated = {name for fields in hf.to_dict()["per_layer_config"].values() for name in fields}
    if unsupported := stated - family.per_layer_fields:
        raise SetupError(
            f"per_layer_config is not supported for {min(unsupported)}; it must not vary by layer"
        )


def _read_head_size(hf: Any) -> int:
    size: int = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    return size


def _check_windows(hf: Any, config: ModelConfig) -> None:
    """Refuses a sliding window that the family's attention does not have.

    transformers ignores such a window in a forward pass, but its KV cache applies it while generating.
    """
    window, mla = getattr(hf, "sliding_window", None) or 0, config.arch.mla
    # Sparse attention has a layer type of its own, which its family checks.
    if not (mla and mla.indexer) and (stated := getattr(hf, "layer_types", None)):
        actual = [config.layer_type_at(layer) for layer in range(config.layers)]
        if list(stated) != actual:
            raise SetupError(f"layer_types is not supported for model_type={hf.model_type!r}; remove it")
    elif not config.arch.window and 0 < window < config.max_positions:
        raise SetupError(
            f"sliding_window={window} is not supported for model_type={hf.model_type!r}; "
            "remove it to attend to the whole context"
        )


def _read_rope(hf: Any, layer_type: str | None, is_partial: bool) -> tuple[torch.Tensor, float]:
    """Returns the inverse frequencies, and the factor by which the cosines and sines are scaled."""
    rope = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
    if (kind := rope["rope_type"]) not in _ROPE_TYPES:
        raise SetupError(f"rope scaling {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")
    if kind == "proportional":  # it applies `partial_rotary_factor` itself, as frequencies of zero
        return ROPE_INIT_FUNCTIONS[kind](hf, layer_type=layer_type)
    head_size = _read_head_size(hf)
    factor = rope.get("partial_rotary_factor", getattr(hf, "partial_rotary_factor", None) or 1.0)
    if factor != 1.0 and not is_partial:
        raise SetupError(f"a partial_rotary_factor is not supported for model_type={hf.model_type!r}")
    if not 0 < (size := int(head_size * factor)) <= head_size or (factor != 1.0 and size % 2):
        raise SetupError(f"partial_rotary_factor={factor} must select an even number of {head_size} features")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    return ROPE_INIT_FUNCTIONS[kind](hf, layer_type=layer_type)


def _read_eos_token_ids(whole: Any, folder: Path) -> list[int]:
    """Returns the EOS ids of config.json and generation_config.json together."""
    hf, generation = whole.get_text_config(), folder / "generation_config.json"
    stated = {
        folder / "config.json": getattr(whole, "eos_token_id", None) or getattr(hf, "eos_token_id", None)
    }
    if generation.exists():
        stated[generation] = read_json(generation).get("eos_token_id")
    found: set[int] = set()
    for path, value in stated.items():
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(token, int) for token in ids):
            raise SetupError(f"eos_token_id in {path} must be a number or a list of numbers, not {value!r}")
        found.update(ids)
    return sorted(token for token in found if 0 <= token < hf.vocab_size)
