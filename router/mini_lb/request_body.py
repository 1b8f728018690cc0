"""Reads a client's body within the proxy's budget for large bodies."""

import asyncio
import contextlib
from collections.abc import Iterator

from aiohttp import web

from ...common.api.http.body_budget import LARGE_BODY_BYTES, BodyBudget, BodyLease
from ...common.api.http.json_limits import JsonBudget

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
