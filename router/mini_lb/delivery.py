"""Writes a reply no faster than its client reads, and gives up on a client that has stopped reading."""

import asyncio
import logging

from aiohttp import StreamReader, web

from ...common.api.http.sse import MAX_BUFFERED_BYTES, MAX_WRITE_BYTES, WRITE_TIMEOUT_S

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
