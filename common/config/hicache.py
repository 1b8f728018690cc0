"""The settings of HiCache, which extends the prefix cache to host memory and to shared storage."""

from dataclasses import dataclass
from typing import Literal

from ..errors import SetupError
from .base import Group, Settings, flag_of
from .redis_url import REDIS_URL_FORM, RedisUrl

PASSWORD_VARIABLE = "TWOSTROKE_REDIS_PASSWORD"
DEFAULT_RATIO = 2.0
DEFAULT_STORAGE_GB = 32.0


def parse_redis_path(path: str) -> RedisUrl:
    """Parses the `--hicache-storage-path` of the Redis backend."""
    if url := RedisUrl.parse(path, "--hicache-storage-path", PASSWORD_VARIABLE):
        return url
    raise SetupError(f"--hicache-storage-backend redis needs --hicache-storage-path {REDIS_URL_FORM}")


@dataclass(frozen=True, kw_only=True)
class HiCacheSettings(Settings):
    """The HiCache flags. A flag that would have no effect is an error."""

    enable_hierarchical_cache: bool = Group.HICACHE.setting(
        "Extend the prefix cache to host memory, and to storage if --hicache-storage-backend is set", False
    )
    hicache_ratio: float | None = Group.HICACHE.setting(
        f"The host tier's size as a multiple of the KV pool (default: {DEFAULT_RATIO:g})", None, low=0.001
    )
    hicache_size: float = Group.HICACHE.setting(
        "The size of each rank's host tier in GB; 0 uses --hicache-ratio", 0.0, low=0, high=10**6
    )
    hicache_storage_backend: Literal["file", "nixl", "redis"] | None = Group.HICACHE.setting(
        "The storage tier that workers share; `file` uses NIXL if installed, and `nixl` requires it", None
    )
    hicache_storage_path: str | None = Group.HICACHE.setting(
        f"The storage folder (default: twostroke/pages in the user's cache folder), or {REDIS_URL_FORM}", None
    )
    hicache_storage_size: float | None = Group.HICACHE.setting(
        f"The size limit of that folder in GB, for all workers together (default: {DEFAULT_STORAGE_GB:g})",
        None,
        low=0.001,
        high=10**9,
    )
    hicache_storage_prefetch_policy: Literal["timeout", "wait_complete"] | None = Group.HICACHE.setting(
        "`timeout` abandons a storage read when recomputing is faster, and `wait_complete` only when the "
        "store fails (default: timeout)",
        None,
    )
    hicache_storage_password: str | None = Group.HICACHE.setting(
        "The Redis password", None, secret_in=PASSWORD_VARIABLE, has_flag=False
    )
    disaggregation_decode_enable_offload_kvcache: bool = Group.HICACHE.setting(
        "Write a decode worker's generated KV pages to storage, so that the next turn's prefill reuses "
        "them; implies --enable-hierarchical-cache",
        False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        backend, path = self.hicache_storage_backend, self.hicache_storage_path or ""
        if not self.is_enabled:
            dependent_names = "hicache_ratio", "hicache_size", "hicache_storage_backend"
            self._require_unset("--enable-hierarchical-cache", *dependent_names)
        if backend is None:
            storage_names = (f"hicache_storage_{name}" for name in ("path", "size", "prefetch_policy"))
            self._require_unset(
                "--hicache-storage-backend", *storage_names, "disaggregation_decode_enable_offload_kvcache"
            )
        elif backend == "redis":
            parse_redis_path(path)
            self._require_unset("files; Redis is bounded by its own maxmemory", "hicache_storage_size")
        elif "://" in path:
            raise SetupError(f"--hicache-storage-backend {backend} needs a folder, not a URL")

    @property
    def is_enabled(self) -> bool:
        return self.enable_hierarchical_cache or self.disaggregation_decode_enable_offload_kvcache

    def _require_unset(self, requirement: str, *names: str) -> None:
        """Raises if one of these settings is set. The caller has found that their requirement is not met."""
        for name in names:
            if getattr(self, name):
                raise SetupError(f"{flag_of(name)} needs {requirement}")
