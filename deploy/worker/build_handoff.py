"""Puts one rank's part of the hand-off together: its ports before the model loads, and the rest after."""

import socket
import time
from contextlib import ExitStack, suppress

from msgspec import Struct
from msgspec.structs import replace

from ...common.auth.cluster_key import Trust
from ...common.config.api import DEFAULT_BOOTSTRAP_PORT
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ...common.net import zmq_sockets
from ...common.net.address import ANY_PORT, Address, PortRange, bare_host, is_loopback, is_wildcard, listen
from ...common.net.reactor import Reactor
from ...common.protocol.engine import Export, Import, WorkerRole
from ...common.protocol.worker_info import WorkerInfo
from ...decode.importer import Importer
from ...decode.peer import LocalWorker
from ...engine.handoff_accounting import HandoffAccounting
from ...engine.loader.load import LoadedRank
from ...engine.scheduler.scheduler import Scheduler
from ...prefill.exporter import Exporter
from ...prefill.peers import DecodePeers
from ...transfer.bootstrap import Route, serve_bootstrap, serve_witness
from ...transfer.checksum import Checksums
from ...transfer.control import ControlClient, ControlServer
from ...transfer.protocol import PROTOCOL_VERSIONS, Identity, Target, Witness
from ...transfer.rank_agent import TOPIC, Command, RankAgent
from ...transfer.rank_coordinator import RankCoordinator
from ...transfer.reshard import PoolShape
from ...transfer.transports.availability import default_backend
from ...transfer.transports.interface import TransportOptions
from ...transfer.transports.registry import check_backend, start_transport
from .role_switch import Added

_CONTROL_FLAG = "--disaggregation-control-port"
_ACCEPT = b"accept writes"


class _Accepting(Struct, frozen=True):
    """A rank's answer when it is told to accept writes."""

    rank: int
    target: Target
    error: str | None


