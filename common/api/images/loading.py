"""Loads the files of a request's images, and checks their headers against the limits. No pixel is decoded.

`routes.py` calls `ImageLoader.load` between parsing a body and building its prompt. A request's files stay in
memory until it ends, because a failover must send them to another worker. They count towards
`--image-memory-mb`, together with the base64 text that they came in.
"""

import asyncio
import binascii
import hashlib
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

import pybase64

from ...config.server import ServerSettings
from ...images.decoding import ImageError, read_size
from ...net.tls import client_context
from ..http.body_budget import BodyLease
from .addresses import AddressPolicy
from .fetching import MAX_URL_CHARS, Fetcher, check_file_size, read_local_file
from .sources import ImageSource, LoadedImage

MAX_REQUEST_IMAGE_BYTES = 64 * 2**20
MAX_REQUEST_PIXELS = 2**29  # this is 44 photos of 12 megapixels

_SCHEME = re.compile(r"\s{0,64}([a-zA-Z][a-zA-Z0-9+.-]{0,31}):")
_MAX_DATA_URL_HEADER_CHARS = 1024
_JPEG_IN_BASE64 = "/9j/"  # this begins like a path
_SLICE_CHARS = 2**18  # the passes over a slice hold the GIL
_URL_ESCAPES = {form % code: bytes([code]) for code in b"+/=\r\n" for form in (b"%%%02X", b"%%%02x")}
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"


