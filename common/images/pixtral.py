"""Stands in for transformers' `PixtralProcessor`, which Mistral 3 uses too and which needs torchvision.

`spec.py` builds it. It has only what this package uses of a processor, and calls the PIL image processor.
"""

from typing import Any

from PIL import Image


class PixtralProcessor:
    """An image is rows of image tokens. A break token follows each row, and an end token the last."""

    def __init__(self, image_processor: Any, config: dict[str, Any]) -> None:
        self.image_processor = image_processor
        self.image_token: str = config.get("image_token", "[IMG]")
        self._break_token: str = config.get("image_break_token", "[IMG_BREAK]")
        self._end_token: str = config.get("image_end_token", "[IMG_END]")
        self.token_pixels: int = config.get("patch_size", 16) * config.get("spatial_merge_size", 1)

    def __call__(self, images: list[Image.Image], images_kwargs: dict[str, Any], **_: Any) -> dict[str, Any]:
        inputs = dict(self.image_processor(images, **images_kwargs, patch_size=self.token_pixels))
        return inputs | {"text_replacement_offsets": [[{"replacement": self.replace_image_token(inputs, 0)}]]}

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int) -> str:
        rows, columns = (int(side) // self.token_pixels for side in image_inputs["image_sizes"][image_idx])
        return self._break_token.join([self.image_token * columns] * rows) + self._end_token
