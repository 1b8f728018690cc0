"""Parses the URL of a Redis or Valkey server, for the flags of HiCache and of the response store."""

from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from ..errors import SetupError

REDIS_URL_FORM = "redis://[USER@]HOST[:PORT][/DATABASE], or rediss:// for TLS"


class RedisUrl(NamedTuple):
    """The address of a Redis server. Its password is in an environment variable, and never in the URL."""

    host: str
    port: int
    database: int
    user: str | None
    has_tls: bool

    @classmethod
    def parse(cls, text: str, flag: str, password_variable: str) -> Self | None:
        """Parses a flag's value, or returns None if it is no Redis URL. No error quotes the value."""
        try:
            url = urlsplit(text)
            if url.password is not None or url.query:
                raise SetupError(f"{flag} takes no password or options; set {password_variable} instead")
            database = int(url.path.removeprefix("/") or 0)
            if url.scheme in ("redis", "rediss") and url.hostname and database >= 0 and not url.fragment:
                user = unquote(url.username) if url.username else None
                return cls(url.hostname, url.port or 6379, database, user, url.scheme == "rediss")
        except ValueError:
            pass
        return None
