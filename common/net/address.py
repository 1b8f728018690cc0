"""Hosts and ports: IPv4, IPv6 and names, parsed, printed and bound in one way."""

import errno
import ipaddress
import re
import socket
from typing import Annotated, Self

import msgspec

from ..errors import SetupError

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]

_HOST_NAME = re.compile(r"[A-Za-z0-9_.-]{1,255}")


class Address(msgspec.Struct, frozen=True):
    """A host, without brackets, and a port."""

    host: Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
    port: Port

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `HOST:PORT` or `[IPV6]:PORT`."""
        written, _, port = text.rpartition(":")
        host = bare_host(written)
        if not (port.isascii() and port.isdigit() and 1 <= int(port) <= 65535):
            raise ValueError(
                f"{text!r} must end in a port from 1 to 65535, as in 10.0.0.1:5000 or [::1]:5000"
            )
        if not (_is_ipv6(host) if host != written else _HOST_NAME.fullmatch(host)):
            raise ValueError(
                f"{text!r} must start with a name, an IPv4 address or an IPv6 address in brackets"
            )
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self}"


class PortRange(msgspec.Struct, frozen=True):
    """The ports that a listener may take, both ends included. Port 0 lets the system pick."""

    first: Port = 0
    last: Port = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `PORT` or `FIRST-LAST`."""
        ends = text.split("-")
        if len(ends) <= 2 and all(end.isascii() and end.isdigit() for end in ends):
            first, last = int(ends[0]), int(ends[-1])
            if first <= last <= 65535:
                return cls(first, last)
        raise ValueError(f"{text!r} is neither a port from 0 to 65535 nor a range such as 9000-9010")

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


ANY_PORT = PortRange()


def bare_host(host: str) -> str:
    """Takes the brackets off an IPv6 address."""
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def _is_ipv6(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 6
    except ValueError:
        return False


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def reachable_host(advertised: str, seen_at: str) -> str:
    """A peer that listens on every interface is reached at the host where it was found."""
    return seen_at if is_wildcard(advertised) else advertised


def resolve(host: str) -> str:
    """The one IP address that we bind or dial for a name. IPv4 wins where a name has both kinds."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot resolve the host {host!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def listen(host: str, ports: PortRange, flag: str) -> socket.socket:
    """Listens on the first free port of a range. `flag` is what the error tells the user to change."""
    ip = resolve(host)
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    for port in range(ports.first, ports.last + 1):
        try:
            return socket.create_server((ip, port), family=family, backlog=2048, dualstack_ipv6=ip == "::")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise SetupError(f"cannot listen on {Address(host, port)}: {error.strerror}") from None
    raise SetupError(f"port {ports} on {host} is already in use; choose another with {flag}")
