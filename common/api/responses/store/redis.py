"""The back end of the response store that several servers share, in a Redis or Valkey server.

A record is one hash with a TTL, and each section is one compressed field. The server's `maxmemory` bounds the
store. An evicted record is missing as a whole, and a server that refuses to evict fails the request.
"""

import asyncio
import logging
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import redis

from ....config.redis_url import RedisUrl
from ....config.response_store import PASSWORD_VARIABLE
from ....config.server import ServerSettings
from ....errors import SetupError
from ....net.redis_client import RedisEndpoint, describe_redis_error
from ....net.tls import client_context
from ...errors import ApiError
from .base import Record, Section

_PREFIX = "twostroke:response:1:"  # the number is the version of the record's format
_PROBE_KEY = "twostroke:response-probe"
_TIMEOUT_S = 3.0  # for one operation, including its wait for a thread
_NUM_THREADS = 8
_COMPRESSION_LEVEL = 1

T = TypeVar("T")

log = logging.getLogger(__name__)


class RedisBackend:
    """Implements `StoreBackend`. Threads compress the records and talk to the server."""

    def __init__(self, url: RedisUrl, settings: ServerSettings) -> None:
        """Raises `SetupError` for wrong settings. An unreachable server may come up later, and only warns."""
        options = settings.response_store
        if url.has_tls:
            client_context(settings.ssl_ca_certs)  # an unreadable file must not look like an outage
        self._endpoint = RedisEndpoint(
            url, options.response_store_password, settings.allowed_peers, settings.ssl_ca_certs
        )
        self._ttl_ms = round(1000 * options.response_store_ttl_secs)
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "response-store")
        self._client: Any = None
        try:
            self._call(lambda client: client.ping())
        except redis.AuthenticationError:
            raise SetupError(
                "the Redis server of --response-store-url refuses the user, or the password in "
                f"{PASSWORD_VARIABLE}"
            ) from None
        except (OSError, redis.RedisError) as error:
            cause = describe_redis_error(error)
            log.warning("the response store is unreachable, so requests that need it fail for now: %s", cause)

    def check_size(self, num_bytes: int) -> None:
        """Never raises, because only the server knows how much it can hold."""

    async def check_writable(self) -> None:
        await self._run(lambda client: client.set(_PROBE_KEY, b"", px=1000))

    async def write(self, response_id: str, record: Record) -> None:
        def write(client: Any) -> bool:
            key = _PREFIX + response_id
            fields = {
                section: zlib.compress(msgspec.msgpack.encode(values), _COMPRESSION_LEVEL)
                for section, values in record.items()
            }
            with client.pipeline(transaction=True) as transaction:
                transaction.hset(key, mapping=fields).pexpire(key, self._ttl_ms).execute()
            # A server accepts a record that exceeds its `maxmemory`, and evicts it at the next command.
            return bool(client.exists(key))

        if not await self._run(write):
            raise _unusable("it evicted the response at once, so its maxmemory is too small")

    async def read(self, response_id: str, section: Section) -> Sequence[bytes] | None:
        def read(client: Any) -> list[bytes] | None:
            data = client.hget(_PREFIX + response_id, section)
            return None if data is None else msgspec.msgpack.decode(zlib.decompress(data), type=list[bytes])

        return await self._run(read)

    async def delete(self, response_id: str) -> bool:
        return bool(await self._run(lambda client: client.unlink(_PREFIX + response_id)))

    async def _run(self, operation: Callable[[Any], T]) -> T:
        """Runs an operation on a thread, and turns every failure into a 503."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await asyncio.get_running_loop().run_in_executor(self._threads, self._call, operation)
        except (TimeoutError, redis.TimeoutError):
            raise _unusable(f"it has not answered within {_TIMEOUT_S:g} s") from None
        except (redis.OutOfMemoryError, redis.exceptions.ExecAbortError):
            raise _unusable(
                "it is full; raise its maxmemory, or set a maxmemory-policy that evicts"
            ) from None
        except (OSError, SetupError, redis.RedisError) as error:
            # The cause may name the server's address, which is for the operator and not for clients.
            log.warning("cannot use the response store: %s", describe_redis_error(error))
            raise _unusable("it is unreachable or refuses the command; see the server's log") from None

    def _call(self, operation: Callable[[Any], T]) -> T:
        """Runs an operation. After a lost connection, the next one resolves the host name again."""
        client = self._client = self._client or self._endpoint.open_client("--response-store-url", _TIMEOUT_S)
        try:
            return operation(client)
        except (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError):
            self._client = None
            raise


def _unusable(cause: str) -> ApiError:
    """Returns the 503 for a request that needs the store while it cannot be used."""
    advice = "A request does not need the store if it has `store: false` and refers to no stored response"
    return ApiError(503, f"the response store cannot be used: {cause}. {advice}")
