"""The `image_data` field of `/generate`, and how its images are divided among the prompts of a batch.

For one prompt it holds an image or a list of images. For a batch it holds one image for all prompts, or a
list with an entry for each prompt: an image, a list of images, or null.
"""

import itertools
from typing import ClassVar

from ..errors import ApiError
from ..http.body import Fields
from ..images.sources import Detail, ImageSource, marker
from ..inputs.prompt import per_prompt

_PARAM = "image_data"


class ImageObject(Fields):
    url: str
    detail: Detail = "auto"

    without_effect: ClassVar[frozenset[str]] = frozenset({"content_hash"})  # this server computes its own


_Image = str | ImageObject
ImageData = _Image | list[_Image | list[_Image] | None]


def image_sources(image_data: ImageData | None) -> list[list[ImageSource]]:
    """Returns the images of each entry of the field. A lone image is one entry."""
    numbers = itertools.count()

    def source(image: _Image, param: str) -> ImageSource:
        given = ImageObject(image) if isinstance(image, str) else image
        return ImageSource(marker(next(numbers)), param, given.url, given.detail)

    def sources(entry: _Image | list[_Image] | None, param: str) -> list[ImageSource]:
        if isinstance(entry, list):
            return [source(image, f"{param}[{index}]") for index, image in enumerate(entry)]
        return [] if entry is None else [source(entry, param)]

    if isinstance(image_data, list):
        return [sources(entry, f"{_PARAM}[{index}]") for index, entry in enumerate(image_data)]
    return [sources(image_data, _PARAM)]


def markers_by_prompt(image_data: ImageData | None, num_prompts: int, is_batch: bool) -> list[list[str]]:
    """Returns the markers of each prompt's images."""
    entries = [[source.marker for source in entry] for entry in image_sources(image_data)]
    if not isinstance(image_data, list):
        return entries * num_prompts
    if is_batch:
        return per_prompt(entries, num_prompts, _PARAM)
    if len(entries) > 1 and any(isinstance(entry, list) for entry in image_data):
        raise ApiError(400, f"`{_PARAM}` has lists for several prompts, but there is one prompt", _PARAM)
    return [list(itertools.chain(*entries))]
