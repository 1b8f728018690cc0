"""Puts one rank's process together. Only the wiring files read a worker's role."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import torch

from ... import __version__
from ...common.auth.cluster_key import Trust
from ...common.config.base import flag_of, public_values
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ...common.net import zmq_sockets
from ...common.net.address import ANY_PORT, bare_host
from ...common.net.reactor import Reactor
from ...common.protocol.engine import new_boot_id
from ...common.protocol.worker_info import WorkerInfo
from ...engine.distributed.executor import run_follower
from ...engine.event_loop import EngineLoop
from ...engine.loader.hub import tokenizer_eos
from ...engine.loader.load import LoadedRank, choose_device, load_rank, start_engine
from ...engine.sampling.grammar import Grammars
from ...engine.token_socket import TokenSocket
from ..process.cuda_check import missing_kernels, require_working_cuda
from ..process.environment import usable_cores
from .build_handoff import Handoff
from .build_hicache import TierWiring
from .role_switch import RoleSwitch

log = logging.getLogger(__name__)

# Each host of a worker may have its own. The model is compared by its contents, and the device by its kind.
_OF_ONE_HOST = (
    *("model_path", "device", "base_gpu_id", "gpu_id_step", "node_rank", "dist_init_addr"),
    *(
        "cpu_threads",
        "mem_fraction_static",
        "hicache_storage_path",
        "hicache_storage_size",
        "speculative_draft_model_path",
        "lora_paths",
    ),
)


def assemble(
    settings: WorkerSettings, ranks: Ranks, trust: Trust, progress: Callable[[str], None]
) -> tuple[Callable[[], None], WorkerInfo | None]:
    """Returns what the process does from then on, and on rank 0 the worker's description."""
    boot_id, reactor, engine_settings = new_boot_id(), Reactor(), settings.engine
    ranks.agree({"the version": __version__})
    shared = {f.name: getattr(engine_settings, f.name) for f in fields(engine_settings)}
    shared |= public_values(settings.tiers)
    shared["disaggregation_mode"] = settings.disaggregation_mode
    ranks.agree({flag_of(name): value for name, value in shared.items() if name not in _OF_ONE_HOST})
    if engine_settings.device != "cpu":
        require_working_cuda()
    device = choose_device(engine_settings, ranks.rank)
    if device.type == "cuda" and (problem := missing_kernels(device.index)):
        raise SetupError(problem)
    # Everything is bound before the model loads, so that a taken port fails at once.
    handoff = None
    if settings.disaggregation_mode != "null":
        handoff = Handoff(settings, ranks, trust, boot_id, device.type == "cuda")
    if ranks.rank == 0:
        sock, port = zmq_sockets.bind_router(
            bare_host(settings.host), settings.token_port, "--token-port", trust
        )

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twostroke"
    tiers = TierWiring(settings, ranks, cache) if settings.tiers.is_on else None
    threads = engine_settings.cpu_threads or min(torch.get_num_threads(), usable_cores())
    own_threads = max(1, threads // engine_settings.ranks_per_host)
    loaded = load_rank(
        replace(engine_settings, cpu_threads=own_threads), ranks, cache / "weight-digests", progress
    )
    if ranks.rank:
        if handoff is not None:
            handoff.follow(loaded, reactor)
        if tiers is not None:
            tiers.follow(loaded, reactor)
        return partial(run_follower, loaded.runner, ranks, reactor, own_threads), None

    engine = start_engine(loaded, ranks, reactor.wake)
    info, roster = _describe(settings, loaded, boot_id, port, threads), None
    if handoff:
        handoff.lead(loaded, engine.scheduler, reactor)
        info = handoff.describe(info)
        roster = RoleSwitch(handoff, handoff.first_role)
    _warn_of_unused_flags(settings, info)
    grammars = Grammars(
        info.tokenizer_path,
        info.vocab_size,
        info.eos_token_ids,
        reactor.post,
        engine_settings.grammar_cache_size_mb,
        usable_cores(),
    )
    loop = EngineLoop(
        engine,
        handoff.sides if handoff else {},
        grammars,
        TokenSocket(sock),
        reactor,
        time.monotonic,
        settings,
        boot_id,
        info.vocab_size,
        roster,
        tiers.lead(loaded, engine.scheduler, reactor, roster) if tiers else None,
    )
    return loop.run, info


def _warn_of_unused_flags(settings: WorkerSettings, info: WorkerInfo) -> None:
    """They cannot change a result. The other role's ports are bound when the worker is switched."""
    unused = ["transfer_port"] if info.disaggregation_transfer_backend == "cuda-ipc" else []
    if info.disaggregation_mode == "null":
        unused = ["transfer_backend", "bootstrap_port", "control_port", "transfer_port"]
    for name in (f"disaggregation_{kind}" for kind in unused):
        if getattr(settings, name) not in (None, ANY_PORT):
            log.warning("%s has no use in this worker's role or with its transport", flag_of(name))


def _describe(
    settings: WorkerSettings, loaded: LoadedRank, boot_id: str, token_port: int, threads: int
) -> WorkerInfo:
    layout, model_path = loaded.fingerprint.layout, settings.engine.model_path
    tokenizer_path = settings.tokenizer_path or model_path
    vocab_size = loaded.source.config.vocab_size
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
        has_explicit_name=bool(settings.served_model_name),
        fingerprint=loaded.fingerprint.digest(),
        vocab_size=vocab_size,
        context_length=loaded.limits.context_length,
        eos_token_ids=sorted(tokenizer_eos(tokenizer_path, vocab_size).union(loaded.source.eos_token_ids)),
        device=str(loaded.kv.device),
        dtype=layout.dtype,
        quantization=loaded.fingerprint.quantization,
        kv_cache_dtype=layout.kv_cache_dtype,
        adapters=loaded.adapters,
        page_size=layout.page_size,
        kv_page_bytes=layout.page_bytes,
        kv_groups=len(loaded.limits.kv_specs),
        max_total_num_tokens=loaded.limits.tokens_in(len(loaded.kv)),
        advertise_host=bare_host(settings.advertise_host or settings.host),
        token_port=token_port,
        cpu_threads=threads,
        tp_size=settings.engine.tp_size,
        pp_size=settings.engine.pp_size,
        max_running_requests=loaded.limits.max_running,
        max_queued_requests=settings.engine.max_queued_requests,
        chunked_prefill_size=loaded.limits.chunk_tokens if loaded.limits.split_prompts else -1,
        num_reserved_decode_tokens=loaded.limits.growth_tokens,
    )
