"""Starts one rank of a real worker: checks its flags and GPU, binds its ports, and loads the model.

`main.py` calls `start_rank` once. Only the modules of this package read a worker's role.
"""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from ...common.auth.cluster_key import ClusterKeys
from ...common.config.base import flag_of, public_values
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.distributed.rendezvous import OnRankLost
from ...common.errors import SetupError
from ...common.net import zmq_sockets
from ...common.net.address import ANY_PORT, bare_host
from ...common.net.reactor import Reactor
from ...common.protocol.engine import new_boot_id
from ...common.protocol.worker_info import WorkerInfo
from ...engine.data_parallel.agreement import join_agreement
from ...engine.distributed.executor import run_follower
from ...engine.loader.load import LoadedRank, choose_device, load_rank, start_engine
from ...engine.loader.tokenizer_ids import tokenizer_eos
from ...engine.sampling.grammar import Grammars
from ...engine.token_socket import TokenSocket
from ..process.cuda_check import missing_kernels, require_working_cuda
from ..process.environment import usable_cores
from .build_engine import build_event_loop, describe_worker
from .build_hicache import HiCacheBuilder
from .handoff_io import HandoffIo, advertised_host
from .ranks import end_worker_if_stalled

log = logging.getLogger(__name__)

# The hosts of one worker may differ in these settings. Their models are compared by content instead, and
# their devices by kind.
_PER_HOST_SETTINGS = (
    *("model_path", "speculative_draft_model_path", "lora_paths", "node_rank", "dist_init_addr"),
    *("device", "base_gpu_id", "gpu_id_step", "cpu_threads", "mem_fraction_static"),
    *("hicache_storage_path", "hicache_storage_size"),
)


def start_rank(
    settings: WorkerSettings,
    ranks: Ranks,
    cluster_keys: ClusterKeys,
    progress: Callable[[str], None],
    on_lost: OnRankLost,
) -> tuple[Callable[[], None], WorkerInfo | None]:
    """Returns the process's main loop, and on an engine's rank 0 also the body of its `/server_info`."""
    boot_id, reactor, engine_settings = new_boot_id(), Reactor(), settings.engine
    _require_equal_settings(settings, ranks.worker)
    if engine_settings.device != "cpu":
        require_working_cuda()
    device = choose_device(engine_settings, ranks.worker.rank)
    if device.type == "cuda" and (problem := missing_kernels(device.index)):
        raise SetupError(problem)
    # All ports are bound before the model loads, so that a port that is in use is reported at once.
    handoff_io = None
    if settings.disaggregation_mode != "null":
        handoff_io = HandoffIo(settings, ranks, cluster_keys, boot_id, device.type == "cuda")
    if ranks.rank == 0:
        host = advertised_host(settings, ranks)
        sock, port = zmq_sockets.bind_router(
            bare_host(settings.host), settings.token_port, "--token-port", cluster_keys
        )

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twostroke"
    hicache = HiCacheBuilder(settings, ranks, cache) if settings.hicache.is_enabled else None
    threads = engine_settings.cpu_threads or min(torch.get_num_threads(), usable_cores())
    own_threads = max(1, threads // engine_settings.ranks_per_host)
    loaded = load_rank(
        replace(engine_settings, cpu_threads=own_threads),
        ranks,
        cache / "weight-digests",
        progress,
        settings.tokenizer_path,
    )
    if ranks.rank:
        if handoff_io:
            handoff_io.build_handoff(loaded, reactor).start_follower()
        if hicache:
            hicache.start_follower(loaded, reactor)
        return partial(run_follower, loaded.runner, ranks, reactor, own_threads), None

    agreement = None if ranks.worker is ranks else join_agreement(ranks.worker, ranks.size, reactor)
    engine, vocab_size = start_engine(loaded, ranks, reactor.wake, agreement), loaded.source.config.vocab_size
    if agreement:
        end_worker_if_stalled(lambda: engine.step_age_s, settings.watchdog_timeout, on_lost)
    info = describe_worker(settings, boot_id, loaded.fingerprint, engine.scheduler, vocab_size, port)
    info = msgspec.structs.replace(_with_loaded_model(info, loaded, threads), advertise_host=host)
    handoff = handoff_io.build_handoff(loaded, reactor) if handoff_io else None
    cache_mb = engine_settings.grammar_cache_size_mb
    grammars = Grammars(
        info.tokenizer_path, vocab_size, info.eos_token_ids, reactor.post, cache_mb, usable_cores()
    )
    build_hicache = partial(hicache.start_leader, loaded, engine.scheduler, reactor) if hicache else None
    loop, info = build_event_loop(
        settings, info, engine, handoff, grammars, TokenSocket(sock), reactor, time.monotonic, build_hicache
    )
    _warn_of_unused_flags(settings, info)
    return loop.run, info


def _require_equal_settings(settings: WorkerSettings, ranks: Ranks) -> None:
    """Raises `SetupError` on every rank if the ranks differ in a shared flag."""
    shared = {field.name: getattr(settings.engine, field.name) for field in fields(settings.engine)}
    shared |= public_values(settings.hicache)
    shared["disaggregation_mode"] = settings.disaggregation_mode
    ranks.agree({flag_of(name): value for name, value in shared.items() if name not in _PER_HOST_SETTINGS})


def _with_loaded_model(info: WorkerInfo, loaded: LoadedRank, threads: int) -> WorkerInfo:
    """Adds the fields of `/server_info` that depend on the model's files and its device."""
    path = Path(info.tokenizer_path)
    eos_token_ids = tokenizer_eos(info.tokenizer_path, info.vocab_size).union(loaded.source.eos_token_ids)
    return msgspec.structs.replace(
        info,
        # A local path is made absolute, because a router has its own working directory.
        tokenizer_path=str(path.absolute()) if path.is_dir() else info.tokenizer_path,
        eos_token_ids=sorted(eos_token_ids),
        device=str(loaded.kv.device),
        adapters=loaded.adapters,
        cpu_threads=threads,
        images=loaded.image_spec,
    )


def _warn_of_unused_flags(settings: WorkerSettings, info: WorkerInfo) -> None:
    """Logs the hand-off flags that this worker ignores. They cannot change a result, so they are no error.

    The ports of the other role count as used, because a role switch binds them.
    """
    unused = ["transfer_port"] if info.disaggregation_transfer_backend == "cuda-ipc" else []
    if info.disaggregation_mode == "null":
        unused = ["transfer_backend", "bootstrap_port", "control_port", "transfer_port"]
    for name in (f"disaggregation_{kind}" for kind in unused):
        if getattr(settings, name) not in (None, ANY_PORT):
            log.warning("%s has no use in this worker's role or with its transport", flag_of(name))
