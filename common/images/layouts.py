"""Works out the text that stands for an image in a prompt, from the image's size alone.

A chat template writes one placeholder for each image, and the model's processor replaces that by the image
tokens and the text around them. The API must do this before any pixel is decoded. For the families here, a
subclass of `ImageLayout` computes the few numbers that transformers' processor needs for it. For any other
model, the processor runs on a blank image of the same size.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta
from PIL import Image

from ..protocol.images import ImageSpec
from .decoding import MAX_IMAGE_PIXELS, ImageError, Size
from .spec import build_processor, encode_spec, run_processor

LOW_DETAIL_PIXELS = 512 * 512  # the size at which OpenAI's models see an image with `detail: "low"`
_MAX_CACHED_SIZES = 1024
# A processor that scales up the shorter side would need gigabytes for a thinner image.
_MAX_ASPECT_RATIO = 200
# A processor takes about 13 bytes a pixel for a blank image, which a file of 100 bytes can ask for. So the
# API's threads take turns with large ones.
_LARGE_BLANK_PIXELS = 2**22
_large_blank_lock = threading.Lock()

Options = dict[str, Any]  # keyword arguments for the image processor
_Pixels = Annotated[int, Meta(ge=1, le=MAX_IMAGE_PIXELS)]


class Expansion(NamedTuple):
    """What replaces one image's placeholder."""

    text: str
    grid: tuple[int, int] = (0, 0)  # see `PromptImage.grid`


class ImageLayout:
    """The layout of any model whose processor can write an image's text. Subclasses are faster."""

    option_types: ClassVar[Mapping[str, Any]] = {}  # the processor's options that a request may set

    def __init__(self, spec: ImageSpec) -> None:
        self._spec = spec
        self._processor = build_processor(spec)
        self._image_processor = self._processor.image_processor
        self.placeholder: str = self._processor.image_token
        self.digest = hashlib.sha256(encode_spec(spec)).digest()
        self._run_on_blank = functools.lru_cache(_MAX_CACHED_SIZES)(self._text_of_blank)

    def options(self, requested: Options, is_low_detail: bool) -> Options:
        """Returns the image processor's arguments. `requested` holds valid values of `option_types`."""
        if is_low_detail:
            raise ImageError('`detail` cannot be "low", because this model has no known low resolution')
        return requested

    def expand(self, size: Size, options: Options) -> Expansion:
        """Raises `ImageError` if the model's processor refuses an image of this size."""
        try:
            return self._expand(size, options)
        except (ValueError, ArithmeticError) as error:
            cause = f"the model's image processor refuses {size.width} by {size.height} pixels"
            raise ImageError(f"{cause}: {error}") from None

    def _expand(self, size: Size, options: Options) -> Expansion:
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise ValueError(f"the aspect ratio is above the limit of {_MAX_ASPECT_RATIO}")
        return Expansion(self._run_on_blank(size))

    def _text_of_blank(self, size: Size) -> str:
        is_large = size.width * size.height > _LARGE_BLANK_PIXELS
        with _large_blank_lock if is_large else contextlib.nullcontext():
            return run_processor(self._spec, Image.new("RGB", size), {})[1]

    def _text(self, **image_inputs: Any) -> str:
        """Returns the text for an image on which the image processor would return these values."""
        return str(self._processor.replace_image_token(image_inputs, image_idx=0))


