"""Fetches image files from http(s) URLs, and reads them from the folders that the operator has allowed.

`loading.py` calls both. An address is checked when the socket for it is created, which is after the name has
been resolved. So the check covers every redirect, and no second DNS answer can get past it. Proxies in the
environment are not used, because a proxy would connect to addresses that were never checked.

An error does not say whether a host exists, or which address it has.
"""

import asyncio
import functools
import os
import socket
import ssl
import stat
import string
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from .... import __version__
from ...images.decoding import FORMATS, ImageError
from ...protocol.images import MAX_IMAGE_BYTES
from .addresses import AddressPolicy

MAX_REDIRECTS = 5
MAX_URL_CHARS = 2**14
MAX_PARALLEL_FETCHES = 16  # for one request

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": f"Twostroke/{__version__}",
    "Accept": ", ".join(f"image/{name.lower()}" for name in FORMATS) + ", */*;q=0.1",
    "Accept-Encoding": "identity",
}
_UNREACHABLE = (
    "the URL's host cannot be reached, or is not allowed; loopback, private and link-local addresses are "
    "refused unless --allowed-media-networks lists them"
)

_lookup_threads = ThreadPoolExecutor(4 * MAX_PARALLEL_FETCHES, "image-dns")


def check_file_size(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise ImageError(f"the file is larger than the limit of {MAX_IMAGE_BYTES} bytes")


class _Resolver(AbstractResolver):
    """Looks names up on threads of its own, because a lookup goes on after its fetch has timed out.

    aiohttp would use uvloop's two threads for lookups. Two names whose DNS servers do not answer would then
    hold up every other image, and the server's own connections by name.
    """

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        look_up = functools.partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        found = await asyncio.get_running_loop().run_in_executor(_lookup_threads, look_up)
        return [
            ResolveResult(
                hostname=host,
                host=str(address[0]),
                port=int(address[1]),
                family=address_family,
                proto=protocol,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address_family, _, protocol, _, address in found
        ]

    async def close(self) -> None:
        """The threads serve all requests, so there is nothing to close."""


class Fetcher:
    """Fetches the images of one request, in an `async with` block. It keeps no cookies."""

    def __init__(self, policy: AddressPolicy, timeout_s: float, tls: ssl.SSLContext | None) -> None:
        self._policy = policy
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(MAX_PARALLEL_FETCHES)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=tls or True, resolver=_Resolver(), socket_factory=self._checked_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
            trust_env=False,
            timeout=aiohttp.ClientTimeout(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, url: str, charge: Callable[[int], None]) -> bytes:
        """Returns the file, or raises `ImageError`. `charge` gets the size of each piece, and may raise."""
        try:
            async with self._slots, asyncio.timeout(self._timeout_s):
                return await self._follow_redirects(url, charge)
        except TimeoutError:
            cause = f"the image did not arrive within {self._timeout_s:g} s (--media-url-timeout)"
        except aiohttp.ClientSSLError:
            cause = "the URL's host has a TLS certificate that is not trusted, or does not speak TLS"
        except aiohttp.ClientConnectorError:
            cause = _UNREACHABLE
        except ImageError:
            raise
        except ValueError:
            cause = "the URL, or one that it redirects to, is malformed"
        except (aiohttp.ClientError, OSError):
            cause = "the URL's server broke off or sent an invalid response"
        raise ImageError(cause)

    async def _follow_redirects(self, location: str, charge: Callable[[int], None]) -> bytes:
        url = URL()
        for _ in range(1 + MAX_REDIRECTS):
            if len(location) > MAX_URL_CHARS:
                raise ImageError(f"the URL is longer than the limit of {MAX_URL_CHARS} characters")
            url = url.join(_parse_url(location))
            if url.scheme not in ("http", "https"):
                raise ImageError("the URL redirects to something other than an http(s) URL")
            if not self._policy.allows_host(url):
                raise ImageError(
                    "the URL's host, or one that it redirects to, is not in --allowed-media-domains"
                )
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECT_STATUSES or "Location" not in response.headers:
                    return await _read_file(response, charge)
                location = response.headers["Location"]
        raise ImageError(f"the URL redirects more than {MAX_REDIRECTS} times")

    def _checked_socket(self, address_info: Any) -> socket.socket:
        family, kind, protocol, _, address = address_info
        if not self._policy.allows_address(address[0]):
            raise PermissionError("the address is not allowed")
        return socket.socket(family, kind, protocol)


def _parse_url(text: str) -> URL:
    """Keeps a URL's escapes as they are, because a signed URL's signature covers them.

    As in a browser, spaces and characters outside ASCII are escaped.
    """
    url, exact = URL(text), URL(text, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=quote(exact.raw_path, safe=string.punctuation),
        query_string=quote(exact.raw_query_string, safe=string.punctuation),
        encoded=True,
    )


async def _read_file(response: aiohttp.ClientResponse, charge: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise ImageError(f"the URL's server answered with the status {response.status}")
    check_file_size(response.content_length or 0)
    pieces, size = [], 0
    async for piece in response.content.iter_any():
        check_file_size(size := size + len(piece))
        charge(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def read_local_file(path: str, allowed_folders: Sequence[str]) -> bytes:
    """Returns a regular file inside one of the folders, after symbolic links are resolved. It blocks."""
    refusal = ImageError("the path is not a readable file in a folder that --allowed-local-media-path lists")
    if not allowed_folders:
        raise ImageError("local paths are refused unless --allowed-local-media-path lists their folder")
    try:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(os.path.realpath(folder)) for folder in allowed_folders):
            raise refusal
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        with open(
            real, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
        ) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise refusal
            data = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError):
        raise refusal from None
    check_file_size(len(data))
    return data
