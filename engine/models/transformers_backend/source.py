"""Reads a configuration for the transformers back end, and refuses what that back end cannot honour.

`models/source.py` calls `read_config` for a model without a native family, or if `--model-impl` asks for it.
"""

import json
import logging
from hashlib import sha256
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ....common.errors import SetupError
from ..config import FULL, SLIDING, ArchConfig, ModelConfig
from ..registry import VISION_WRAPPERS
from .probe import ModelProbe, probe

log = logging.getLogger(__name__)

_LAYER_TYPES = FULL, SLIDING, "chunked_attention", "attention"
# These are not causal LMs in transformers, but they pass text through to one unchanged.
_TEXT_MODEL_WRAPPERS = ("mistral3", *VISION_WRAPPERS)
_LENGTH_FIELDS = "max_position_embeddings", "max_target_positions", "max_seq_len"
_MIN_HEAD_SIZE = 16  # of the GPU kernels, whose head sizes are powers of two


def check_is_causal_lm(model_type: str, architecture: str | None) -> None:
    """Refuses a model for which transformers has no causal LM of its own. Remote code never runs."""
    own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if not own_class and model_type not in _TEXT_MODEL_WRAPPERS:
        raise SetupError(
            f"the model {architecture or model_type!r} is not supported: transformers "
            f"{transformers.__version__} has no causal LM for model_type={model_type!r}, "
            "and a model's own code is never run"
        )
    # A multimodal checkpoint names another class, of which only the text model runs.
    if architecture not in (None, own_class, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)):
        raise SetupError(
            f"the architecture {architecture!r} is not supported: it is not the causal LM that transformers "
            f"has for model_type={model_type!r}, and a model's own code is never run"
        )


def read_config(whole: Any) -> tuple[ModelConfig, ModelProbe]:
    """Returns the model's shape in the engine's terms, and the probe from which the model is built."""
    hf = whole.get_text_config() if whole.model_type in _TEXT_MODEL_WRAPPERS else whole
    try:
        _check_fields(whole)
        _check_fields(text := hf.get_text_config())
        found = probe(hf, _context_limit(text))
        return _describe(found, text, _digest(whole)), found
    except Exception as error:  # a model's code has no single exception type
        raise refusal(whole, error) from None


def refusal(hf: Any, error: Exception) -> SetupError:
    """Returns the error that names a model, and says why this back end cannot run it."""
    reason = " ".join(str(error).split())
    if not isinstance(error, SetupError):
        reason = f"its code fails on a packed batch, with {type(error).__name__}: {reason}"
    return SetupError(f"the transformers back end cannot run model_type={hf.model_type!r}: {reason}")


def _check_fields(hf: Any) -> None:
    """Refuses what a short forward pass would not show, and what has a clearer name in the configuration."""
    if unknown := set(getattr(hf, "layer_types", None) or ()) - set(_LAYER_TYPES):
        raise SetupError(f"layer_types has {min(unknown)!r} layers")
    if getattr(hf, "index_topk", None):
        raise SetupError("it has sparse attention (index_topk)")
    if not getattr(hf, "is_causal", True):
        raise SetupError("its attention is not causal (is_causal)")
    weights = getattr(hf, "transformers_weights", None)
    if weights not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise SetupError(f"transformers_weights={weights!r} is not supported")


def _context_limit(text: Any) -> int:
    """Returns the longest context in which a token's result depends only on its position and its prefix.

    Beyond their original length, `longrope` and `dynamic` RoPE change the frequencies of keys that are
    cached. Chunked attention and Llama 4's temperature have no effect on contexts within their limits.
    Returns 0 if the configuration states no limit.
    """
    stated = next(filter(None, (getattr(text, name, None) for name in _LENGTH_FIELDS)), None)
    if not stated or stated < 0:
        return 0
    ropes = getattr(text, "rope_parameters", None) or {}
    limits = {"attention_chunk_size": getattr(text, "attention_chunk_size", None)}
    if getattr(text, "attn_temperature_tuning", False):
        limits["attn_temperature_tuning"] = text.floor_scale - 1
    for rope in [each for each in ropes.values() if isinstance(each, dict)] or [ropes]:
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            limits["longrope"] = rope["original_max_position_embeddings"]
    for cause, limit in limits.items():
        if limit and limit < stated:
            log.warning(
                "the transformers back end limits the context to %d tokens, because of %s", limit, cause
            )
            stated = limit
    return int(stated)


def _describe(found: ModelProbe, text: Any, digest: str) -> ModelConfig:
    calls = found.calls
    if len(kv_heads := {call.kv_heads for call in calls}) > 1:
        raise SetupError(f"its layers differ in their number of KV heads: {sorted(kv_heads)}")
    if len(windows := {call.window for call in calls if call.window}) > 1:
        raise SetupError(f"its layers have sliding windows of several sizes: {sorted(windows)}")
    # transformers' KV cache applies a stated window while it generates, even if the model's masks do not.
    is_sliding = SLIDING in (getattr(text, "layer_types", None) or [SLIDING])
    if is_sliding and not windows and 0 < (getattr(text, "sliding_window", None) or 0) < found.max_positions:
        raise SetupError(
            f"its attention masks ignore sliding_window={text.sliding_window}; remove that field"
        )
    full_layers = tuple(index for index, call in enumerate(calls) if windows and not call.window)
    head_size = max(_MIN_HEAD_SIZE, *(max(call.key_size, call.value_size) for call in calls))
    return ModelConfig(
        layers=len(calls),
        hidden_size=found.trunk_output.last_hidden_state.shape[-1],
        mlp_size=2 * found.widest_activation,  # transformers' unfused modules keep more temporaries than ours
        heads=max(call.heads for call in calls),
        kv_heads=calls[0].kv_heads,
        head_size=1 << (head_size - 1).bit_length(),
        vocab_size=found.vocab_size,
        eps=0.0,
        tied_embeddings=bool(found.model.all_tied_weights_keys),
        arch=ArchConfig(window=max(windows, default=None), full_layers=full_layers, transformers=digest),
        rope={},
        max_positions=found.max_positions,
    )


def _digest(whole: Any) -> str:
    """Hashes every field of the configuration but the folder's path, and the version of transformers."""

    def without_path(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name != "_name_or_path"}

    fields = json.loads(whole.to_json_string(use_diff=False), object_hook=without_path)
    return sha256(json.dumps([transformers.__version__, fields], sort_keys=True).encode()).hexdigest()
