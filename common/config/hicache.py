"""The settings of the cache tiers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from ..errors import SetupError
from .base import Settings, flag_of, setting

PASSWORD_VARIABLE = "TWOSTROKE_REDIS_PASSWORD"
DEFAULT_RATIO = 2.0
DEFAULT_STORAGE_GB = 32.0

_REDIS_FORM = "redis://[USER@]HOST[:PORT][/DATABASE], or rediss:// for TLS"


class RedisUrl(NamedTuple):
    host: str
    port: int
    database: int
    user: str | None
    has_tls: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Its errors never repeat the text, which may hold a password."""
        try:
            url = urlsplit(text)
            if url.password is not None or url.query:
                raise SetupError(
                    f"--hicache-storage-path takes no password or options; set {PASSWORD_VARIABLE} instead"
                )
            database = int(url.path.removeprefix("/") or 0)
            if url.scheme in ("redis", "rediss") and url.hostname and database >= 0 and not url.fragment:
                user = unquote(url.username) if url.username else None
                return cls(url.hostname, url.port or 6379, database, user, url.scheme == "rediss")
        except ValueError:
            pass
        raise SetupError(f"--hicache-storage-backend redis needs --hicache-storage-path {_REDIS_FORM}")


@dataclass(frozen=True, kw_only=True)
class HiCacheSettings(Settings):
    enable_hierarchical_cache: bool = setting(
        "Keep pages in host memory too, and in storage if there is a --hicache-storage-backend", False
    )
    hicache_ratio: float | None = setting(
        f"The host tier's size as a multiple of the KV pool's (default: {DEFAULT_RATIO:g})", None, low=0.001
    )
    hicache_size: float = setting(
        "The host tier's size in GB for each rank; 0 leaves it to --hicache-ratio", 0.0, low=0, high=10**6
    )
    hicache_storage_backend: Literal["file", "nixl", "redis"] | None = setting(
        "Storage that workers share: `file` uses NIXL if it is installed, and `nixl` insists on it", None
    )
    hicache_storage_path: str | None = setting(
        f"The folder (default: twostroke/pages in the user's cache folder), or {_REDIS_FORM}", None
    )
    hicache_storage_size: float | None = setting(
        f"Most GB in that folder, from all workers together (default: {DEFAULT_STORAGE_GB:g})",
        None,
        low=0.001,
        high=10**9,
    )
    hicache_storage_prefetch_policy: Literal["timeout", "wait_complete"] | None = setting(
        "`timeout` stops reading from storage when computing is faster, and `wait_complete` only when the "
        "store fails (default: timeout)",
        None,
    )
    hicache_storage_password: str | None = setting(
        "Redis's", None, secret_in=PASSWORD_VARIABLE, has_flag=False
    )
    disaggregation_decode_enable_offload_kvcache: bool = setting(
        "Decode: write generated pages to storage, where the next turn's prefill finds them; "
        "implies --enable-hierarchical-cache",
        False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        backend, path = self.hicache_storage_backend, self.hicache_storage_path or ""
        if not self.is_enabled:
            self._refuse(
                "--enable-hierarchical-cache", "hicache_ratio", "hicache_size", "hicache_storage_backend"
            )
        if backend is None:
            of_storage = (f"hicache_storage_{name}" for name in ("path", "size", "prefetch_policy"))
            self._refuse(
                "--hicache-storage-backend", *of_storage, "disaggregation_decode_enable_offload_kvcache"
            )
        elif backend == "redis":
            RedisUrl.parse(path)
            self._refuse("files; Redis is bounded by its own maxmemory", "hicache_storage_size")
        elif "://" in path:
            raise SetupError(f"--hicache-storage-backend {backend} needs a folder, not a URL")

    @property
    def is_enabled(self) -> bool:
        return self.enable_hierarchical_cache or self.disaggregation_decode_enable_offload_kvcache

    def _refuse(self, lacking: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise SetupError(f"{flag_of(name)} needs {lacking}")
