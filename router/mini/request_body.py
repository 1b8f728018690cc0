"""Reads a client's body within the proxy's budget for large bodies."""

import asyncio

from aiohttp import web

from ...common.api.body_budget import LARGE_BODY_BYTES, BodyLease
from ...common.api.json_limits import JsonBudget

LEASE = web.RequestKey("lease", BodyLease)  # set by the app's middleware
_BODY = web.RequestKey("body", bytes)
_COPIES = 2  # the client's body, kept for a retry, and the one with the bootstrap fields


async def read_body(request: web.Request) -> bytes:
    """Later calls return the same bytes. Raises `ApiError` for a body that is beyond a limit.

    The proxy parses only a body's top level, so JSON inside its strings is for the workers to limit.
    """
    if _BODY not in request:
        lease = request[LEASE]
        body = await lease.read(request.content.iter_any(), request.content_length)
        if len(body) > LARGE_BODY_BYTES:  # a smaller one cannot pass any limit on JSON
            await lease.wait_for_parse_turn()
            # Latin-1 leaves the brackets and quotes of UTF-8 as they are, at one byte for each character.
            await asyncio.to_thread(JsonBudget().count_structure, body.decode("latin-1"))
        lease.finish_parsing(_COPIES)
        request[_BODY] = body
    return request[_BODY]
