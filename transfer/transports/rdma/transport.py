"""What the mooncake and nixl transports share: a gate, channels, and the ports that the library opened."""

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
from .writer import RdmaWriter, serve_contact


class RdmaTransport:
    """The whole pool stays registered: NIXL crashes a receiver that is written after it has deregistered."""

    def __init__(
        self, start: Callable[[], TransferEngine], pool: Tensor, options: TransportOptions, route: DataPath
    ) -> None:
        self.path: str = route.path
        self.endpoint = Endpoint(pool.nbytes)
        self._pool = pool
        self._options, self._ip, self._timeout_s = options, route.ip, options.stall_timeout_s
        before = ports.listening()
        self._library = start()
        opened = ports.listening() - before
        ports.ease_restart(opened)
        self.ports = tuple(sorted(opened))
        allowed = options.ports
        if allowed != ANY_PORT and not all(allowed.first <= port <= allowed.last for port in self.ports):
            raise SetupError(f"the library took the ports {self.ports}, although {ports.FLAG} is {allowed}")
        if options.receives:
            self.accept_writes()

    def accept_writes(self) -> None:
        """The library is the same for both directions, so only the gate is new."""
        if self.endpoint.address is None:
            card = replace(self._library.card, ports=self.ports)
            gate = KvListener(self._options, lambda sock: serve_contact(sock, card))
            ports.ease_restart({gate.port})
            self.endpoint = gate.endpoint(self._pool.nbytes, self._ip)
            self.ports = tuple(sorted((*self.ports, gate.port)))

    def open(self, endpoint: Endpoint) -> Channel:
        writer = RdmaWriter(self._library, endpoint, self._timeout_s)
        return RdmaChannel(writer, (self._pool.nbytes, endpoint.pool_bytes), self._timeout_s)

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None:
        """The whole pool is open already."""

    def revoke(self, ticket: int) -> bool:
        return False
