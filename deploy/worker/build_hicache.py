"""Puts one rank's cache tiers together."""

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

from ...common.config.hicache import DEFAULT_RATIO, DEFAULT_STORAGE_GB, RedisUrl, TierSettings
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

OpenStore = Callable[[ByteRows], StorageBackend]


class TierWiring:
    """Is made before the model loads, so that a store that cannot be used fails at once."""

    def __init__(self, settings: WorkerSettings, ranks: Ranks, cache_folder: Path) -> None:
        self._settings = tiers = settings.tiers
        self._ranks = ranks
        self._folder = Path(tiers.hicache_storage_path or cache_folder / "pages").expanduser()
        self._redis = _open_redis(settings) if tiers.hicache_storage_backend == "redis" else None
        if tiers.hicache_storage_backend in ("file", "nixl"):
            _check_folder(self._folder)
        if tiers.hicache_size and tiers.hicache_ratio and not ranks.rank:
            log.warning("--hicache-ratio has no effect beside --hicache-size")

    def follow(self, loaded: LoadedRank, reactor: Reactor) -> None:
        follow_commands(self._mover(loaded, reactor).start, self._ranks, reactor)

    def lead(
        self, loaded: LoadedRank, scheduler: Scheduler, reactor: Reactor, roster: RoleController | None
    ) -> HiCacheController:
        settings, storage = self._settings, None
        if settings.hicache_storage_backend:
            batch_pages = pages_in_a_batch(_largest_layout(loaded))
            storage = StorageConfig(batch_pages, settings.hicache_storage_prefetch_policy != "wait_complete")

        def keeps_answers() -> bool:
            decodes = roster is not None and roster.duty.role == "decode"
            return settings.disaggregation_decode_enable_offload_kvcache or not decodes

        start = CopyBroadcaster(self._mover(loaded, reactor).start, self._ranks, reactor).start
        return HiCacheController(
            scheduler, _slots(settings, loaded), start, storage, time.monotonic, keeps_answers
        )

    def _mover(self, loaded: LoadedRank, reactor: Reactor) -> CopyWorker:
        kv, place, new_shelf = loaded.kv, loaded.place, None
        host = host_pool.allocate(_slots(self._settings, loaded), kv[0].nbytes, kv.device)
        log.info("a host tier of %d tokens", loaded.limits.tokens_in(len(host)))
        if self._settings.hicache_storage_backend:
            open_store = self._redis or self._files(kv.device)
            if place.stages > 1 and not self._ranks.rank:
                log.warning("stored pages are shared only with workers of --pp-size %d", place.stages)
            layout = loaded.fingerprint.layout.of_stage(place.stage, place.stages)
            of_stage = replace(loaded.fingerprint, layout=layout)
            new_shelf = partial(StorageIo, host.numpy(), of_stage, place.rank, place.ranks, open_store)
        return CopyWorker(kv, host, partial(SideStream, kv.device), new_shelf, reactor.post)

    def _files(self, device: torch.device) -> OpenStore:
        open_io: Callable[[ByteRows], FileIo] = PlainIo
        insists = self._settings.hicache_storage_backend == "nixl"
        if insists or imports.is_installed("nixl"):
            cuda = int(str(torch.version.cuda).partition(".")[0]) if device.type == "cuda" else None
            try:
                through_nixl = partial(NixlIo, imports.load("nixl", cuda))
                through_nixl(np.zeros((1, 1), np.uint8))
                open_io = through_nixl
            except (SetupError, OSError) as error:
                if insists:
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
    """Of any rank. Orders name the same slots on all, so all must count alike."""
    return loaded.fingerprint.layout.of_stage(0, loaded.place.stages).per_rank(loaded.place.ranks)


def _slots(settings: TierSettings, loaded: LoadedRank) -> int:
    ratio, page_bytes = settings.hicache_ratio or DEFAULT_RATIO, _largest_layout(loaded).page_bytes
    if not (slots := int(settings.hicache_size * 1e9 / page_bytes or ratio * len(loaded.kv))):
        raise SetupError(f"--hicache-size or --hicache-ratio leaves no room for a page of {page_bytes} bytes")
    return slots


def _check_folder(folder: Path) -> None:
    """A disk that is full, or mounted read-only, can still be read."""
    try:
        DiskQuota(folder, 0).open_ledger().close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise SetupError(f"--hicache-storage-path cannot be used: {error}") from None
        log.warning("no page can be stored for now: %s", error)


def _open_redis(settings: WorkerSettings) -> OpenStore:
    if not importlib.util.find_spec("redis"):
        raise SetupError(
            '--hicache-storage-backend redis needs pip install ".[redis]" in the Twostroke folder'
        )
    from ...engine.hicache.storage.redis import RedisBackend, RedisServer

    url, password = (
        RedisUrl.parse(settings.tiers.hicache_storage_path or ""),
        settings.tiers.hicache_storage_password,
    )
    if url.has_tls:
        client_context(settings.ssl_ca_certs)  # or an unreadable file would pass for an outage
    server = RedisServer(url, password, settings.allowed_peers, settings.ssl_ca_certs)
    try:
        server.connect().close()
    except OSError as error:
        log.warning("the page store is out of reach, and pages are computed until it answers: %s", error)
    return partial(RedisBackend, server)