class ImageLoader:
    """Loads images as one server's settings allow. Its methods raise an `ApiError` that names the image."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = options = settings.images
        self._policy = AddressPolicy(options.allowed_media_domains, options.allowed_media_networks)
        self._tls = client_context(settings.ssl_ca_certs)
        if self._tls:  # a cluster's own CA must not make the public web untrusted
            self._tls.load_default_certs()

    async def load(self, sources: Sequence[ImageSource], lease: BodyLease) -> dict[str, LoadedImage]:
        """Returns the images by their markers."""
        if len(sources) > (limit := self._settings.max_images_per_request):
            cause = (
                f"the request has {len(sources)} images, and the limit is {limit} (--max-images-per-request)"
            )
            raise sources[limit].error(cause)
        fetched: dict[str, bytes] = {}
        if remote := {
            each.location: each for each in reversed(sources) if _scheme(each) in ("http", "https")
        }:
            async with lease.without_parse_lock():
                fetched = await self._fetch(list(remote.values())[::-1], lease)
        images = await asyncio.to_thread(self._read_all, sources, fetched)
        lease.charge_images(sum(len(each.data) for each in images if each.source.location not in fetched))
        return {image.source.marker: image for image in images}

    async def _fetch(self, sources: list[ImageSource], lease: BodyLease) -> dict[str, bytes]:
        """Fetches the files side by side, and returns them by URL. The first failure cancels the rest."""
        num_bytes = 0

        def charge(size: int) -> None:
            nonlocal num_bytes
            _check_total_bytes(num_bytes := num_bytes + size)
            lease.charge_images(size)

        async with Fetcher(self._policy, self._settings.media_url_timeout, self._tls) as fetcher:
            tasks = [asyncio.create_task(_fetch_one(fetcher, source, charge)) for source in sources]
            try:
                files = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        return {source.location: data for source, data in zip(sources, files, strict=True)}

    def _read_all(self, sources: Sequence[ImageSource], fetched: dict[str, bytes]) -> list[LoadedImage]:
        images, num_bytes, num_pixels = [], 0, 0
        for source in sources:
            try:
                is_fetched = bool(fetched) and source.location in fetched
                data = fetched[source.location] if is_fetched else self._read(source)
                _check_total_bytes(num_bytes := num_bytes + len(data))
                size = read_size(data)
                if (num_pixels := num_pixels + size.width * size.height) > MAX_REQUEST_PIXELS:
                    raise ImageError(
                        f"the request's images have more than the limit of {MAX_REQUEST_PIXELS} pixels"
                    )
            except ImageError as error:
                raise source.error(error) from None
            images.append(LoadedImage(source, data, size, hashlib.sha256(data).digest()))
        return images

    def _read(self, source: ImageSource) -> bytes:
        """Returns the file that a source holds itself, or names by a local path."""
        location, scheme = source.location, _scheme(source)
        if scheme == "data":
            return _decode_data_url(location)
        if scheme == "file":
            path = unquote(re.sub(r"(?i)^\s*file:(//(localhost)?)?", "", location[:MAX_URL_CHARS]))
            return read_local_file(path, self._settings.allowed_local_media_path)
        if scheme:
            raise ImageError(f"the URL's scheme is {scheme!r}; give a data URL or an http(s) URL")
        is_path = "." in location or (location.startswith("/") and not location.startswith(_JPEG_IN_BASE64))
        if is_path and not source.is_base64 and len(location) <= MAX_URL_CHARS:
            return read_local_file(location, self._settings.allowed_local_media_path)
        return _decode_base64(location, 0)


async def _fetch_one(fetcher: Fetcher, source: ImageSource, charge: Callable[[int], None]) -> bytes:
    try:
        return await fetcher.fetch(source.location.strip(), charge)
    except ImageError as error:
        raise source.error(error) from None


def _scheme(source: ImageSource) -> str:
    """Returns the location's URL scheme in lower case. Of those, bare base64 can only be a data URL's."""
    scheme = match[1].lower() if (match := _SCHEME.match(source.location)) else ""
    return "" if source.is_base64 and scheme != "data" else scheme


def _check_total_bytes(num_bytes: int) -> None:
    if num_bytes > MAX_REQUEST_IMAGE_BYTES:
        raise ImageError(f"the request's images have more than the limit of {MAX_REQUEST_IMAGE_BYTES} bytes")


def _decode_data_url(url: str) -> bytes:
    if (comma := url.find(",", 0, _MAX_DATA_URL_HEADER_CHARS)) < 0:
        raise ImageError("a data URL must have the form data:image/png;base64,DATA")
    if not url[:comma].rstrip().lower().endswith("base64"):
        if url[:comma].strip().lower().startswith(("data:image/svg", "data:audio", "data:video")):
            kind = url[:comma].strip()[len("data:") :][:40]
            raise ImageError(f"the file is {kind!r}, and only PNG, JPEG, WebP and GIF images are supported")
        raise ImageError("a data URL must be in base64, as in data:image/png;base64,DATA")
    return _decode_base64(url, comma + 1)


def _decode_base64(text: str, start: int) -> bytes:
    """Decodes either alphabet of base64 from `start` on. Line breaks, URL escapes and no padding are fine."""
    pieces, rest, size = [], b"", 0
    try:
        while start < len(text):
            end = start + _SLICE_CHARS
            if (escape := text.find("%", end - 2, end)) >= 0:  # a slice must not end inside an escape
                end = escape
            piece, start = text[start:end].encode("ascii"), end
            for escaped, symbol in _URL_ESCAPES.items() if b"%" in piece else ():
                piece = piece.replace(escaped, symbol)
            if any(symbol in piece for symbol in _WHITESPACE + b"-_"):  # far quicker than `translate`
                piece = piece.translate(_URL_SAFE_TO_STANDARD, _WHITESPACE)
            piece = rest + piece
            if start >= len(text):
                piece = piece.rstrip(b"=")
                piece += b"=" * (-len(piece) % 4)
            cut = len(piece) - len(piece) % 4
            piece, rest = piece[:cut], piece[cut:]
            pieces.append(pybase64.b64decode(piece, validate=True))
            check_file_size(size := size + len(pieces[-1]))
    except (binascii.Error, UnicodeEncodeError):
        raise ImageError("the data is not valid base64") from None
    return b"".join(pieces)
