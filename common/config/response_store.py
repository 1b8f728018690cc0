"""The settings of the response store, which keeps the responses of `/v1/responses` on every HTTP server."""

from dataclasses import dataclass

from ..errors import SetupError
from .base import Group, Settings
from .redis_url import REDIS_URL_FORM, RedisUrl

PASSWORD_VARIABLE = "TWOSTROKE_RESPONSE_STORE_PASSWORD"
DEFAULT_SIZE_MB = 256


@dataclass(frozen=True, kw_only=True)
class ResponseStoreSettings(Settings):
    """Where responses are stored, and for how long."""

    response_store_url: str | None = Group.API.setting(
        f"The Redis or Valkey server in which servers share stored responses: {REDIS_URL_FORM} (default: "
        "each server's own memory)",
        None,
    )
    response_store_size_mb: float | None = Group.API.setting(
        f"The memory for stored responses, in MB; 0 stores none (default: {DEFAULT_SIZE_MB})",
        None,
        low=0,
        high=10**7,
    )
    response_store_ttl_secs: float = Group.API.setting(
        "Seconds after which a stored response expires", 86400.0, low=1, high=10**9
    )
    response_store_password: str | None = Group.API.setting(
        "The password for --response-store-url", None, secret_in=PASSWORD_VARIABLE, has_flag=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.redis_url and self.response_store_size_mb is not None:
            raise SetupError(
                "--response-store-size-mb does not apply with --response-store-url; Redis is bounded by its "
                "own maxmemory"
            )

    @property
    def redis_url(self) -> RedisUrl | None:
        """The parsed `--response-store-url`, or None for the store in memory."""
        if self.response_store_url is None:
            return None
        if url := RedisUrl.parse(self.response_store_url, "--response-store-url", PASSWORD_VARIABLE):
            return url
        raise SetupError(f"--response-store-url must be {REDIS_URL_FORM}")

    @property
    def max_bytes(self) -> int:
        """The size of the store in memory."""
        size_mb = self.response_store_size_mb
        return int(10**6 * (DEFAULT_SIZE_MB if size_mb is None else size_mb))
