"""Describes the images that a request's body names, in one form for all APIs.

Each API's schema for an image part subclasses `ImagePart`. In the text of a `Message`, an image is a marker:
a run of letters and digits that no client can guess. So the code that merges, reorders or wraps messages
carries their images along, and `prompt.py` finally replaces each marker by the image's tokens.
"""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..errors import ApiError

MARKER_EDGE = secrets.token_hex(10)  # begins and ends every marker
MARKERS = re.compile(f"({MARKER_EDGE}[0-9a-f]{{16}}{MARKER_EDGE})")

Detail = Literal["auto", "low", "high", "original"]  # only "low" differs from the model's own resolution

_FIELDS_WITH_PARTS = ("content", "output", "source")


class ImageSource(NamedTuple):
    """One image as the client gave it."""

    marker: str
    param: str  # the path of its part in the request
    location: str  # a data URL, an http(s) URL, a local path, or bare base64
    detail: Detail = "auto"
    is_base64: bool = False  # the API says that the location is bare base64
    error_prefix: str = ""  # the words that begin an error, because a client reacts to them

    @property
    def name(self) -> str:
        """The beginning of an error message about this image."""
        return f"{self.error_prefix}`{self.param}`"

    def error(self, cause: object) -> ApiError:
        return ApiError(400, f"{self.name}: {cause}", self.param)


class LoadedImage(NamedTuple):
    """An image's file, with what the API needs to know of it."""

    source: ImageSource
    data: bytes
    size: tuple[int, int]  # the width and the height
    digest: bytes  # the file's SHA-256


@dataclass
class RequestImages:
    """The images of one request. The route fills in `by_marker` before any prompt is built."""

    processor_options: Mapping[str, Any] = field(default_factory=dict)  # `mm_processor_kwargs`
    by_marker: Mapping[str, LoadedImage] = field(default_factory=dict)


class ImagePart:
    """A mixin for the schema of an image in a message."""

    __slots__ = ()

    @property
    def text(self) -> str:
        """The image's marker, which is valid for as long as this object lives."""
        return marker(id(self))

    def image_source(self, param: str) -> ImageSource:
        raise NotImplementedError


def marker(number: int) -> str:
    return f"{MARKER_EDGE}{number:016x}{MARKER_EDGE}"


def without_markers(text: str, replacement: str = "") -> str:
    return MARKERS.sub(replacement, text) if MARKER_EDGE in text else text


def find_images(objects: Sequence[object], param: str) -> Iterator[ImageSource]:
    """Yields the images in a list of messages, items or parts. `param` is the list's path in the request."""
    for index, each in enumerate(objects):
        yield from _images_in(each, param, index)


def _images_in(value: object, list_param: str, index: int, suffix: str = "") -> Iterator[ImageSource]:
    if isinstance(value, ImagePart):
        yield value.image_source(f"{list_param}[{index}]{suffix}")
        return
    for name in _FIELDS_WITH_PARTS:
        if isinstance(child := getattr(value, name, None), list):
            yield from find_images(child, f"{list_param}[{index}]{suffix}.{name}")
        elif child is not None and not isinstance(child, str):
            yield from _images_in(child, list_param, index, f"{suffix}.{name}")
