"""A store in a Redis or Valkey server, with a string for each record. The server's own limit bounds it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ...common.address import resolve
from ...common.allowed_peers import AllowedPeers
from ...common.errors import SetupError
from ...common.tier_settings import PASSWORD_VARIABLE, RedisUrl
from .shelf import Rows

_PREFIX = "twostroke:"
_TIMEOUT_S = 5.0


class RedisServer:
    def __init__(self, url: RedisUrl, password: str | None, allowed: AllowedPeers, ca_certs: str | None):
        self._url = url
        self._password = password
        self._allowed = allowed
        self._ca_certs = ca_certs

    def connect(self) -> Any:
        """Raises `SetupError` for what the operator must change, and `OSError` if it is out of reach."""
        url = self._url
        try:
            ip = resolve(url.host)
        except SetupError as error:
            raise OSError(str(error)) from None
        if reason := self._allowed.refusal(ip):
            raise SetupError(f"--hicache-storage-path cannot be used: {reason}")
        client: Any = redis.Redis(
            url.host if url.has_tls else ip,  # a certificate is checked against the name
            url.port,
            url.database,
            username=url.user,
            password=self._password,
            ssl=url.has_tls,
            ssl_ca_certs=self._ca_certs,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            protocol=2,  # in which a server cannot send its clients elsewhere
        )
        server = f"the Redis server at {url.host}, port {url.port},"
        try:
            is_bounded = client.info("memory").get("maxmemory")
        except redis.AuthenticationError:
            raise SetupError(f"{server} refuses the user, or the password in {PASSWORD_VARIABLE}") from None
        except redis.RedisError as error:
            raise _fault(error) from None
        if not is_bounded:
            raise SetupError(f"{server} would grow without end; set its maxmemory, with allkeys-lru")
        return client


class RedisStore:
    def __init__(self, server: RedisServer, rows: Rows) -> None:
        self._server = server
        self._rows = rows
        self._client: Any = None

    def read(self, keys: Sequence[str]) -> list[int]:
        with self._connected() as client:
            values = client.mget([_PREFIX + key for key in keys])
        found = list(takewhile(lambda value: value is not None, values))
        for row, value in zip(self._rows, found, strict=False):
            if len(value) == len(row):
                row.data[:] = value
        return list(map(len, found))

    def refresh(self, keys: Sequence[str]) -> list[bool]:
        with self._connected() as client, client.pipeline(transaction=False) as batch:
            for key in keys:
                batch.touch(_PREFIX + key)
            return list(map(bool, batch.execute()))

    def write(self, keys: Sequence[str]) -> None:
        with self._connected() as client:
            client.mset({_PREFIX + key: row.data for key, row in zip(keys, self._rows, strict=False)})

    def remove(self, key: str) -> None:
        with self._connected() as client:
            client.unlink(_PREFIX + key)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """After a failure the name is looked up again, and whatever answers there is checked again."""
        try:
            self._client = self._client or self._server.connect()
            yield self._client
        except (redis.RedisError, SetupError) as error:
            self._client = None
            raise _fault(error) from None


def _fault(error: Exception) -> OSError:
    """A server repeats the arguments of a command that it does not know, and AUTH's is the password."""
    return OSError(str(error).partition(", with args beginning with")[0])
