"""Connects the real `EngineClient` to a simulated worker, in place of ZMQ over TCP."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...common.auth.cluster_key import Credentials
from ...common.engine_client import EngineClient
from ...common.net.address import Address
from ...common.protocol.engine import (
    PING_INTERVAL_S,
    FromEngine,
    ToEngine,
    decode_from_engine,
    decode_to_engine,
    encode,
)
from .timeline import Call, Pipe, Process, do_nothing, suspend
from .worker import SimulatedWorker


class TokenLink:
    """One connection from a router to one run of a worker. Messages arrive in order in each direction."""

    def __init__(
        self, router: Process, client: "SimulatedClient", worker: SimulatedWorker, name: str
    ) -> None:
        self.router = router
        self.client = client
        self.worker = worker
        self.name = name.encode()
        self._to_worker, self._to_router = Pipe(worker.world, worker), Pipe(worker.world, router)
        worker.socket.clients[self.name] = self.reply

    def send(self, message: ToEngine) -> None:
        decoded = decode_to_engine(encode(message))
        self._carry(self._to_worker, partial(self.worker.on_client_message, self.name, decoded))

    def reply(self, message: FromEngine) -> None:
        decoded = decode_from_engine(encode(message))
        self._carry(self._to_router, partial(self.client.on_link_message, self, decoded))

    def close(self) -> None:
        self._to_worker.send(self._delay_s(), self._disconnect)

    def _disconnect(self) -> None:
        self.worker.socket.clients.pop(self.name, None)

    def _carry(self, pipe: Pipe, deliver: Call) -> None:
        pipe.send(self._delay_s(), deliver)

    def _delay_s(self) -> float:
        return self.worker.world.message_delay_s()


class SimulatedClient(EngineClient):
    """An `EngineClient` whose socket is a `TokenLink`. The real code handles every message and heartbeat."""

    def __init__(self, connect: Callable[["SimulatedClient", Address], TokenLink], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.link: TokenLink | None = None  # None between connections
        self._connect = connect
        self._resume_run = do_nothing

    async def run(self, address: Address, boot_id: str, credentials: Credentials | None) -> None:
        self._reset_connection(boot_id)
        self.link = self._connect(self, address)
        self._keep_pinging(self.link)
        await suspend(partial(setattr, self, "_resume_run"))

    def send(self, message: ToEngine) -> None:
        if self.link:
            self.link.send(message)

    def on_link_message(self, link: TokenLink, message: FromEngine) -> None:
        if link is self.link:
            self._on_message(message)

    def _keep_pinging(self, link: TokenLink) -> None:
        if link is self.link and self._heartbeat():
            link.router.later(PING_INTERVAL_S, partial(self._keep_pinging, link))

    def _disconnect(self, problem: str) -> None:
        if self.link and not self._lost.is_set():
            super()._disconnect(problem)
            self.link.close()
            self.link = None
            self._resume_run()
