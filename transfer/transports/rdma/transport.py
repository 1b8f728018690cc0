"""The `Transport` of both Mooncake and NIXL. `registry.py` starts it with one of the two libraries."""

from collections.abc import Callable

from msgspec.structs import replace
from torch import Tensor

from ....common.errors import SetupError
from ....common.net.address import ANY_PORT
from ...protocol import Endpoint
from ..interface import Channel, TransportOptions
from ..listener import KvListener
from . import ports
from .base import TransferEngine
from .channel import RdmaChannel
from .data_path import DataPath
from .writer import RdmaWriter, serve_liveness


class RdmaTransport:
    """Starts a transfer engine, checks the ports that it opens, and creates a channel for each peer.

    The whole pool stays registered for the life of the process, because NIXL crashes a receiver that is
    written to after it has deregistered memory. So this transport cannot revoke a ticket.
    """

    def __init__(
        self, start: Callable[[], TransferEngine], pool: Tensor, options: TransportOptions, path: DataPath
    ) -> None:
        self.path: str = path.kind
        self.endpoint = Endpoint(pool.nbytes)
        self._pool = pool
        self._options, self._ip, self._timeout_s = options, path.ip, options.stall_timeout_s
        before = ports.listening_ports()
        self._engine = start()
        opened = ports.listening_ports() - before
        ports.reset_on_close(opened)
        self.ports = tuple(sorted(opened))
        allowed = options.ports
        if allowed != ANY_PORT and not all(allowed.first <= port <= allowed.last for port in self.ports):
            raise SetupError(f"the transfer engine opened ports {self.ports}, but {ports.FLAG} is {allowed}")
        if options.receives:
            self.accept_writes()

    def accept_writes(self) -> None:
        """Starts the `KvListener`. The library itself already works in both directions."""
        if self.endpoint.address is None:
            metadata = replace(self._engine.metadata, ports=self.ports)
            listener = KvListener(self._options, lambda sock: serve_liveness(sock, metadata))
            ports.reset_on_close({listener.port})
            self.endpoint = listener.endpoint(self._pool.nbytes, self._ip)
            self.ports = tuple(sorted((*self.ports, listener.port)))

    def open(self, endpoint: Endpoint) -> Channel:
        writer = RdmaWriter(self._engine, endpoint, self._timeout_s)
        return RdmaChannel(writer, (self._pool.nbytes, endpoint.pool_bytes), self._timeout_s)

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        """Does nothing, because the whole pool is registered."""

    def revoke(self, ticket: int) -> bool:
        return False
