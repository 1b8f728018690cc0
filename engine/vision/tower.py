"""Runs transformers' own image processor and vision tower on one image. Only rank 0 has a tower.

Each image is encoded alone, so its features do not depend on what else a step holds. `VisionTower` serves any
model that only replaces the embeddings of its image tokens. The subclasses here and in `qwen.py` serve the
families whose language models do more.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...common.errors import SetupError
from ...common.images.decoding import ImageError
from ...common.images.spec import run_processor
from ...common.protocol.images import PromptImage
from ..layers.base import LayerContext
from ..models.transformers_backend.weights import load_weights
from .config import VisionConfig, build_tower_on_meta, language_model_name
from .operations import replace_operations


class TowerInputs(NamedTuple):
    """One preprocessed image, on the host."""

    arguments: dict[str, Any]  # for the tower; the tensors are in pinned memory if it runs on a GPU
    num_tokens: int
    flops: int  # an estimate of the tower's work


class VisionTower:
    """A multimodal model of transformers' without its language model.

    It runs the model's own forward pass up to the call of the language model, whose `inputs_embeds` are the
    image's features. So it needs to know nothing about a model's tiles, pooling or projector.
    """

    def __init__(self, config: VisionConfig, ctx: LayerContext) -> None:
        self.config, self.device, self.dtype = config, ctx.device, ctx.dtype
        self._kernels = ctx.kernels
        model, _ = build_tower_on_meta(config.hf, ctx.dtype)
        with torch.no_grad():
            load_weights(model, ctx, {}, lambda: None)
        replace_operations(model, ctx.kernels)
        self._model = model.base_model
        stub = _LanguageModelStub(config.hidden_size, ctx.dtype)
        setattr(self._model, str(language_model_name(self._model)), stub)

    def preprocess(self, pixels: Image.Image, image: PromptImage, num_tokens: int) -> TowerInputs:
        """Resizes and normalises an image. It uses no device, and several threads may call it at once."""
        outputs, _ = run_processor(self.config.spec, pixels, image.options)
        arguments = self._tower_arguments({name: np.asarray(value) for name, value in outputs.items()})
        shape = arguments["pixel_values"].shape
        if (num_patches := math.prod(shape) // self.config.patch_values) > self.config.max_patches:
            limit = self.config.max_patches
            raise ImageError(f"the image makes {num_patches} patches, and this worker's limit is {limit}")
        flops = self.config.flops(num_patches, num_sequences=math.prod(shape[:-3]))
        return TowerInputs({name: self._stage(array) for name, array in arguments.items()}, num_tokens, flops)

    def encode(self, inputs: TowerInputs) -> Tensor:
        """Returns the image's features, [1 + DeepStack layers, tokens, hidden size]."""
        arguments = {
            name: value.to(self.device, non_blocking=True) if isinstance(value, Tensor) else value
            for name, value in inputs.arguments.items()
        }
        features = self._compute_features(arguments, inputs.num_tokens)
        if features.shape[1:] != (inputs.num_tokens, self.config.hidden_size):
            raise ImageError(
                f"the prompt has {inputs.num_tokens} tokens for the image, and the vision tower returns "
                f"{features.shape[1]}"
            )
        return features.to(self.dtype)

    def _tower_arguments(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Returns the tower's arguments, given the arrays that the processor returns."""
        return outputs

    def _stage(self, array: Any) -> Tensor:
        """Copies an array to a tensor that can be uploaded without waiting for the device."""
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        staged = torch.empty(array.shape, dtype=dtype, pin_memory=self.device.type == "cuda")
        staged.numpy()[...] = array
        return staged

    def _compute_features(self, arguments: dict[str, Any], num_tokens: int) -> Tensor:
        tokens = torch.full((1, num_tokens), self.config.spec.token_id, device=self.device)
        arguments["pixel_values"] = arguments["pixel_values"].to(self.dtype)
        try:
            self._model(input_ids=tokens, use_cache=False, **arguments)
        except _LanguageModelReached as reached:
            return reached.inputs_embeds
        raise SetupError("its forward pass does not call its language model")


class Gemma3Tower(VisionTower):
    """Gemma 3's forward pass also builds masks, in whose place the engine has bidirectional attention."""

    def _compute_features(self, arguments: dict[str, Any], num_tokens: int) -> Tensor:
        crops: Tensor = self._model.get_image_features(arguments["pixel_values"].to(self.dtype)).pooler_output
        return crops.flatten(0, 1)[None]


class Gemma4Tower(VisionTower):
    """Gemma 4's processor pads an image to a fixed number of patches, which a lone image does not need."""

    def _tower_arguments(self, outputs: dict[str, Any]) -> dict[str, Any]:
        num_patches = int((outputs["image_position_ids"][0, :, 0] >= 0).sum())
        return {name: outputs[name][:, :num_patches] for name in ("pixel_values", "image_position_ids")}

    def _compute_features(self, arguments: dict[str, Any], num_tokens: int) -> Tensor:
        features: Tensor = self._model.get_image_features(**arguments).pooler_output[0]
        return features.view(1, -1, features.shape[-1])


class _LanguageModelReached(Exception):
    """Ends a multimodal model's forward pass where its language model would begin."""

    def __init__(self, inputs_embeds: Tensor) -> None:
        self.inputs_embeds = inputs_embeds


class _LanguageModelStub(nn.Module):
    """Stands in for the language model, and refuses any input besides embeddings that could change it."""

    def __init__(self, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._hidden_size, self.dtype = hidden_size, dtype

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return lambda tokens: tokens.new_zeros(*tokens.shape, self._hidden_size, dtype=self.dtype)

    def forward(self, inputs_embeds: Tensor, **others: Any) -> NoReturn:
        if extra := [name for name, value in others.items() if not isinstance(value, bool | int | None)]:
            raise SetupError(f"its language model takes {extra[0]} beside the embeddings of an image")
        raise _LanguageModelReached(inputs_embeds)
