"""Manages the TCP ports and sockets that Mooncake and NIXL open by themselves.

Neither library says why it cannot listen, can bind a port in TIME_WAIT, or reports which ports it has opened.
So this module checks the ports before a library starts, finds the library's sockets in `/proc`, and sets
their options so that a restarted worker can reuse the ports.
"""

import errno
import logging
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ....common.errors import SetupError
from ....common.net.address import ANY_PORT, Address, PortRange

log = logging.getLogger(__name__)

FLAG = "--disaggregation-transfer-port"
_TIME_WAIT_S = 65.0
_RESET = struct.pack("ii", 1, 0)  # with this SO_LINGER value, closing a socket drops its unsent bytes
_TRIES, _PAUSE_S = 3, 0.1  # another rank that tests a port holds it for a moment


@dataclass(frozen=True)
class PortNeeds:
    """The number of free ports that one rank needs, for its transfer engine and for its `KvListener`."""

    backend: str
    ports: PortRange
    ip: str
    engine_ports: int
    listener_ports: int

    def check(self) -> None:
        """Raises `SetupError` if the range is too small, or live processes hold too much of it."""
        count, ports = self.engine_ports + self.listener_ports, self.ports
        if ports == ANY_PORT or count == 0:
            return
        if ports.first == 0 or ports.last - ports.first + 1 < count:
            raise SetupError(
                f"{self.backend} listens on {count} port(s) for each rank here, but {FLAG} is {ports}; "
                "give a wider range that does not start at 0"
            )
        for _ in range(_TRIES):
            free = {*self._free(count, reuse=True), *_orphaned_ports(ports)}
            if len(free) >= count:
                return
            time.sleep(_PAUSE_S)
        taken = islice((port for port in range(ports.first, ports.last + 1) if port not in free), 8)
        raise SetupError(
            f"port {', '.join(map(str, taken))} is already in use, and {self.backend} needs {count} free "
            f"port(s) of {ports}; choose others with {FLAG}"
        )

    def wait(self) -> None:
        """Runs `check`, and then waits up to a minute for old connections to leave the ports."""

        def ready() -> bool:
            needs = (self.engine_ports, False), (self.engine_ports + self.listener_ports, True)
            return all(len(self._free(count, reuse)) == count for count, reuse in needs)

        self.check()
        if self.ports == ANY_PORT or ready():
            return
        log.warning("waiting up to a minute for old connections to leave the ports %s", self.ports)
        deadline = time.monotonic() + _TIME_WAIT_S
        while not ready():
            if time.monotonic() > deadline:
                raise SetupError(f"old connections still hold the ports {self.ports}; widen {FLAG}")
            time.sleep(_PAUSE_S)

    def _free(self, limit: int, reuse: bool) -> list[int]:
        numbers = range(self.ports.first, self.ports.last + 1)
        return list(islice((port for port in numbers if self._can_bind(port, reuse)), limit))

    def _can_bind(self, port: int, reuse: bool) -> bool:
        with socket.socket(socket.AF_INET6 if ":" in self.ip else socket.AF_INET) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            try:
                sock.bind((self.ip, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise SetupError(f"cannot listen on {Address(self.ip, port)}: {error.strerror}") from None
                return False
        return True


def _orphaned_ports(ports: PortRange) -> set[int]:
    """Returns the ports that only connections of exited processes hold, which have no inode."""
    owned: dict[int, bool] = {}
    for table in Path("/proc/thread-self/net").glob("tcp*"):
        for columns in map(str.split, table.read_text().splitlines()[1:]):
            port = int(columns[1].rpartition(":")[2], 16)
            owned[port] = owned.get(port, False) or columns[9] != "0"
    return {port for port, is_owned in owned.items() if not is_owned and ports.first <= port <= ports.last}


def listening_ports() -> set[int]:
    """Returns the TCP ports on which this process listens."""
    return {port for sock, port in _own_sockets() if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)}


def connections_to(address: Address) -> int:
    """Counts this process's TCP connections to `address`."""
    count = 0
    for sock, _ in _own_sockets():
        with suppress(OSError):  # it is not connected
            count += sock.getpeername()[:2] == (address.host, address.port)
    return count


def reset_on_close(ports: set[int]) -> None:
    """Makes connections to these local ports close with a reset, which leaves no TIME_WAIT.

    It also sets SO_REUSEADDR, so a TIME_WAIT that remains does not block the next `KvListener`. UCX connects
    to its own port and may not have accepted that connection yet, so the connecting end is set too.
    """
    for sock, port in _own_sockets():
        if port in ports or _local_peer_port(sock) in ports:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def drop_unsent_on_exit(host: str, ports: Collection[int]) -> None:
    """Makes the kernel drop the unsent bytes of connections to these ports when the process exits.

    By default the kernel keeps sending them. After a network outage they could then land when the peer has
    already treated this process's exit as a fence.
    """
    for sock, _ in _own_sockets():
        with suppress(OSError):  # it is not connected
            peer_host, peer_port = sock.getpeername()[:2]
            if peer_host == host and peer_port in ports:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)


def _local_peer_port(sock: socket.socket) -> int | None:
    """Returns the port that the socket is connected to, if that port is on this host."""
    with suppress(OSError):  # it is not connected
        host, port = sock.getpeername()[:2]
        if host == sock.getsockname()[0]:
            return int(port)
    return None


def _own_sockets() -> Iterator[tuple[socket.socket, int]]:
    """Yields a duplicate of each TCP socket of this process, with its local port."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the descriptor was closed meanwhile
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as sock:
                    if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM:
                        yield sock, sock.getsockname()[1]
