"""The proxy's I/O with its clients: reads request bodies, and writes responses with backpressure.

These are the aiohttp counterparts of `middleware.py` and `response.py` in `common/api/http`, with the same
limits.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from aiohttp import StreamReader, web

from ...common.api.http.body_budget import LARGE_BODY_BYTES, BodyBudget, BodyLease
from ...common.api.http.json_decoding import JsonBudget
from ...common.api.http.response import MAX_BUFFERED_BYTES, MAX_WRITE_BYTES, WRITE_TIMEOUT_S

log = logging.getLogger(__name__)


class ClientDisconnectedError(Exception):
    """The client has gone. This is no `OSError`, because those are blamed on the worker."""


def json_stream_response(length: int | None = None) -> web.StreamResponse:
    """Returns an unsent JSON response. Without a length, it is sent with chunked encoding."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = length
    return response


async def read_start(content: StreamReader) -> tuple[bytes, bool]:
    """Reads about `MAX_BUFFERED_BYTES` of a worker's response. Returns them, and whether that was all."""
    start = bytearray()
    while len(start) <= MAX_BUFFERED_BYTES:
        if not (chunk := await content.readany()):
            return bytes(start), True
        start += chunk
    return bytes(start), False


async def relay_large_reply(
    request: web.Request, response: web.StreamResponse, start: bytes, rest: StreamReader
) -> None:
    """Relays a response as it arrives. If the worker fails midway, the client's connection is aborted."""
    try:
        await write_to_client(request, response, start, is_last=False)
        while chunk := await rest.readany():
            await write_to_client(request, response, chunk, is_last=False)
        await write_to_client(request, response, b"", is_last=True)
    except BaseException:
        if request.transport:
            request.transport.abort()
        raise


async def write_to_client(
    request: web.Request, response: web.StreamResponse, data: bytes, *, is_last: bool
) -> None:
    """Writes data as fast as the client reads. A stalled or cancelled write aborts the connection."""
    try:
        if not response.prepared:
            await response.prepare(request)
        for start in range(0, len(data) or 1, MAX_WRITE_BYTES):
            end = start + MAX_WRITE_BYTES
            write = response.write_eof if is_last and end >= len(data) else response.write
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                await write(data[start:end])
    except (ConnectionError, TimeoutError, asyncio.CancelledError) as error:
        if request.transport:
            request.transport.abort()  # closing would wait for the client to read what is left
        if isinstance(error, asyncio.CancelledError):
            raise
        if isinstance(error, TimeoutError):
            log.warning("dropped a client that has read nothing for %g s", WRITE_TIMEOUT_S)
        raise ClientDisconnectedError from None


_LEASE = web.RequestKey("lease", BodyLease)
_STORED_INPUT_LEASE = web.RequestKey("stored_input_lease", BodyLease)
_BODY = web.RequestKey("body", bytes)
# The proxy holds a third of the bytes that a worker may. Otherwise a prefill and a decode worker could both
# fill their budgets with requests whose other halves are still waiting for budget.
_BUDGET_WEIGHT = 3


async def read_body(request: web.Request) -> bytes:
    """Reads a request's body within the budget. Raises `ApiError` if the body exceeds a limit.

    The proxy parses only a body's top level, so it leaves limiting the JSON inside strings to the workers.
    """
    lease = request[_LEASE]
    body = await lease.read(request.content.iter_any(), request.content_length)
    if len(body) > LARGE_BODY_BYTES:  # a smaller body cannot exceed any limit on JSON
        await lease.acquire_parse_lock()
        # Latin-1 leaves the brackets and quotes of UTF-8 as they are, at one byte for each character.
        await asyncio.to_thread(JsonBudget().count_structure, body.decode("latin-1"))
    lease.finish_parsing(_BUDGET_WEIGHT)
    return body


async def charge_stored_input(request: web.Request, num_bytes: int) -> None:
    """Counts the items that a request reads from the response store as if its body had held them."""
    lease = request[_STORED_INPUT_LEASE]
    await lease.charge_stored_input(num_bytes)
    lease.finish_parsing(_BUDGET_WEIGHT)


def replace_body(request: web.Request, body: bytes) -> None:
    """Sets what `cached_body` returns, and so what the workers get."""
    request[_BODY] = body


async def cached_body(request: web.Request) -> bytes:
    """Reads the body at the first call, and keeps it until the request's lease ends."""
    if _BODY not in request:
        request[_BODY] = await read_body(request)
    return request[_BODY]


@contextlib.contextmanager
def body_lease(request: web.Request, budget: BodyBudget) -> Iterator[None]:
    """Gives the request its leases on the body budget for the block, which must span its handler."""
    with BodyLease(budget) as request[_LEASE], BodyLease(budget) as request[_STORED_INPUT_LEASE]:
        try:
            yield
        finally:
            request.pop(_BODY, None)  # aiohttp keeps an idle connection's last request
