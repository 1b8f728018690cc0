"""Wires rank 0's engine, hand-off and token socket into an event loop, for real and simulated workers."""

from collections.abc import Callable

from ... import __version__
from ...common.config.server import WorkerSettings
from ...common.kv_layout import Fingerprint
from ...common.net.address import bare_host
from ...common.net.reactor import Reactor
from ...common.protocol.worker_info import WorkerInfo
from ...engine.core import Engine
from ...engine.event_loop import EngineLoop, RoleController
from ...engine.hicache.controller import HiCacheController
from ...engine.pdmux.engine import PdmuxEngine
from ...engine.sampling.grammar import Grammars
from ...engine.scheduler.scheduler import Scheduler
from ...engine.token_socket import TokenSocket
from .build_handoff import Handoff
from .role_switch import RoleSwitch


def build_event_loop(
    settings: WorkerSettings,
    info: WorkerInfo,
    engine: Engine | PdmuxEngine,
    handoff: Handoff | None,
    grammars: Grammars,
    socket: TokenSocket,
    reactor: Reactor,
    clock: Callable[[], float],
    build_hicache: Callable[[RoleController | None], HiCacheController] | None = None,
) -> tuple[EngineLoop, WorkerInfo]:
    """Returns the loop, and `info` with the hand-off's role, transport and ports filled in."""
    role_switch = None
    if handoff:
        handoff.start_leader(engine.scheduler, info.vocab_size)
        info, role_switch = handoff.describe(info), RoleSwitch(handoff, handoff.initial_role)
    loop = EngineLoop(
        engine,
        handoff.connectors if handoff else {},
        grammars,
        socket,
        reactor,
        clock,
        settings,
        info.boot_id,
        info.vocab_size,
        role_switch,
        build_hicache(role_switch) if build_hicache else None,
    )
    return loop, info


def describe_worker(
    settings: WorkerSettings,
    boot_id: str,
    fingerprint: Fingerprint,
    scheduler: Scheduler,
    vocab_size: int,
    token_port: int,
) -> WorkerInfo:
    """Returns the part of `/server_info` that needs neither the model's files nor its device."""
    layout, config, model_path = fingerprint.layout, scheduler.config, settings.engine.model_path
    return WorkerInfo(
        version=__version__,
        boot_id=boot_id,
        disaggregation_mode=settings.disaggregation_mode,
        model_path=model_path,
        tokenizer_path=settings.tokenizer_path or model_path,
        served_model_name=settings.served_model_name or model_path,
        has_explicit_name=bool(settings.served_model_name),
        fingerprint=fingerprint.digest(),
        vocab_size=vocab_size,
        context_length=config.context_length,
        eos_token_ids=[],
        device=settings.engine.device,
        dtype=layout.dtype,
        quantization=fingerprint.quantization,
        deterministic=fingerprint.deterministic,
        draft_head=fingerprint.draft_head,
        kv_cache_dtype=layout.kv_cache_dtype,
        page_size=config.page_size,
        kv_page_bytes=layout.page_bytes,
        kv_groups=len(config.kv_specs.paged),
        state_pages=config.kv_specs.num_state_pages,
        checkpoint_interval=config.kv_specs.state.checkpoint_interval if config.kv_specs.state else 0,
        max_total_num_tokens=config.tokens_in(scheduler.pool.capacity),
        advertise_host=bare_host(settings.advertise_host or settings.host),
        token_port=token_port,
        tp_size=settings.engine.tp_size,
        attn_dp_size=settings.engine.attn_dp_size,
        node_rank=settings.engine.node_rank,
        pp_size=settings.engine.pp_size,
        max_running_requests=config.max_running,
        max_queued_requests=settings.engine.max_queued_requests,
        chunked_prefill_size=config.chunk_tokens if config.chunked_prefill else -1,
        num_reserved_decode_tokens=config.growth_tokens,
    )
