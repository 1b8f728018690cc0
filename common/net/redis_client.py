"""Opens Redis and Valkey clients, for HiCache and for the response store. It needs the `redis` extra."""

from dataclasses import dataclass, field
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..auth.allowed_peers import AllowedPeers
from ..config.redis_url import RedisUrl
from ..errors import SetupError
from .address import resolve


@dataclass
class RedisEndpoint:
    """A server's address, and what is needed to connect to it."""

    url: RedisUrl
    password: str | None = field(repr=False)
    allowed_peers: AllowedPeers
    ca_certs: str | None

    def open_client(self, flag: str, timeout_s: float) -> Any:
        """Returns a client, which connects on first use and never retries. `flag` is named in errors.

        Raises `OSError` if the host has no address, and `SetupError` if `--allowed-peers` forbids it.
        """
        url = self.url
        try:
            ip = resolve(url.host)
        except SetupError as error:
            raise OSError(str(error)) from None
        if reason := self.allowed_peers.refusal(ip):
            raise SetupError(f"{flag} cannot be used: {reason}")
        return redis.Redis(
            url.host if url.has_tls else ip,  # a certificate is checked against the name
            url.port,
            url.database,
            username=url.user,
            password=self.password,
            ssl=url.has_tls,
            ssl_ca_certs=self.ca_certs,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            retry=Retry(NoBackoff(), 0),
            protocol=2,  # RESP2, in which a server cannot redirect its clients
        )


def describe_redis_error(error: Exception) -> str:
    """Cuts off the arguments that a server echoes for an unknown command, since AUTH's is the password."""
    return str(error).partition(", with args beginning with")[0]
