"""The ports of a library: enough of them free before it starts, and free again once it has ended."""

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
_RESET = struct.pack("ii", 1, 0)  # as SO_LINGER: closing drops what is unsent
_TRIES, _PAUSE_S = 3, 0.1  # another rank that looks at a port holds it for a moment


@dataclass(frozen=True)
class PortNeeds:
    """A library gives no reason when it cannot listen, and cannot take a port that is in TIME_WAIT."""

    backend: str
    ports: PortRange
    ip: str
    engine_ports: int
    listener_ports: int

    def check(self) -> None:
        count, ports = self.engine_ports + self.listener_ports, self.ports
        if ports == ANY_PORT or count == 0:
            return
        if ports.first == 0 or ports.last - ports.first + 1 < count:
            raise SetupError(
                f"{self.backend} listens on {count} port(s) for each rank here, but {FLAG} is {ports}; "
                "give a wider range that does not start at 0"
            )
        for _ in range(_TRIES):
            free = {*self._free(count, reuse=True), *_left_behind(ports)}
            if len(free) >= count:
                return
            time.sleep(_PAUSE_S)
        taken = islice((port for port in range(ports.first, ports.last + 1) if port not in free), 8)
        raise SetupError(
            f"port {', '.join(map(str, taken))} is already in use, and {self.backend} needs {count} free "
            f"port(s) of {ports}; choose others with {FLAG}"
        )

    def wait(self) -> None:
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

    def _free(self, most: int, reuse: bool) -> list[int]:
        numbers = range(self.ports.first, self.ports.last + 1)
        return list(islice((port for port in numbers if self._can_bind(port, reuse)), most))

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


def _left_behind(ports: PortRange) -> set[int]:
    """Those that only connections of ended processes hold. The kernel lists these with no inode."""
    owned: dict[int, bool] = {}
    for table in Path("/proc/thread-self/net").glob("tcp*"):
        for columns in map(str.split, table.read_text().splitlines()[1:]):
            port = int(columns[1].rpartition(":")[2], 16)
            owned[port] = owned.get(port, False) or columns[9] != "0"
    return {port for port, is_owned in owned.items() if not is_owned and ports.first <= port <= ports.last}


def listening() -> set[int]:
    """The TCP ports of this process. No library tells which it has opened."""
    return {port for sock, port in _own_sockets() if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)}


def connections_to(address: Address) -> int:
    count = 0
    for sock, _ in _own_sockets():
        with suppress(OSError):  # it is not connected
            count += sock.getpeername()[:2] == (address.host, address.port)
    return count


def ease_restart(ports: set[int]) -> None:
    """Connections to these ports end with a reset. A TIME_WAIT that is still left does not stop the gate.

    UCX dials its own port, and may not have accepted that connection yet. So the dialling end is set too.
    """
    for sock, port in _own_sockets():
        if port in ports or _dialled_here(sock) in ports:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def end_with_process(host: str, ports: Collection[int]) -> None:
    """For the connections to these ports. Otherwise the kernel goes on sending for a process that has ended.

    Over a link that was down, those bytes would land after the peer has taken that end for a fence.
    """
    for sock, _ in _own_sockets():
        with suppress(OSError):  # it is not connected
            its_host, its_port = sock.getpeername()[:2]
            if its_host == host and its_port in ports:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)


def _dialled_here(sock: socket.socket) -> int | None:
    """The port of this host that the socket is connected to."""
    with suppress(OSError):  # it is not connected
        host, port = sock.getpeername()[:2]
        if host == sock.getsockname()[0]:
            return int(port)
    return None


def _own_sockets() -> Iterator[tuple[socket.socket, int]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # closed meanwhile
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as sock:
                    if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM:
                        yield sock, sock.getsockname()[1]