class _PixelRange(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class QwenLayout(ImageLayout):
    """Qwen2-VL to Qwen3.5: the image keeps its size, within a range of pixels, and each square is a token."""

    option_types: ClassVar[Mapping[str, Any]] = {
        "min_pixels": _Pixels,
        "max_pixels": _Pixels,
        "size": _PixelRange,
    }

    def options(self, requested: Options, is_low_detail: bool) -> Options:
        if not (requested or is_low_detail):
            return {}
        size = dict(self._image_processor.size) | requested.get("size", {})
        most = requested.get("max_pixels", size["longest_edge"])
        most = min(most, LOW_DETAIL_PIXELS) if is_low_detail else most
        least = min(requested.get("min_pixels", size["shortest_edge"]), most)
        return {"size": {"shortest_edge": least, "longest_edge": most}}

    def _expand(self, size: Size, options: Options) -> Expansion:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        patch, merge = self._image_processor.patch_size, self._image_processor.merge_size
        limits = options.get("size") or dict(self._image_processor.size)
        height, width = size.height, size.width
        if self._image_processor.do_resize:
            height, width = smart_resize(
                height, width, patch * merge, limits["shortest_edge"], limits["longest_edge"]
            )
        text = self._text(image_grid_thw=np.array([[1, height // patch, width // patch]]))
        return Expansion(text, (height // patch // merge, width // patch // merge))


class Gemma3Layout(ImageLayout):
    """Gemma 3: a fixed number of tokens. With pan and scan, each crop of a long image has as many."""

    option_types: ClassVar[Mapping[str, Any]] = {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": Annotated[int, Meta(ge=1, le=2**16)],
        "pan_and_scan_max_num_crops": Annotated[int, Meta(ge=1, le=16)],
        "pan_and_scan_min_ratio_to_activate": Annotated[float, Meta(ge=1, le=2**16)],
    }
    _CROP_DEFAULTS: ClassVar[Options] = {  # Gemma 3's checkpoints leave these to the processor
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }

    def options(self, requested: Options, is_low_detail: bool) -> Options:
        given = {name: getattr(self._image_processor, name) for name in self.option_types}
        given = {name: value for name, value in given.items() if value is not None} | requested
        if given.get("do_pan_and_scan") and not is_low_detail:
            return self._CROP_DEFAULTS | given
        return {"do_pan_and_scan": False} if self._image_processor.do_pan_and_scan else {}

    def _expand(self, size: Size, options: Options) -> Expansion:
        crops = []
        if options.get("do_pan_and_scan"):
            no_channels = np.empty((0, size.height, size.width))
            crops = self._image_processor.pan_and_scan(
                no_channels, **{name: options[name] for name in self._CROP_DEFAULTS}
            )
        return Expansion(self._text(num_crops=[len(crops)]))


class Gemma4Layout(ImageLayout):
    """Gemma 4: the image is scaled to a budget of tokens, and keeps its aspect ratio."""

    option_types: ClassVar[Mapping[str, Any]] = {"max_soft_tokens": Literal[70, 140, 280, 560, 1120]}

    def options(self, requested: Options, is_low_detail: bool) -> Options:
        return {"max_soft_tokens": 70} if is_low_detail else requested

    def _expand(self, size: Size, options: Options) -> Expansion:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pooling = self._image_processor.patch_size, self._image_processor.pooling_kernel_size
        max_patches = options.get("max_soft_tokens", self._image_processor.max_soft_tokens) * pooling**2
        height, width = size.height, size.width
        if self._image_processor.do_resize:
            height, width = get_aspect_ratio_preserving_size(height, width, patch, max_patches, pooling)
        return Expansion(
            self._text(num_soft_tokens_per_image=[(height // patch) * (width // patch) // pooling**2])
        )


class _LongestEdge(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=1, le=4096)]


class Idefics3Layout(ImageLayout):
    """SmolVLM and Idefics3: the image is cut into labelled tiles, and a small copy of the whole follows."""

    option_types: ClassVar[Mapping[str, Any]] = {"do_image_splitting": bool, "size": _LongestEdge}

    def options(self, requested: Options, is_low_detail: bool) -> Options:
        return requested | {"do_image_splitting": False} if is_low_detail else requested

    def _expand(self, size: Size, options: Options) -> Expansion:
        if not self._image_processor.do_resize:  # transformers' count assumes that the image is resized
            options = options | {"size": {"longest_edge": max(size)}}
        _, rows, columns = self._image_processor.get_number_of_image_patches(
            size.height, size.width, dict(options)
        )
        return Expansion(self._text(rows=[[rows]], cols=[[columns]]))


class PixtralLayout(ImageLayout):
    """Pixtral and Mistral 3: the image keeps its size up to a longest side, and each square is a token."""

    def _expand(self, size: Size, options: Options) -> Expansion:
        from transformers.image_utils import ChannelDimension
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        limit, no_pixels = self._image_processor.size, np.empty((0, size.height, size.width))
        if not (self._image_processor.do_resize and limit.longest_edge):
            return super()._expand(size, options)
        resized = get_resize_output_image_size(
            no_pixels, limit.longest_edge, self._processor.token_pixels, ChannelDimension.FIRST
        )
        return Expansion(self._text(image_sizes=[resized]))


_LAYOUTS: dict[str, type[ImageLayout]] = {
    "Qwen2VLProcessor": QwenLayout,
    "Qwen2_5_VLProcessor": QwenLayout,
    "Qwen3VLProcessor": QwenLayout,
    "Gemma3Processor": Gemma3Layout,
    "Gemma4Processor": Gemma4Layout,
    "Idefics3Processor": Idefics3Layout,
    "PixtralProcessor": PixtralLayout,
}


def image_layout(spec: ImageSpec) -> ImageLayout:
    """Returns a model's layout. The first call for a spec imports its processor, which blocks."""
    return _image_layout(encode_spec(spec))


@functools.lru_cache(16)
def _image_layout(encoded_spec: bytes) -> ImageLayout:
    spec = msgspec.json.decode(encoded_spec, type=ImageSpec)
    return _LAYOUTS.get(spec.processor, ImageLayout)(spec)
