"""Reads an image file's size from its header, and decodes the file into the pixels that a viewer shows.

The API calls `read_size`, to count an image's tokens and to check the limits. The engine that runs the vision
encoder calls `decode_image`, on a thread; Pillow releases the GIL while it decodes. A file's first bytes
decide its format, because clients often give a wrong MIME type.
"""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

MAX_IMAGE_PIXELS = 2**26  # a photo of 64 megapixels fits
MAX_IMAGE_SIDE = 2**15  # resizing a longer and thinner image would take far more memory than its pixels
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

# Pillow walks a file's chunks in Python, and libjpeg passes over the whole image for each scan.
# These limits stop a file that is made of little else. An encoder writes about ten scans.
_MAX_READS = 2**16
_MAX_SCANS = 128
_TOO_MANY_CHUNKS = "the file is cut into too many chunks; save the image again"
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
# A JPEG's end, or a marker that a length follows. The others, such as restart markers, lie within a scan.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_SEARCH_BYTES = 2**20  # a search holds the GIL
_BLOCK_BYTES = 2**21  # the decoder takes this much in one call; copying it holds the GIL

# Pillow allocates for some formats while it opens them. It refuses twice this number before it does.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_TRANSPOSES = {  # by EXIF orientation; from 5 on, the width and the height change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# These bytes, near the start of a file, show what a client has sent in place of an image that we can read.
_OTHER_FORMATS = {
    "a HEIC image": (b"ftypheic", b"ftypheix", b"ftypmif1"),
    "an AVIF image": (b"ftypavif", b"ftypavis"),
    "audio": (b"WAVEfmt", b"ID3", b"OggS", b"fLaC", b"ftypM4A"),
    "a video": (b"ftyp", b"\x1aE\xdf\xa3", b"AVI LIST"),
    "a TIFF image": (b"II*\x00", b"MM\x00*"),
    "a PDF document": (b"%PDF",),
    "compressed with gzip": (b"\x1f\x8b\x08",),
    "an SVG image": (b"<svg",),
    "a web page": (b"<!DOCTYPE", b"<!doctype", b"<html"),
}


class ImageError(ValueError):
    """An image that cannot be used. The caller puts the name of the client's field before the message."""


class Size(NamedTuple):
    width: int
    height: int


def read_size(data: bytes) -> Size:
    """Returns the size that `decode_image` will give, without decoding a pixel."""
    with _opened(data) as image:
        return Size(image.height, image.width) if _orientation(image) >= 5 else Size(*image.size)


def decode_image(data: bytes) -> Image.Image:
    """Returns the image upright, in 8-bit sRGB, and over a white background where it is transparent.

    Of an animation it returns the first frame.
    """
    with _opened(data) as image:
        transpose, profile = _TRANSPOSES.get(_orientation(image)), image.info.get("icc_profile")
        _load_in_large_blocks(image)
        if image.mode.startswith("I"):
            image = _grey_in_8_bits(image)
        image = _in_srgb(_over_white(image) if image.has_transparency_data else image, profile)
        image = image if transpose is None else image.transpose(transpose)
        image.info = {}  # an image processor must not apply the orientation or the transparency again
        return image


def _load_in_large_blocks(image: Image.Image) -> None:
    """Decodes the pixels in few calls, because after each the thread must wait for the GIL.

    By itself, Pillow calls its decoder for every 64 KiB, and for every chunk of a PNG, which is often 8 KiB.
    """
    assert isinstance(image, ImageFile.ImageFile) and image.fp
    image.decodermaxblock = _BLOCK_BYTES
    if image.format == "PNG":
        vars(image)["load_read"] = partial(_read_png_chunks, image.load_read, image.fp)  # type: ignore[attr-defined]
    try:
        image.load()
    finally:
        vars(image).pop("load_read", None)  # a reference cycle would keep the pixels in memory


def _read_png_chunks(read_chunk: Callable[[int], bytes], file: IO[bytes], size: int) -> bytes:
    """Joins up to `size` bytes of consecutive IDAT chunks.

    Damage after the first chunk ends the block without an error, since the image may be complete by then.
    """
    pieces = [read_chunk(size)]
    while pieces[-1] and (size := size - len(pieces[-1])):
        position = file.tell()
        try:
            pieces.append(read_chunk(size))
        except (IndexError, SyntaxError, struct.error):  # Pillow's errors for a chunk's header
            file.seek(position)
            break
    return b"".join(pieces)