class Handoff:
    """The exporter, on rank 0, has a bootstrap server and a control socket. Every rank has a witness."""

    def __init__(
        self, settings: WorkerSettings, ranks: Ranks, trust: Trust, boot_id: str, on_gpu: bool
    ) -> None:
        assert settings.disaggregation_mode != "null"
        self.first_role: WorkerRole = settings.disaggregation_mode
        self.sides: dict[type, Exporter | Importer] = {}
        self._settings, self._ranks, self._trust, self._boot_id = settings, ranks, trust, boot_id
        self._backend = settings.disaggregation_transfer_backend or default_backend()
        ranks.agree({"the transfer backend": self._backend})
        self._options = TransportOptions(
            receives=self.first_role == "decode",
            name=boot_id,
            host=bare_host(settings.host),
            advertised_host=_advertised_host(settings, ranks),
            ports=settings.disaggregation_transfer_port,
            stall_timeout_s=settings.disaggregation_timeout,
            ib_device=settings.disaggregation_ib_device,
            require_rdma=settings.require_rdma,
        )
        check_backend(self._backend, on_gpu, self._options)
        self._bootstrap_port: int | None = None
        self._answers: list[_Accepting] = []
        self._awaiting_importer: list[Added] = []
        if ranks.rank == 0 and not self._options.receives:
            witness_port = self._bind_for_exports()  # a bootstrap server is a witness too
        else:
            listener = listen(self._options.host, settings.disaggregation_control_port, _CONTROL_FLAG)
            witness_port = self._control_port = listener.getsockname()[1]
            serve_witness(listener, boot_id)
        self._witness = Witness(Address(self._options.advertised_host, witness_port), boot_id)

    def follow(self, loaded: LoadedRank, reactor: Reactor) -> None:
        ranks, shard = self._ranks, self._start_shard(loaded, reactor)
        ranks.listen(reactor, TOPIC, Command, shard.execute)
        ranks.listen(reactor, _ACCEPT, None, lambda _: ranks.send(_ACCEPT, self._accept_writes()))

    def lead(self, loaded: LoadedRank, scheduler: Scheduler, reactor: Reactor) -> None:
        self._scheduler, self._reactor, self._vocab_size = scheduler, reactor, loaded.source.config.vocab_size
        self._shards = RankCoordinator(self._start_shard(loaded, reactor), reactor)
        self._identity = Identity(PROTOCOL_VERSIONS, self._backend, loaded.fingerprint)
        self._accounting = HandoffAccounting(scheduler, time.monotonic, self._settings.disaggregation_timeout)
        self._dialer = ControlClient(self._boot_id, reactor, self._trust, self._settings.allowed_peers)
        self._ranks.listen(reactor, _ACCEPT, _Accepting, self._take_answer)
        if self._options.receives:
            self._start_importer(self._targets)
        else:
            self._start_exporter()

    def add_side(self, role: WorkerRole, done: Added) -> None:
        """`done` waits for the other ranks, if any."""
        if (Export if role == "prefill" else Import) in self.sides:
            done(None)
        elif role == "prefill":
            try:
                self._bind_for_exports()
            except SetupError as error:
                done(error)
            else:
                self._start_exporter()
                done(None)
        else:
            self._awaiting_importer.append(done)
            if len(self._awaiting_importer) == 1:
                self._ranks.send(_ACCEPT, None)
                self._take_answer(self._accept_writes())

    def ports(self) -> dict[str, int | None]:
        return {
            "disaggregation_bootstrap_port": self._bootstrap_port,
            "disaggregation_control_port": self._control_port,
            "disaggregation_transfer_port": next(iter(self._transport.ports), None),
        }

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        """Follows `lead`."""
        return replace(
            info,
            role=self.first_role,
            disaggregation_transfer_backend=self._backend,
            disaggregation_transfer_path=",".join(sorted(set(self._paths))),
            **self.ports(),
        )

    def _start_shard(self, loaded: LoadedRank, reactor: Reactor) -> RankAgent:
        ranks, layout, stages = self._ranks, loaded.fingerprint.layout, loaded.place.stages
        transport = self._transport = start_transport(self._backend, loaded.kv, self._options)
        self._targets = ranks.gather(Target(transport.endpoint, self._witness), Target)
        self._paths = ranks.gather(transport.path, str)
        shape = PoolShape.of(layout, loaded.place)
        checksums = Checksums(loaded.kv, shape, reactor.post)
        return RankAgent(layout, ranks, stages, transport, checksums, reactor.post)

    def _bind_for_exports(self) -> int:
        """Both ports or neither. Returns the bootstrap server's."""
        settings, host = self._settings, self._options.host
        with ExitStack() as on_failure:
            listener = _listen_for_bootstrap(host, settings.disaggregation_bootstrap_port)
            self._listener = on_failure.enter_context(listener)
            self._control_socket, self._control_port = zmq_sockets.bind_router(
                host, settings.disaggregation_control_port, _CONTROL_FLAG, self._trust
            )
            on_failure.pop_all()
        self._bootstrap_port = int(listener.getsockname()[1])
        return self._bootstrap_port

    def _start_exporter(self) -> None:
        timeout_s, clock = self._settings.disaggregation_timeout, time.monotonic
        checksum = self._settings.disaggregation_enable_kv_checksum
        control = ControlServer(self._control_socket, self._boot_id)
        peers = DecodePeers(self._identity, self._shards, self._dialer, control.send, clock, timeout_s)
        exporter = Exporter(
            self._scheduler, self._accounting, self._shards, peers, clock, timeout_s, checksum
        )
        control.listen(self._reactor, exporter.receive)
        host, witnesses = self._options.advertised_host, [target.witness for target in self._targets[1:]]
        route = Route(self._boot_id, self._identity, host, self._control_port, witnesses=witnesses)
        serve_bootstrap(self._listener, route, self._trust)
        self.sides[Export] = exporter

    def _accept_writes(self) -> _Accepting:
        problem = None
        try:
            self._transport.accept_writes()
        except SetupError as error:
            problem = f"rank {self._ranks.rank}: {error}" if self._ranks.size > 1 else str(error)
        return _Accepting(self._ranks.rank, Target(self._transport.endpoint, self._witness), problem)

    def _take_answer(self, answer: _Accepting) -> None:
        self._answers.append(answer)
        if len(self._answers) < self._ranks.size:
            return
        answers, awaiting = sorted(self._answers, key=lambda each: each.rank), self._awaiting_importer
        self._answers, self._awaiting_importer = [], []
        error = next((SetupError(each.error) for each in answers if each.error), None)
        if error is None:
            self._start_importer([each.target for each in answers])
        for done in awaiting:
            done(error)

    def _start_importer(self, targets: list[Target]) -> None:
        settings = self._settings
        local = LocalWorker(self._identity, targets, self._shards.stages, self._dialer, time.monotonic)
        timeout_s, checksum = settings.disaggregation_timeout, settings.disaggregation_enable_kv_checksum
        self.sides[Import] = Importer(
            self._scheduler, self._accounting, self._shards, local, self._vocab_size, timeout_s, checksum
        )


def _advertised_host(settings: WorkerSettings, ranks: Ranks) -> str:
    """A peer replaces a wildcard by the address of host 0, which is wrong for any other host."""
    host = bare_host(settings.advertise_host or settings.host)
    if settings.engine.node_rank == 0:
        return host
    if is_wildcard(host):
        return ranks.host
    if not is_loopback(ranks.host) and settings.advertise_host is None and is_loopback(host):
        raise SetupError(f"peers cannot reach this host's ranks at --host {host}; use --host {ranks.host}")
    return host


def _listen_for_bootstrap(host: str, ports: PortRange | None) -> socket.socket:
    flag = "--disaggregation-bootstrap-port"
    if ports is None:
        with suppress(SetupError):
            return listen(host, PortRange(DEFAULT_BOOTSTRAP_PORT, DEFAULT_BOOTSTRAP_PORT), flag)
    return listen(host, ports or ANY_PORT, flag)
