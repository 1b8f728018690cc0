"""The real sockets and KV transport behind one rank's hand-off.

`start_rank.py` creates a `HandoffIo` before the model loads, which binds the ports. It calls `build_handoff`
afterwards, because the transport needs the KV cache tensor.
"""

import socket
import time
from contextlib import ExitStack, suppress

from ...common.auth.cluster_key import ClusterKeys
from ...common.config.api import DEFAULT_BOOTSTRAP_PORT
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ...common.net import zmq_sockets
from ...common.net.address import ANY_PORT, Address, PortRange, bare_host, is_loopback, is_wildcard, listen
from ...common.net.reactor import Reactor
from ...engine.loader.load import LoadedRank
from ...transfer.bootstrap import Route, serve_bootstrap, serve_liveness_endpoint
from ...transfer.checksum import Checksums
from ...transfer.control import ControlClient, ControlServer
from ...transfer.protocol import PROTOCOL_VERSIONS, Identity, Witness
from ...transfer.rank_agent import RankAgent
from ...transfer.transports.availability import default_backend
from ...transfer.transports.interface import TransportOptions
from ...transfer.transports.registry import check_backend, start_transport
from .build_handoff import Handoff

_CONTROL_FLAG = "--disaggregation-control-port"


class HandoffIo:
    """Implements `HandoffSockets` with real ports.

    Rank 0 of a prefill worker binds a bootstrap server and a control socket. Every other rank binds a
    liveness endpoint (a `Witness` on the wire), which only serves the boot id, so that peers can tell when
    the process has ended.
    """

    def __init__(
        self, settings: WorkerSettings, ranks: Ranks, cluster_keys: ClusterKeys, boot_id: str, on_gpu: bool
    ) -> None:
        self._settings, self._ranks, self._cluster_keys, self._boot_id = (
            settings,
            ranks,
            cluster_keys,
            boot_id,
        )
        self._backend = settings.disaggregation_transfer_backend or default_backend()
        ranks.worker.agree({"the transfer backend": self._backend})
        self._options = TransportOptions(
            receives=settings.disaggregation_mode == "decode",
            name=boot_id,
            host=bare_host(settings.host),
            advertised_host=advertised_host(settings, ranks),
            ports=settings.disaggregation_transfer_port,
            stall_timeout_s=settings.disaggregation_timeout,
            ib_device=settings.disaggregation_ib_device,
            require_rdma=settings.require_rdma,
        )
        check_backend(self._backend, on_gpu, self._options)
        self.bootstrap_port: int | None = None
        if ranks.rank == 0 and not self._options.receives:
            liveness_port = self._bind_prefill_ports()  # The bootstrap server also serves the boot id.
        else:
            listener = listen(self._options.host, settings.disaggregation_control_port, _CONTROL_FLAG)
            liveness_port = self.control_port = listener.getsockname()[1]
            serve_liveness_endpoint(listener, boot_id)
        self.witness = Witness(Address(self._options.advertised_host, liveness_port), boot_id)

    def build_handoff(self, loaded: LoadedRank, reactor: Reactor) -> Handoff:
        """Starts the transport over the loaded KV cache. All ranks must call this together."""
        layout = loaded.fingerprint.layout
        transport = start_transport(self._backend, loaded.kv, self._options)
        checksums = Checksums(loaded.kv, reactor.post)
        agent = RankAgent(layout, self._ranks, loaded.place.stages, transport, checksums, reactor.post)
        identity = Identity(PROTOCOL_VERSIONS, self._backend, loaded.fingerprint)
        return Handoff(self._settings, identity, agent, transport, self, reactor, time.monotonic)

    def create_control_client(self, reactor: Reactor) -> ControlClient:
        return ControlClient(self._boot_id, reactor, self._cluster_keys, self._settings.allowed_peers)

    def open_control_server(self) -> ControlServer:
        if self.bootstrap_port is None:  # The worker started as a decode worker.
            self._bind_prefill_ports()
        return ControlServer(self._control_socket, self._boot_id)

    def serve_route(self, route: Route) -> None:
        serve_bootstrap(self._bootstrap_listener, route, self._cluster_keys)

    def _bind_prefill_ports(self) -> int:
        """Binds both the bootstrap port and the control port, or neither. Returns the bootstrap port."""
        settings, host = self._settings, self._options.host
        with ExitStack() as on_failure:
            listener = _listen_for_bootstrap(host, settings.disaggregation_bootstrap_port)
            self._bootstrap_listener = on_failure.enter_context(listener)
            self._control_socket, self.control_port = zmq_sockets.bind_router(
                host, settings.disaggregation_control_port, _CONTROL_FLAG, self._cluster_keys
            )
            on_failure.pop_all()
        self.bootstrap_port = int(listener.getsockname()[1])
        return self.bootstrap_port


def advertised_host(settings: WorkerSettings, ranks: Ranks) -> str:
    """Returns the host that peers dial to reach this rank.

    A peer replaces a wildcard by the address of node 0, so any other node must advertise its own address.
    """
    host = bare_host(settings.advertise_host or settings.host)
    if settings.engine.node_rank == 0:
        return host
    if is_wildcard(host):
        return ranks.host
    if not is_loopback(ranks.host) and settings.advertise_host is None and is_loopback(host):
        raise SetupError(f"peers cannot reach this host's ranks at --host {host}; use --host {ranks.host}")
    return host


def _listen_for_bootstrap(host: str, ports: PortRange | None) -> socket.socket:
    """Binds the bootstrap port. Without `ports`, it tries the default port and then any free one."""
    flag = "--disaggregation-bootstrap-port"
    if ports is None:
        with suppress(SetupError):
            return listen(host, PortRange(DEFAULT_BOOTSTRAP_PORT, DEFAULT_BOOTSTRAP_PORT), flag)
    return listen(host, ports or ANY_PORT, flag)
