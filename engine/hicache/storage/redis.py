"""The Redis back end, which stores each record as a string in a Redis or Valkey server.

The server bounds the cache, by evicting keys at its `maxmemory`. An `allkeys-*` policy evicts any key. A
`volatile-*` policy evicts only keys with a TTL, so there the records get one. `noeviction` is refused. The
policy is read from INFO, since managed servers disable CONFIG, and it is never changed.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import redis

from ....common.config.hicache import PASSWORD_VARIABLE
from ....common.errors import SetupError
from ....common.net.redis_client import RedisEndpoint, describe_redis_error
from .base import ByteRows

_PREFIX = "twostroke:"
_RECORD_KEYS = _PREFIX + "[0-9a-f]" * 64  # as a pattern for SCAN
_TIMEOUT_S = 5.0
_TTL_S = 365 * 24 * 3600  # only makes a record evictable; memory pressure is what should remove it
_SCAN_INTERVAL_S = 600.0  # between scans for records without a TTL, each of which walks all keys


@dataclass
class RedisServer(RedisEndpoint):
    """How to reach the server, and what is known about it. All storage threads of a rank share one."""

    evicts_only_keys_with_ttl: bool = False  # as of the last connection
    _next_scan_at: float = 0.0

    def connect(self) -> Any:
        """Returns a client, after checking the server's address and its eviction policy.

        Raises `SetupError` for what the operator must change, and `OSError` if the server is unreachable.
        """
        url, client = self.url, self.open_client("--hicache-storage-path", _TIMEOUT_S)
        server = f"the Redis server at {url.host}, port {url.port},"
        try:
            memory = client.info("memory")
        except redis.AuthenticationError:
            raise SetupError(f"{server} refuses the user, or the password in {PASSWORD_VARIABLE}") from None
        except redis.exceptions.NoPermissionError:
            raise SetupError(f"{server} must let this user run INFO, which shows its maxmemory") from None
        except redis.RedisError as error:
            raise OSError(describe_redis_error(error)) from None
        if not memory.get("maxmemory"):
            raise SetupError(f"{server} has no memory limit; set its maxmemory, with allkeys-lru")
        policy = str(memory.get("maxmemory_policy"))
        if policy == "noeviction":
            raise SetupError(
                f"{server} has the maxmemory-policy noeviction, so once full it would never take another "
                "page; set the policy to allkeys-lru, or to volatile-lru if its other keys must stay"
            )
        self.evicts_only_keys_with_ttl = policy.startswith("volatile")
        return client

    def add_missing_ttls(self, client: Any) -> None:
        """Gives a TTL to the records that were stored without one, which a `volatile-*` policy never evicts.

        They come from an earlier release, or from a time when the server had another policy.
        """
        if time.monotonic() < self._next_scan_at:
            return
        cursor = None
        while cursor != 0:
            cursor, keys = client.scan(cursor or 0, match=_RECORD_KEYS, count=1000)
            with client.pipeline(transaction=False) as batch:
                for key in keys:
                    batch.ttl(key)
                for key, ttl_s in zip(keys, batch.execute(), strict=True):
                    if ttl_s == -1:
                        batch.expire(key, _TTL_S)
                batch.execute()
        self._next_scan_at = time.monotonic() + _SCAN_INTERVAL_S


@dataclass
class RedisBackend:
    """Implements `StorageBackend`. It connects on first use, and again after a failure."""

    server: RedisServer
    rows: ByteRows
    _client: Any = None
    _has_written: bool = False

    def read(self, keys: Sequence[str]) -> list[int]:
        with self._connected() as client:
            values = client.mget([_PREFIX + key for key in keys])
        found = list(takewhile(lambda value: value is not None, values))
        for row, value in zip(self.rows, found, strict=False):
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
            records = {_PREFIX + key: row.data for key, row in zip(keys, self.rows, strict=False)}
            if not self.server.evicts_only_keys_with_ttl:
                client.mset(records)
                return
            if not self._has_written:  # the first write, or one after a failure such as a full server
                self.server.add_missing_ttls(client)
            with client.pipeline(transaction=False) as batch:
                for key, record in records.items():
                    batch.set(key, record, ex=_TTL_S)
                batch.execute()
            self._has_written = True

    def remove(self, key: str) -> None:
        with self._connected() as client:
            client.unlink(_PREFIX + key)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """Yields a client. After a failure, the host name is resolved and the server is checked again."""
        try:
            self._client = self._client or self.server.connect()
            yield self._client
        except (redis.RedisError, SetupError) as error:
            self._client, self._has_written = None, False
            raise OSError(describe_redis_error(error)) from None
