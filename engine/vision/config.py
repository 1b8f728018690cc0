"""Reads what a model's folder says about images, and decides whether the engine can serve them.

`rank_config.py` calls `read_vision_config` on every rank. A model whose images cannot be served still serves
text, and the log says why.
"""

import copy
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ...common.images.spec import build_processor, read_image_spec
from ...common.protocol.images import ImageSpec
from ..loader.hub import read_json
from ..models.config import FULL, SLIDING, ModelConfig
from ..models.hf_config import load_hf_config

log = logging.getLogger(__name__)

_SECTIONED_MROPE_TYPES = ("qwen2_vl", "qwen2_5_vl")
QWEN_TYPES = (*_SECTIONED_MROPE_TYPES, "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
GEMMA_TYPES = ("gemma3", "gemma4")
# Limits on one image, which size the memory plan. Those of a Qwen model follow from its processor's instead.
_MAX_PATCHES = 32768
_MAX_TOKENS = 16384
_GEMMA4_MAX_TOKENS = 1120  # the largest `max_soft_tokens`
_UNUSED_TOWERS = ("audio_tower", "embed_audio")


@dataclass(frozen=True)
class VisionConfig:
    """A model's vision tower, and how its language model treats the tokens of an image."""

    hf: Any  # transformers' configuration of the whole model
    spec: ImageSpec
    num_weights: int  # of the tower and its projector
    num_block_weights: int  # those of the tower's transformer blocks, through which every patch passes
    hidden_size: int  # of the language model
    max_patches: int  # of one image
    max_tokens: int
    # DeepStack: the tower has this many further outputs, which are added to those of the first layers.
    num_deepstack_layers: int
    # M-RoPE: whether each frequency turns with time (0), the row (1) or the column (2). Empty for plain RoPE.
    mrope_axes: tuple[int, ...]
    bidirectional_layers: frozenset[str]  # the layer types in which an image's tokens all see each other
    max_bidirectional_tokens: int  # the most consecutive image tokens in a model with such layers, or 0

    @property
    def values_per_token(self) -> int:
        """The size of the tower's output for one image token."""
        return (1 + self.num_deepstack_layers) * self.hidden_size

    @cached_property
    def patch_values(self) -> int:
        """The values of the image processor's output that make one patch."""
        vision = self.hf.vision_config
        size = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
        return int(3 * size**2 * getattr(vision, "temporal_patch_size", 1))

    @cached_property
    def width(self) -> int:
        vision = self.hf.vision_config
        return int(getattr(vision, "embed_dim", None) or vision.hidden_size)

    @cached_property
    def depth(self) -> int:
        vision = self.hf.vision_config
        return int(getattr(vision, "depth", None) or vision.num_hidden_layers)

    @property
    def peak_activations(self) -> int:
        """An upper bound on the values that the tower needs at once for the largest image."""
        mlp_size = getattr(self.hf.vision_config, "intermediate_size", 4 * self.width)
        # A model that takes its features from an inner layer may keep the outputs of all layers.
        kept_layers = self.depth if hasattr(self.hf, "vision_feature_layer") else 0
        per_patch = 2 * self.patch_values + 2 * mlp_size + (8 + kept_layers) * self.width
        return self.max_patches * per_patch + self.max_tokens * self.values_per_token

    def flops(self, num_patches: int, num_sequences: int) -> int:
        """Estimates the tower's arithmetic for patches that form sequences of equal length, such as tiles."""
        global_layers = len(getattr(self.hf.vision_config, "fullatt_block_indexes", range(self.depth)))
        attention = 4 * self.width * global_layers * (num_patches // num_sequences)
        return num_patches * (2 * self.num_block_weights + attention)


def read_vision_config(
    settings: EngineSettings, folder: Path, config: ModelConfig, tokenizer_path: str | None
) -> VisionConfig | None:
    """Returns None if the model has no vision tower, if a flag leaves it out, or if it cannot be served."""
    raw = read_json(folder / "config.json")
    if settings.language_model_only or not raw.get("vision_config"):
        return None
    try:
        return _read(load_hf_config(folder, raw), config, settings, tokenizer_path)
    except Exception as error:  # a model's code has no single exception type
        warn_of_text_only(str(raw.get("model_type")), error)
        return None


def warn_of_text_only(model_type: str, error: Exception) -> None:
    reason = " ".join(str(error).split())
    reason = reason if isinstance(error, SetupError) else f"{type(error).__name__}: {reason}"
    log.warning("images are not supported for this %r model, so it serves only text: %s", model_type, reason)


def build_tower_on_meta(hf: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Builds transformers' model without allocating it, and takes the language model out. Returns both."""
    from transformers import AutoModelForImageTextToText  # slow to import

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(  # type: ignore[no-untyped-call]
            copy.deepcopy(hf), dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    base = model.base_model
    if (name := language_model_name(base)) is None:
        raise SetupError("its language model is not a module of its own")
    language_model = getattr(base, name)
    for unused in (name, *_UNUSED_TOWERS):
        if hasattr(base, unused):
            setattr(base, unused, None)
    model.lm_head, model.all_tied_weights_keys = None, {}
    return model.eval().requires_grad_(False), language_model


def language_model_name(base_model: Any) -> str | None:
    """Returns the attribute under which one of transformers' multimodal models keeps its language model."""
    return next((name for name in ("language_model", "text_model") if hasattr(base_model, name)), None)


def _read(hf: Any, config: ModelConfig, settings: EngineSettings, tokenizer_path: str | None) -> VisionConfig:
    token_id, text = getattr(hf, "image_token_id", None), hf.get_text_config()
    if not isinstance(token_id, int) or not 0 <= token_id < config.vocab_size:
        raise SetupError(f"its image_token_id, {token_id}, is not in the language model's vocabulary")
    if getattr(text, "hidden_size_per_layer_input", 0):
        raise SetupError("its layers have embeddings of their own (hidden_size_per_layer_input)")
    spec = read_image_spec(settings.model_path, token_id, tokenizer_path)
    processor = build_processor(spec).image_processor
    tower, language_model = build_tower_on_meta(hf, torch.float32)
    max_patches, max_tokens, mrope_axes = _MAX_PATCHES, _MAX_TOKENS, tuple[int, ...]()
    if hf.model_type in QWEN_TYPES:
        max_tokens = processor.size["longest_edge"] // (processor.patch_size * processor.merge_size) ** 2
        max_tokens = min(max_tokens, settings.context_length or max_tokens)
        max_patches = max_tokens * processor.merge_size**2
        mrope_axes = _mrope_axes(hf.model_type, language_model.rotary_emb)
    has_deepstack = hf.model_type in ("qwen3_vl", "qwen3_vl_moe")  # Qwen3.5 ignores the field
    num_deepstack_layers = len(hf.vision_config.deepstack_visual_indexes) if has_deepstack else 0
    if num_deepstack_layers >= config.layers:
        raise SetupError("it has no more layers than deepstack_visual_indexes")
    bidirectional, max_bidirectional = set[str](), 0
    if hf.model_type == "gemma3":
        bidirectional, max_bidirectional = {FULL, SLIDING}, hf.mm_tokens_per_image
    elif hf.model_type == "gemma4" and text.use_bidirectional_attention == "vision":
        bidirectional, max_bidirectional = {SLIDING}, _GEMMA4_MAX_TOKENS
    lists = [module for module in tower.modules() if isinstance(module, torch.nn.ModuleList)]
    result = VisionConfig(
        hf,
        spec,
        _count_weights(tower),
        max(map(_count_weights, lists), default=0),
        config.hidden_size,
        max_patches,
        max_tokens,
        num_deepstack_layers,
        mrope_axes,
        frozenset(bidirectional),
        max_bidirectional,
    )
    if not result.peak_activations:  # This also reads the fields that an unusual tower may lack.
        raise SetupError("its image processor allows no pixels")
    return result


def _count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _mrope_axes(model_type: str, rope: Any) -> tuple[int, ...]:
    """Qwen2-VL gives each axis a run of frequencies. From Qwen3-VL on, the axes take turns."""
    counts = rope.mrope_section
    if model_type in _SECTIONED_MROPE_TYPES:
        return tuple(index % 3 for index, count in enumerate(counts) for _ in range(count))
    return tuple(n % 3 if n < 3 * counts[n % 3] else 0 for n in range(len(rope.inv_freq)))
