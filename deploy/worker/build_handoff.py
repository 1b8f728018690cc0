"""Wires one rank's part of the KV hand-off: the exporter, the importer, and the commands between ranks.

The clock, the sockets and the transport are arguments. `handoff_io.py` supplies the real ones, and
`deploy/simulator` supplies simulated ones.
"""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ...common.net.reactor import Reactor
from ...common.protocol.engine import Export, Import, WorkerRole
from ...common.protocol.worker_info import WorkerInfo
from ...decode.importer import Importer
from ...decode.peer import LocalWorker
from ...engine.handoff_accounting import HandoffAccounting
from ...engine.scheduler.scheduler import Scheduler
from ...prefill.exporter import Exporter
from ...prefill.peers import DecodePeers
from ...transfer.bootstrap import Route
from ...transfer.control import ControlClient, ControlServer
from ...transfer.protocol import Identity, Target, Witness
from ...transfer.rank_agent import TOPIC, Command, RankAgent
from ...transfer.rank_coordinator import RankCoordinator
from ...transfer.transports.interface import Transport

_ACCEPT_WRITES_TOPIC = b"accept writes"

OnConnectorAdded = Callable[[SetupError | None], None]


class HandoffSockets(Protocol):
    """The listening and dialling sockets of one rank's hand-off, apart from the KV transport.

    `HandoffIo` implements it with real ports, and the simulator's `Node` without any.
    """

    witness: Witness  # the liveness endpoint, where peers check that this process is still running
    control_port: int
    bootstrap_port: int | None  # None until the worker has been a prefill worker

    def create_control_client(self, reactor: Reactor) -> ControlClient: ...

    def open_control_server(self) -> ControlServer:
        """Binds the ports of a prefill worker unless they are bound. Raises `SetupError` if it cannot."""

    def serve_route(self, route: Route) -> None:
        """Starts the bootstrap server, which gives this route to decode workers."""


class _AcceptWritesReply(Struct, frozen=True):
    """A rank's reply when rank 0 tells it to let peers write into its KV cache."""

    rank: int
    target: Target
    error: str | None


class Handoff:
    """Builds the KV connector of the worker's initial role, and later the other one if the role is switched.

    All ranks construct it together, because they exchange their transport endpoints. Rank 0 then calls
    `start_leader`, and the others call `start_follower`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        identity: Identity,
        agent: RankAgent,
        transport: Transport,
        sockets: HandoffSockets,
        reactor: Reactor,
        clock: Callable[[], float],
    ) -> None:
        assert settings.disaggregation_mode != "null"
        self.initial_role: WorkerRole = settings.disaggregation_mode
        self.connectors: dict[type, Exporter | Importer] = {}  # by the kind of hand-off that each takes
        self._settings, self._identity, self._agent, self._ranks = settings, identity, agent, agent.ranks
        self._transport, self._sockets, self._reactor, self._clock = transport, sockets, reactor, clock
        self._targets = self._ranks.gather(Target(transport.endpoint, sockets.witness), Target)
        self._paths = self._ranks.gather(transport.path, str)
        self._replies: list[_AcceptWritesReply] = []
        self._awaiting_importer: list[OnConnectorAdded] = []

    def start_follower(self) -> None:
        """Makes this rank carry out rank 0's commands."""
        ranks, topic = self._ranks, _ACCEPT_WRITES_TOPIC
        ranks.listen(self._reactor, TOPIC, Command, self._agent.execute)
        ranks.listen(self._reactor, topic, None, lambda _: ranks.send(topic, self._accept_writes()))

    def start_leader(self, scheduler: Scheduler, vocab_size: int) -> None:
        """Builds the connector of the initial role, on rank 0."""
        self._scheduler, self._vocab_size = scheduler, vocab_size
        self._accounting = HandoffAccounting(scheduler, self._clock, self._settings.disaggregation_timeout)
        self._coordinator = RankCoordinator(self._agent, self._reactor)
        self._control_client = self._sockets.create_control_client(self._reactor)
        self._ranks.listen(self._reactor, _ACCEPT_WRITES_TOPIC, _AcceptWritesReply, self._on_reply)
        if self.initial_role == "decode":
            self._start_importer(self._targets)
        else:
            self._start_exporter()

    def add_connector(self, role: WorkerRole, done: OnConnectorAdded) -> None:
        """Builds the connector that `role` needs unless it exists, and then calls `done`.

        An importer is built only after every rank has replied that it accepts writes.
        """
        if (Export if role == "prefill" else Import) in self.connectors:
            done(None)
        elif role == "prefill":
            try:
                self._start_exporter()
            except SetupError as error:
                done(error)
            else:
                done(None)
        else:
            self._awaiting_importer.append(done)
            if len(self._awaiting_importer) == 1:
                self._ranks.send(_ACCEPT_WRITES_TOPIC, None)
                self._on_reply(self._accept_writes())

    def ports(self) -> dict[str, int | None]:
        """Returns the ports that are bound now, under their names in `/server_info`."""
        return {
            "disaggregation_bootstrap_port": self._sockets.bootstrap_port,
            "disaggregation_control_port": self._sockets.control_port,
            "disaggregation_transfer_port": next(iter(self._transport.ports), None),
        }

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        """Adds the role, the transport and the ports to `info`. It must follow `start_leader`."""
        return replace(
            info,
            role=self.initial_role,
            disaggregation_transfer_backend=self._identity.backend,
            disaggregation_transfer_path=",".join(sorted(set(self._paths))),
            **self.ports(),
        )

    def _start_exporter(self) -> None:
        settings, sockets, clock = self._settings, self._sockets, self._clock
        timeout_s, checksum = settings.disaggregation_timeout, settings.disaggregation_enable_kv_checksum
        control = sockets.open_control_server()
        peers = DecodePeers(
            self._identity, self._coordinator, self._control_client, control.send, clock, timeout_s
        )
        exporter = Exporter(
            self._scheduler, self._accounting, self._coordinator, peers, clock, timeout_s, checksum
        )
        control.listen(self._reactor, exporter.receive)
        own, *others = (target.witness for target in self._targets)
        route = Route(own.boot_id, self._identity, own.address.host, sockets.control_port, witnesses=others)
        sockets.serve_route(route)
        self.connectors[Export] = exporter

    def _start_importer(self, targets: list[Target]) -> None:
        settings = self._settings
        timeout_s, checksum = settings.disaggregation_timeout, settings.disaggregation_enable_kv_checksum
        local = LocalWorker(
            self._identity, targets, self._coordinator.stages, self._control_client, self._clock
        )
        self.connectors[Import] = Importer(
            self._scheduler, self._accounting, self._coordinator, local, self._vocab_size, timeout_s, checksum
        )

    def _accept_writes(self) -> _AcceptWritesReply:
        rank, problem = self._ranks.rank, None
        try:
            self._transport.accept_writes()
        except SetupError as error:
            problem = f"rank {rank}: {error}" if self._ranks.size > 1 else str(error)
        return _AcceptWritesReply(rank, Target(self._transport.endpoint, self._sockets.witness), problem)

    def _on_reply(self, reply: _AcceptWritesReply) -> None:
        self._replies.append(reply)
        if len(self._replies) < self._ranks.size:
            return
        replies, awaiting = sorted(self._replies, key=lambda each: each.rank), self._awaiting_importer
        self._replies, self._awaiting_importer = [], []
        error = next((SetupError(each.error) for each in replies if each.error), None)
        if error is None:
            self._start_importer([each.target for each in replies])
        for done in awaiting:
            done(error)
