"""The vision tower of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5.

These towers see an image at its own resolution, and the host would take longer to prepare one than the GPU
takes to encode it. So the host only resizes the image, and uploads its bytes. The device normalises them with
a table that transformers' image processor has computed, and cuts them into the processor's patches.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import vision_utils

from ...common.images.spec import build_image_processor
from ...common.protocol.images import PromptImage
from ..kernels.interface import Kernels
from ..layers.base import LayerContext
from .config import VisionConfig
from .operations import attend
from .tower import TowerInputs, VisionTower

_CACHED_GRIDS = 32
_LEVELS = 256  # of one colour channel


class QwenTower(VisionTower):
    """Gives the tower the tables that depend on an image's size, so that it never waits for the device."""

    def __init__(self, config: VisionConfig, ctx: LayerContext) -> None:
        super().__init__(config, ctx)
        self._processor = processor = build_image_processor(config.spec)
        self._visual = self._model.visual
        for block in self._visual.blocks:
            block.forward = _block_forward(block, ctx.kernels)
        levels = np.tile(np.arange(_LEVELS, dtype=np.uint8), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        self._normalised = torch.tensor(levels).flatten().to(self.device, self.dtype)
        self._channel_starts = torch.arange(3, dtype=torch.int32, device=self.device) * _LEVELS
        self._tables = functools.lru_cache(_CACHED_GRIDS)(self._compute_tables)

    def preprocess(self, pixels: Image.Image, image: PromptImage, num_tokens: int) -> TowerInputs:
        """The image's grid is the size that the processor has chosen, with the request's options."""
        patch_size, merge = self._processor.patch_size, self._processor.merge_size
        rows, columns = (count * merge for count in image.grid)
        if pixels.size != (size := (columns * patch_size, rows * patch_size)):
            pixels = pixels.resize(size, self._processor.resample)
        arguments = {"pixels": self._stage(np.asarray(pixels)), **self._tables(rows, columns)}
        return TowerInputs(arguments, num_tokens, self.config.flops(rows * columns, num_sequences=1))

    def _compute_tables(self, rows: int, columns: int) -> dict[str, Any]:
        """Returns the tower's optional arguments for an image with these numbers of patches."""
        visual, grid, merge = self._visual, torch.tensor([[1, rows, columns]]), self._processor.merge_size
        utils: Any = vision_utils
        tables = {
            "position_ids": utils.get_vision_position_ids(grid, merge),
            "cu_seqlens": utils.get_vision_cu_seqlens(grid),
        }
        lengths = {"max_seqlen": rows * columns}
        if hasattr(visual, "num_grid_per_side"):  # it has a learned embedding of the positions
            tables["interp_indices"], tables["interp_weights"] = (
                utils.get_vision_interpolation_indices_and_weights(
                    grid,
                    visual.num_grid_per_side,
                    visual.interpolation_mode,
                    visual.interpolation_align_corners,
                    merge,
                )
            )
        if hasattr(visual, "window_size"):
            tables["window_index"], bounds = utils.get_vision_window_index(
                grid, merge, visual.window_size, visual.patch_size
            )
            tables["cu_window_seqlens"], lengths["max_window_seqlen"] = bounds, int(bounds.diff().max())
        return {name: self._stage(table.numpy()) for name, table in tables.items()} | lengths

    def _compute_features(self, arguments: dict[str, Any], num_tokens: int) -> Tensor:
        pixels, size = arguments.pop("pixels"), self._processor.patch_size
        grid = torch.tensor([[1, pixels.shape[0] // size, pixels.shape[1] // size]])
        output = self._visual(self._patches(pixels), grid_thw=grid, **arguments)
        deepstack = output.deepstack_features if self.config.num_deepstack_layers else ()
        return torch.stack((output.pooler_output, *deepstack))

    def _patches(self, pixels: Tensor) -> Tensor:
        """Maps [height, width, channels] bytes to the processor's `pixel_values`.

        The patches that merge into one token are adjacent, and a still image fills all frames of a patch.
        """
        size, merge = self._processor.patch_size, self._processor.merge_size
        values = self._normalised.index_select(0, (pixels + self._channel_starts).flatten())
        blocks = values.view(-1, merge, size, pixels.shape[1] // (merge * size), merge, size, 3)
        patches = blocks.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5)
        frames = patches.expand(-1, -1, -1, -1, -1, self._processor.temporal_patch_size, -1, -1)
        return frames.reshape(-1, self.config.patch_values)


def _block_forward(block: Any, kernels: Kernels) -> Callable[..., Tensor]:
    """Returns a forward pass for one of the tower's blocks, which the host can launch ahead of the GPU.

    transformers' own launches 14 kernels for RoPE alone. This one also calls each module's `forward` itself,
    since a module's hooks and attribute lookups take as long as a launch.
    """
    attention, heads, scale = block.attn, block.attn.num_heads, block.attn.scaling
    norm1, project_qkv, project_out = block.norm1.forward, attention.qkv.forward, attention.proj.forward
    norm2, mlp = block.norm2.forward, block.mlp.forward

    def forward(
        hidden: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> Tensor:
        patches = hidden.shape[0]
        qkv = project_qkv(norm1(hidden)).view(patches, 3 * heads, -1)
        kernels.rotate_halves(qkv[:, : 2 * heads], *position_embeddings)
        query, key, value = qkv.chunk(3, 1)
        attended = attend(kernels, query, key, value, cu_seqlens, max_seqlen, scale)
        residual: Tensor = project_out(attended.view(patches, -1)).add_(hidden)
        return residual.add_(mlp(norm2(residual)))

    return forward
