"""Puts one rank's part of the hand-off together: its ports before the model loads, and the rest after."""

import socket
import time
from contextlib import suppress

from msgspec.structs import replace

from ..common import sockets
from ..common.address import ANY_PORT, Address, PortRange, bare_host, is_loopback, is_wildcard, listen
from ..common.api_options import DEFAULT_BOOTSTRAP_PORT
from ..common.errors import SetupError
from ..common.messages import Export, Import, WorkerInfo
from ..common.ranks import Ranks
from ..common.reactor import Reactor
from ..common.settings import WorkerSettings
from ..common.trust import Trust
from ..decode.importer import Importer
from ..decode.link import Local
from ..engine.loading import LoadedRank
from ..engine.loop import Side
from ..engine.scheduler import Scheduler
from ..prefill.exporter import Exporter
from ..prefill.peers import Peers
from ..transfer.bootstrap import Route, serve_bootstrap, serve_witness
from ..transfer.checksum import Checksums
from ..transfer.control import ControlServer, Dialer
from ..transfer.messages import PROTOCOL_VERSIONS, Identity, Target, Witness
from ..transfer.ranges import PoolShape
from ..transfer.shard import TOPIC, Command, Shard
from ..transfer.shards import Shards
from ..transfer.transports.choice import check_backend, default_backend, start_transport
from ..transfer.transports.interface import Options

_CONTROL_FLAG = "--disaggregation-control-port"


class Handoff:
    """Prefill's rank 0 has the bootstrap server and the control socket. Every other rank has a witness."""

    def __init__(
        self, settings: WorkerSettings, ranks: Ranks, trust: Trust, boot_id: str, on_gpu: bool
    ) -> None:
        self._settings, self._ranks, self._trust, self._boot_id = settings, ranks, trust, boot_id
        self._backend = settings.disaggregation_transfer_backend or default_backend()
        ranks.agree({"the transfer backend": self._backend})
        host, ports = bare_host(settings.host), settings.disaggregation_control_port
        self._options = Options(
            receives=settings.disaggregation_mode == "decode",
            name=boot_id,
            host=host,
            advertised_host=_advertised_host(settings, ranks),
            ports=settings.disaggregation_transfer_port,
            stall_timeout_s=settings.disaggregation_timeout,
            ib_device=settings.disaggregation_ib_device,
            require_rdma=settings.require_rdma,
        )
        check_backend(self._backend, on_gpu, self._options)
        self._bootstrap_port: int | None = None
        if ranks.rank == 0 and not self._options.receives:
            self._listener = _listen_for_bootstrap(host, settings.disaggregation_bootstrap_port)
            self._bootstrap_port = self._listener.getsockname()[1]
            self._control_socket, self._control_port = sockets.bind_router(host, ports, _CONTROL_FLAG, trust)
        else:
            listener = listen(host, ports, _CONTROL_FLAG)
            self._control_port = listener.getsockname()[1]
            serve_witness(listener, boot_id)

    def follow(self, loaded: LoadedRank, reactor: Reactor) -> None:
        shard = self._start_shard(loaded, reactor)
        self._ranks.listen(reactor, TOPIC, Command, shard.execute)

    def lead(self, loaded: LoadedRank, scheduler: Scheduler, reactor: Reactor) -> dict[type, Side]:
        settings, clock = self._settings, time.monotonic
        timeout_s, checksum = settings.disaggregation_timeout, settings.disaggregation_enable_kv_checksum
        shards = Shards(self._start_shard(loaded, reactor), reactor)
        identity = Identity(PROTOCOL_VERSIONS, self._backend, loaded.fingerprint)
        dialer = Dialer(self._boot_id, reactor, self._trust, settings.allowed_peers)
        if self._options.receives:
            local, vocab_size = Local(identity, self._targets, dialer, clock), loaded.source.config.vocab_size
            return {Import: Importer(scheduler, shards, local, vocab_size, timeout_s, checksum)}
        control = ControlServer(self._control_socket, self._boot_id)
        peers = Peers(identity, shards, dialer, control.send, clock, timeout_s)
        exporter = Exporter(scheduler, shards, peers, clock, timeout_s, checksum)
        control.listen(reactor, exporter.receive)
        witnesses = [target.witness for target in self._targets[1:]]
        route = Route(
            self._boot_id, identity, self._options.advertised_host, self._control_port, witnesses=witnesses
        )
        serve_bootstrap(self._listener, route, self._trust)
        return {Export: exporter}

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        """Follows `lead`."""
        return replace(
            info,
            disaggregation_transfer_backend=self._backend,
            disaggregation_transfer_path=",".join(sorted(set(self._paths))),
            disaggregation_bootstrap_port=self._bootstrap_port,
            disaggregation_control_port=self._control_port,
            disaggregation_transfer_port=next(iter(self._transport_ports), None),
        )

    def _start_shard(self, loaded: LoadedRank, reactor: Reactor) -> Shard:
        ranks, layout = self._ranks, loaded.fingerprint.layout
        transport = start_transport(self._backend, loaded.kv, self._options)
        witness = Witness(Address(self._options.advertised_host, self._control_port), self._boot_id)
        self._targets = ranks.gather(Target(transport.endpoint, witness), Target)
        self._transport_ports = transport.ports
        self._paths = ranks.gather(transport.path, str)
        checksums = Checksums(loaded.kv, PoolShape.of(layout, ranks.rank, ranks.size), reactor.post)
        return Shard(layout, ranks, transport, checksums, reactor.post)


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
