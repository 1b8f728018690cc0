"""Writes a reply no faster than its client reads, and gives up on a client that has stopped reading."""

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
    """Not an `OSError`, which would be blamed on the worker."""


def response_for(whole: bytes) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = len(whole)
    return response


async def read_start(content: StreamReader) -> tuple[bytes, bool]:
    """Reads a worker's reply, or about `MAX_BUFFERED_BYTES` of it. Also returns whether that is all of it."""
    start = bytearray()
    while len(start) <= MAX_BUFFERED_BYTES:
        if not (chunk := await content.readany()):
            return bytes(start), True
        start += chunk
    return bytes(start), False


def response_for_large() -> web.StreamResponse:
    return web.StreamResponse(headers={"Content-Type": "application/json"})


async def relay_large_reply(
    request: web.Request, response: web.StreamResponse, start: bytes, rest: StreamReader
) -> None:
    """Passes a reply on as it arrives. If the worker fails midway, the client's connection is cut."""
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
    """A write that stalls or is cancelled ends the connection, as nothing can follow half of one."""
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
_BODY = web.RequestKey("body", bytes)
# The proxy holds a third of what a worker does. Otherwise a prefill and a decode worker could both be full of
# requests whose other halves wait for room.
_BUDGET_WEIGHT = 3


async def read_body(request: web.Request) -> bytes:
    """Raises `ApiError` for a body that is beyond a limit.

    The proxy parses only a body's top level, so JSON inside its strings is for the workers to limit.
    """
    lease = request[_LEASE]
    body = await lease.read(request.content.iter_any(), request.content_length)
    if len(body) > LARGE_BODY_BYTES:  # a smaller one cannot pass any limit on JSON
        await lease.acquire_parse_lock()
        # Latin-1 leaves the brackets and quotes of UTF-8 as they are, at one byte for each character.
        await asyncio.to_thread(JsonBudget().count_structure, body.decode("latin-1"))
    lease.finish_parsing(_BUDGET_WEIGHT)
    return body


async def cached_body(request: web.Request) -> bytes:
    """Reads the body at the first call, and keeps it until the request's lease ends."""
    if _BODY not in request:
        request[_BODY] = await read_body(request)
    return request[_BODY]


@contextlib.contextmanager
def body_lease(request: web.Request, budget: BodyBudget) -> Iterator[None]:
    """Spans a request's handler."""
    with BodyLease(budget) as request[_LEASE]:
        try:
            yield
        finally:
            request.pop(_BODY, None)  # aiohttp keeps an idle connection's last request
