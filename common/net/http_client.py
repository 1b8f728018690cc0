"""The aiohttp client by which routers, workers and commands call a server, and the wording of its errors."""

import errno
import ipaddress
import socket
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from ..config.server import ServerSettings
from ..errors import SetupError
from .address import Address, is_wildcard
from .tls import client_context

_DEFAULT_PORTS = {"http": 80, "https": 443}
_KEEP_ALIVE_S = 4  # under the 5 s after which SGLang's servers close an idle connection


class NotUpError(SetupError):
    """A call failed as it would if the server had not started yet, so a retry may succeed."""


class _NotAllowedError(OSError):
    """`--allowed-peers` forbids the address. It is an `OSError` so that aiohttp passes it on."""


@dataclass(frozen=True)
class Origin:
    """The scheme, host and port of an HTTP server."""

    address: Address
    scheme: str = "http"

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        """Parses a URL without a path. `source` is the flag or field that an error names."""
        shown = "one with a user name" if "@" in text else repr(text[:300])
        invalid = SetupError(f"{source} needs a URL such as http://127.0.0.1:30000, not {shown}")
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            host, port = url.hostname or "", _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
            address = Address.parse(str(Address(host, port)))
        except (ValueError, KeyError):
            raise invalid from None
        if url.scheme not in _DEFAULT_PORTS or "@" in url.netloc or url.path.strip("/") or url.query:
            raise invalid
        if host.isdigit():  # a bare port or count would be dialled as an IPv4 address
            raise invalid
        if is_wildcard(host):  # the user copied a server's --host, and means this machine
            address = Address("::1" if ":" in host else "127.0.0.1", port)
        elif ":" in host:
            address = Address(str(ipaddress.ip_address(host)), port)  # normalised, so URLs compare equal
        return cls(address, url.scheme)

    @property
    def host(self) -> str:
        return self.address.host

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"


def open_session(
    settings: ServerSettings, timeout_s: float, *, keep_connections: bool = False
) -> aiohttp.ClientSession:
    """Returns a session that dials only addresses that `--allowed-peers` permits.

    Callers must turn redirects off.
    """

    def allowed_socket(found: tuple[Any, ...]) -> socket.socket:
        family, kind, protocol, _, (ip, *_) = found
        if reason := settings.allowed_peers.refusal(ip):
            raise _NotAllowedError(errno.EACCES, reason)
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(
        limit=0,
        use_dns_cache=False,  # a restarted server may have another IP address
        socket_factory=allowed_socket,
        ssl=client_context(settings.ssl_ca_certs) or True,
        force_close=not keep_connections,
        keepalive_timeout=_KEEP_ALIVE_S if keep_connections else None,
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


# The exceptions that a call raises when it gets no complete reply.
CALL_ERRORS = (aiohttp.ClientError, OSError, UnicodeError)


def to_setup_error(error: Exception) -> SetupError:
    """Converts one of `CALL_ERRORS` to an error for the user. The caller adds which server "it" is."""
    if isinstance(error, TimeoutError):
        return NotUpError("it does not answer")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return SetupError(f"its certificate is not trusted (see --ssl-ca-certs): {error.certificate_error}")
    if isinstance(error, aiohttp.ClientSSLError):
        return SetupError(f"it does not speak TLS: {error.os_error}")
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, _NotAllowedError):
            return SetupError(error.os_error.strerror)
        return NotUpError(f"it cannot be reached: {error.os_error}")
    return NotUpError(f"its connection broke ({type(error).__name__})")


async def read_at_most(content: aiohttp.StreamReader, limit_bytes: int) -> bytes:
    """Reads a whole body. Raises `SetupError` if it is longer than `limit_bytes`."""
    body = bytearray()
    while chunk := await content.readany():
        body += chunk
        if len(body) > limit_bytes:
            raise SetupError(f"the body is larger than the limit of {limit_bytes} bytes")
    return bytes(body)