class _CountedReads(io.BytesIO):
    _num_reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._num_reads += 1
        if self._num_reads > _MAX_READS:
            raise ImageError(_TOO_MANY_CHUNKS)
        return super().read(size)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Opens a file and checks its header. Any error of Pillow's in the block becomes an `ImageError`."""
    try:
        image = Image.open(_CountedReads(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        if (side := max(image.size)) > MAX_IMAGE_SIDE:
            raise ImageError(f"the image has a side of {side} pixels, and the limit is {MAX_IMAGE_SIDE}")
        if image.format in ("JPEG", "MPO"):
            _check_scans(data, len(image.getbands()), "progressive" in image.info)
        yield image
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"the image has more than the limit of {MAX_IMAGE_PIXELS} pixels") from None
    except UnidentifiedImageError:
        raise ImageError(_describe_unknown(data)) from None
    except Exception as error:  # Pillow's plug-ins raise many kinds of errors for damaged files
        raise ImageError(f"the image file is damaged or incomplete ({str(error)[:200]})") from None


def _check_scans(data: bytes, num_channels: int, is_progressive: bool) -> None:
    """Refuses a JPEG with too many scans. Its metadata and what follows its end may hold any bytes.

    A baseline JPEG can have several scans too, unless its first has all channels. That is the usual photo,
    of which only the header is read here.
    """
    position = num_scans = 0
    for _ in range(_MAX_READS):
        if not (marker := _JPEG_MARKER.search(data, position, position + _SEARCH_BYTES + 1)):
            if (position := position + _SEARCH_BYTES) >= len(data):
                return
            continue
        position = marker.end()
        if marker[0] == _END_OF_IMAGE:
            if num_scans:
                return
            continue  # a stream of tables may precede the image
        if marker[0] == _START_OF_SCAN:
            has_all_channels = int.from_bytes(data[position + 2 : position + 3]) == num_channels
            if has_all_channels and not (num_scans or is_progressive):
                return
            if (num_scans := num_scans + 1) > _MAX_SCANS:
                raise ImageError(f"the JPEG file has more than the limit of {_MAX_SCANS} scans")
        position += int.from_bytes(data[position : position + 2])
    raise ImageError(_TOO_MANY_CHUNKS)


def _describe_unknown(data: bytes) -> str:
    if data.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8")) or data[8:12] == b"WEBP":
        return "the image file is damaged or incomplete (its header cannot be read)"
    kinds = (kind for kind, marks in _OTHER_FORMATS.items() if any(mark in data[:16] for mark in marks))
    if kind := next(kinds, None):
        return f"the file is {kind}, and only PNG, JPEG, WebP and GIF images are supported"
    return "the file is not a PNG, JPEG, WebP or GIF image" if data else "the file is empty"


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation in the file's header. Viewers ignore damaged EXIF data, and so does this.

    A PNG's own `getexif` would decode the image, to look for EXIF data behind it.
    """
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Pillow's TIFF parser raises many kinds of errors
        return 1
    return orientation if type(orientation) is int and orientation in _TRANSPOSES else 1


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Scales a 16-bit greyscale image. Pillow's own conversion would clip it, and leave it nearly white."""
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _over_white(image: Image.Image) -> Image.Image:
    is_grey = image.mode in ("1", "L", "LA")
    image = image if image.mode in ("RGBA", "LA") else image.convert("LA" if is_grey else "RGBA")
    background = Image.new("L" if is_grey else "RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def _in_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Converts an image to RGB, through its colour profile unless that is sRGB, damaged or unsuitable."""
    if icc_profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError, ValueError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
            if not (profile.profile.profile_description or "").startswith("sRGB"):
                mode = {"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip(), "RGB")
                if mode == "RGB" or image.mode.startswith(mode):
                    srgb = ImageCms.createProfile("sRGB")
                    image = (
                        ImageCms.profileToProfile(image.convert(mode), profile, srgb, outputMode="RGB")
                        or image
                    )
    return image if image.mode == "RGB" else image.convert("RGB")
