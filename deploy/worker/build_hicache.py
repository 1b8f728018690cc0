"""Wires one rank's hierarchical KV cache: the host memory tier, and the storage backend behind it.

`start_rank.py` uses it when `--enable-hierarchical-cache` is set.
"""

import errno
import importlib.util
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from ...common.config.hicache import DEFAULT_RATIO, DEFAULT_STORAGE_GB, HiCacheSettings, parse_redis_path
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ...common.kv_layout import KvLayout
from ...common.net.reactor import Reactor
from ...common.net.tls import client_context
from ...engine.event_loop import RoleController
from ...engine.hicache import host_pool
from ...engine.hicache.backpressure import StorageConfig
from ...engine.hicache.commands import CopyBroadcaster, follow_commands
from ...engine.hicache.controller import HiCacheController
from ...engine.hicache.copy_worker import CopyWorker
from ...engine.hicache.storage.base import ByteRows, StorageBackend, StorageIo, pages_in_a_batch
from ...engine.hicache.storage.file import DiskQuota, FileBackend, FileIo, PlainIo
from ...engine.hicache.storage.nixl import NixlIo
from ...engine.loader.load import LoadedRank
from ...engine.scheduler.scheduler import Scheduler
from ...transfer.side_stream import SideStream
from ...transfer.transports.rdma import imports

log = logging.getLogger(__name__)

OpenBackend = Callable[[ByteRows], StorageBackend]


class HiCacheBuilder:
    """Checks the storage backend before the model loads, and builds the tiers once it has loaded."""

    def __init__(self, settings: WorkerSettings, ranks: Ranks, cache_folder: Path) -> None:
        self._settings = tiers = settings.hicache
        self._ranks = ranks
        self._folder = Path(tiers.hicache_storage_path or cache_folder / "pages").expanduser()
        self._redis = _redis_backend(settings) if tiers.hicache_storage_backend == "redis" else None
        if tiers.hicache_storage_backend in ("file", "nixl"):
            _check_folder(self._folder)
        if tiers.hicache_size and tiers.hicache_ratio and not ranks.rank:
            log.warning("--hicache-ratio has no effect when --hicache-size is given")

    def start_follower(self, loaded: LoadedRank, reactor: Reactor) -> None:
        """Makes a rank other than 0 carry out rank 0's copy commands."""
        follow_commands(self._build_copy_worker(loaded, reactor).start, self._ranks, reactor)

    def start_leader(
        self, loaded: LoadedRank, scheduler: Scheduler, reactor: Reactor, roles: RoleController | None
    ) -> HiCacheController:
        """Builds rank 0's controller, which decides the copies of all ranks."""
        settings, storage = self._settings, None
        if settings.hicache_storage_backend:
            batch_pages = pages_in_a_batch(_largest_layout(loaded))
            storage = StorageConfig(batch_pages, settings.hicache_storage_prefetch_policy != "wait_complete")

        def offloads_outputs() -> bool:
            decodes = roles is not None and roles.duty.role == "decode"
            return settings.disaggregation_decode_enable_offload_kvcache or not decodes

        start = CopyBroadcaster(self._build_copy_worker(loaded, reactor).start, self._ranks, reactor).start
        return HiCacheController(
            scheduler, _num_host_pages(settings, loaded), start, storage, time.monotonic, offloads_outputs
        )

    def _build_copy_worker(self, loaded: LoadedRank, reactor: Reactor) -> CopyWorker:
        """Allocates this rank's host pool, and starts the worker that copies pages between the tiers."""
        kv, place, open_storage = loaded.kv, loaded.place, None
        host = host_pool.allocate(_num_host_pages(self._settings, loaded), kv[0].nbytes, kv.device)
        log.info("the host memory tier holds %d tokens", loaded.limits.tokens_in(len(host)))
        if self._settings.hicache_storage_backend:
            open_backend = self._redis or self._file_backend(kv.device)
            if place.stages > 1 and not self._ranks.rank:
                log.warning("stored pages are shared only with workers of --pp-size %d", place.stages)
            layout = loaded.fingerprint.layout.of_stage(place.stage, place.stages)
            of_stage = replace(loaded.fingerprint, layout=layout)
            open_storage = partial(StorageIo, host.numpy(), of_stage, place.rank, place.ranks, open_backend)
        return CopyWorker(kv, host, partial(SideStream, kv.device), open_storage, reactor.post)

    def _file_backend(self, device: torch.device) -> OpenBackend:
        """Chooses NIXL for file I/O if it is installed and works, and plain reads and writes otherwise."""
        open_io: Callable[[ByteRows], FileIo] = PlainIo
        requires_nixl = self._settings.hicache_storage_backend == "nixl"
        if requires_nixl or imports.is_installed("nixl"):
            cuda = int(str(torch.version.cuda).partition(".")[0]) if device.type == "cuda" else None
            try:
                through_nixl = partial(NixlIo, imports.load("nixl", cuda))
                through_nixl(np.zeros((1, 1), np.uint8))
                open_io = through_nixl
            except (SetupError, OSError) as error:
                if requires_nixl:
                    raise SetupError(f"--hicache-storage-backend nixl cannot be used: {error}") from None
                log.warning("pages are stored without NIXL: %s", error)
        log.info(
            "pages are stored in %s, %s",
            self._folder,
            "as plain files" if open_io is PlainIo else "through NIXL",
        )
        limit_bytes = int(1e9 * (self._settings.hicache_storage_size or DEFAULT_STORAGE_GB))
        return partial(FileBackend, self._folder, limit_bytes, open_io)


def _largest_layout(loaded: LoadedRank) -> KvLayout:
    """Returns the largest page layout of any rank. All ranks size by it, since commands name equal slots."""
    return loaded.fingerprint.layout.of_stage(0, loaded.place.stages).per_rank(loaded.place.ranks)


def _num_host_pages(settings: HiCacheSettings, loaded: LoadedRank) -> int:
    """Returns the size of the host pool, from `--hicache-size` or else `--hicache-ratio`."""
    ratio, page_bytes = settings.hicache_ratio or DEFAULT_RATIO, _largest_layout(loaded).page_bytes
    if not (slots := int(settings.hicache_size * 1e9 / page_bytes or ratio * len(loaded.kv))):
        raise SetupError(f"--hicache-size or --hicache-ratio leaves no room for a page of {page_bytes} bytes")
    return slots


def _check_folder(folder: Path) -> None:
    """Raises `SetupError` for an unusable folder. A full or read-only disk can be read, so it only warns."""
    try:
        DiskQuota(folder, 0).open_ledger().close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise SetupError(f"--hicache-storage-path cannot be used: {error}") from None
        log.warning("no KV page can be written to storage for now: %s", error)


def _redis_backend(settings: WorkerSettings) -> OpenBackend:
    """Checks the Redis settings. An unreachable server only causes a warning, since it may come up later."""
    if not importlib.util.find_spec("redis"):
        raise SetupError(
            '--hicache-storage-backend redis needs pip install ".[redis]" in the Twostroke folder'
        )
    from ...engine.hicache.storage.redis import RedisBackend, RedisServer

    url, password = (
        parse_redis_path(settings.hicache.hicache_storage_path or ""),
        settings.hicache.hicache_storage_password,
    )
    if url.has_tls:
        client_context(settings.ssl_ca_certs)  # An unreadable file must not look like an outage.
    server = RedisServer(url, password, settings.allowed_peers, settings.ssl_ca_certs)
    try:
        server.connect().close()
    except OSError as error:
        log.warning("Redis is unreachable, so prefixes are recomputed until it answers: %s", error)
    return partial(RedisBackend, server)
