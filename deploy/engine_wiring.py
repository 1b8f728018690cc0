"""Puts an engine process together. This is the only place that reads a worker's role."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from .. import __version__
from ..common import sockets
from ..common.address import ANY_PORT, PortRange, bare_host, listen
from ..common.errors import SetupError
from ..common.messages import Export, Import, WorkerInfo, new_boot_id
from ..common.reactor import Reactor
from ..common.settings import DEFAULT_BOOTSTRAP_PORT, WorkerSettings, flag_of
from ..common.trust import Trust
from ..decode.importer import Importer
from ..decode.link import Local
from ..engine.loading import LoadedEngine, choose_device, load_engine
from ..engine.loop import EngineLoop, Side
from ..engine.token_socket import TokenSocket
from ..prefill.exporter import Exporter
from ..prefill.peers import Peers
from ..transfer.bootstrap import Route, serve_bootstrap
from ..transfer.control import ControlServer, Dialer
from ..transfer.messages import PROTOCOL_VERSIONS, Identity
from ..transfer.transports.choice import check_backend, default_backend, start_transport
from ..transfer.transports.interface import Options, Transport
from .cores import usable_cores

log = logging.getLogger(__name__)


class _Ports:
    """Everything is bound before the model loads, so that a taken port fails at once."""

    def __init__(self, settings: WorkerSettings, trust: Trust) -> None:
        host = bare_host(settings.host)
        self.token_socket, self.token = sockets.bind_router(host, settings.token_port, "--token-port", trust)
        self.bootstrap = self.control = None
        if settings.disaggregation_mode == "prefill":
            self.bootstrap_listener = _listen_for_bootstrap(host, settings.disaggregation_bootstrap_port)
            self.bootstrap = self.bootstrap_listener.getsockname()[1]
            self.control_socket, self.control = sockets.bind_router(
                host, settings.disaggregation_control_port, "--disaggregation-control-port", trust
            )


def _listen_for_bootstrap(host: str, ports: PortRange | None) -> socket.socket:
    flag = "--disaggregation-bootstrap-port"
    if ports is None:
        with suppress(SetupError):
            return listen(host, PortRange(DEFAULT_BOOTSTRAP_PORT, DEFAULT_BOOTSTRAP_PORT), flag)
    return listen(host, ports or ANY_PORT, flag)


def assemble(
    settings: WorkerSettings, trust: Trust, progress: Callable[[str], None]
) -> tuple[EngineLoop, WorkerInfo]:
    role, boot_id, reactor = settings.disaggregation_mode, new_boot_id(), Reactor()
    backend = None if role == "null" else settings.disaggregation_transfer_backend or default_backend()
    options = Options(
        receives=role == "decode",
        name=boot_id,
        host=bare_host(settings.host),
        advertised_host=bare_host(settings.advertise_host or settings.host),
        ports=settings.disaggregation_transfer_port,
        stall_timeout_s=settings.disaggregation_timeout,
        ib_device=settings.disaggregation_ib_device,
        require_rdma=settings.require_rdma,
    )
    if backend is not None:
        check_backend(backend, choose_device(settings.engine).type == "cuda", options)
    ports = _Ports(settings, trust)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twostroke" / "weight-digests"
    threads = settings.engine.cpu_threads or min(torch.get_num_threads(), usable_cores())
    settings = replace(settings, engine=replace(settings.engine, cpu_threads=threads))
    loaded = load_engine(settings.engine, cache, reactor.wake, progress)
    transport = None if backend is None else start_transport(backend, loaded.kv, options)
    info = _describe(settings, loaded, ports, backend, transport, boot_id)
    _warn_of_unused_flags(settings, info)
    sides: dict[type, Side] = {}
    if backend is not None and transport is not None:
        identity = Identity(PROTOCOL_VERSIONS, backend, loaded.fingerprint)
        if role == "prefill":
            sides[Export] = _sending_side(settings, loaded, ports, transport, info, identity, reactor, trust)
        else:
            sides[Import] = _receiving_side(settings, loaded, transport, info, identity, reactor, trust)
    token_socket = TokenSocket(ports.token_socket)
    loop = EngineLoop(
        loaded.engine, sides, token_socket, reactor, time.monotonic, settings, boot_id, info.vocab_size
    )
    return loop, info


def _warn_of_unused_flags(settings: WorkerSettings, info: WorkerInfo) -> None:
    """They cannot change a result, and it is common to give both roles one command line."""
    for kind in ("transfer_backend", "bootstrap_port", "control_port", "transfer_port"):
        name = f"disaggregation_{kind}"
        if getattr(settings, name) not in (None, ANY_PORT) and getattr(info, name) is None:
            log.warning("%s has no use in this worker's role or with its transport", flag_of(name))


def _sending_side(
    settings: WorkerSettings,
    loaded: LoadedEngine,
    ports: _Ports,
    transport: Transport,
    info: WorkerInfo,
    identity: Identity,
    reactor: Reactor,
    trust: Trust,
) -> Exporter:
    assert ports.control is not None
    timeout_s = settings.disaggregation_timeout
    control = ControlServer(ports.control_socket, info.boot_id)
    peers = Peers(identity, transport.open, control.send, time.monotonic, timeout_s)
    layout = loaded.fingerprint.layout
    exporter = Exporter(loaded.engine.scheduler, layout, peers, reactor.post, time.monotonic, timeout_s)
    control.listen(reactor, exporter.receive)
    serve_bootstrap(
        ports.bootstrap_listener, Route(info.boot_id, identity, info.advertise_host, ports.control), trust
    )
    return exporter


def _receiving_side(
    settings: WorkerSettings,
    loaded: LoadedEngine,
    transport: Transport,
    info: WorkerInfo,
    identity: Identity,
    reactor: Reactor,
    trust: Trust,
) -> Importer:
    timeout_s = settings.disaggregation_timeout
    dialer = Dialer(info.boot_id, reactor, trust, settings.allowed_peers)
    local = Local(identity, transport.endpoint, dialer, time.monotonic)
    return Importer(loaded.engine.scheduler, transport, local, info.vocab_size, timeout_s)


def _describe(
    settings: WorkerSettings,
    loaded: LoadedEngine,
    ports: _Ports,
    backend: str | None,
    transport: Transport | None,
    boot_id: str,
) -> WorkerInfo:
    layout, model_path = loaded.fingerprint.layout, settings.engine.model_path
    address = transport.endpoint.address if transport else None
    tokenizer_path = settings.tokenizer_path or model_path
    return WorkerInfo(
        version=__version__,
        boot_id=boot_id,
        disaggregation_mode=settings.disaggregation_mode,
        model_path=model_path,
        # A router has a working folder of its own.
        tokenizer_path=str(Path(tokenizer_path).absolute())
        if Path(tokenizer_path).is_dir()
        else tokenizer_path,
        served_model_name=settings.served_model_name or model_path,
        fingerprint=loaded.fingerprint.digest(),
        vocab_size=loaded.source.config.vocab_size,
        context_length=loaded.engine.scheduler.limits.context_length,
        eos_token_ids=loaded.source.eos_token_ids,
        device=str(loaded.kv.device),
        dtype=layout.dtype,
        page_size=layout.page_size,
        kv_page_bytes=layout.page_bytes,
        max_total_num_tokens=len(loaded.kv) * layout.page_size,
        advertise_host=bare_host(settings.advertise_host or settings.host),
        token_port=ports.token,
        cpu_threads=settings.engine.cpu_threads or 1,
        disaggregation_transfer_backend=backend,
        disaggregation_bootstrap_port=ports.bootstrap,
        disaggregation_control_port=ports.control,
        disaggregation_transfer_port=address.port if address else None,
        disaggregation_transfer_path=transport.path if transport else None,
    )
