"""Parses, prints, resolves and binds addresses, so that every port treats IPv4, IPv6 and names alike."""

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
    """A host and a port. An IPv6 host is stored without brackets."""

    host: Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
    port: Port

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses `HOST:PORT` or `[IPV6]:PORT`."""
        written, _, port = text.rpartition(":")
        host = bare_host(written)
        if not (port.isascii() and port.isdigit() and 1 <= int(port) <= 65535):
            raise ValueError(
                f"{text!r} must end in a port from 1 to 65535, as in 10.0.0.1:5000 or [::1]:5000"
            )
        is_ipv6 = isinstance(parse_ip(host), ipaddress.IPv6Address)
        if not (is_ipv6 if host != written else _HOST_NAME.fullmatch(host)):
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
    """The ports that a listener may bind, both ends included. With port 0, the system picks a free one."""

    first: Port = 0
    last: Port = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses `PORT` or `FIRST-LAST`."""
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
    """Removes the brackets from an IPv6 address, and returns any other host unchanged."""
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns the host as an IP address, or None if it is a name or malformed."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_wildcard(host: str) -> bool:
    """Returns whether the host is 0.0.0.0 or `::`, which stand for every interface."""
    return (ip := parse_ip(host)) is not None and ip.is_unspecified


def reachable_host(advertised: str, seen_at: str) -> str:
    """Returns the host that a peer advertises, or if that is a wildcard, the host at which it was found."""
    return seen_at if is_wildcard(advertised) else advertised


def resolve(host: str) -> str:
    """Returns the one IP address to bind or dial for a host, preferring IPv4. It may block on DNS."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot resolve the host {host!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def local_ip_towards(peer: Address) -> str:
    """Returns the IP address of the local interface that routes to the peer. No packet is sent."""
    ip = resolve(peer.host)
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.connect((ip, peer.port))
        return str(sock.getsockname()[0])


def listen(host: str, ports: PortRange, flag: str) -> socket.socket:
    """Listens on the first free port of a range. If none is free, the error names `flag`."""
    ip = resolve(host)
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    for port in range(ports.first, ports.last + 1):
        try:
            return socket.create_server((ip, port), family=family, backlog=2048, dualstack_ipv6=ip == "::")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise SetupError(f"cannot listen on {Address(host, port)}: {error.strerror}") from None
    raise SetupError(f"port {ports} on {host} is already in use; choose another with {flag}")
