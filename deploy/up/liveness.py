"""Finds out that a server which was ready has frozen, as a liveness probe does on Kubernetes."""

import asyncio

import aiohttp

_LONGEST_PAUSE_S = 2.0
_LEAST_LOOKS = 10


async def until_frozen(name: str, url: str, limit_s: float) -> str:
    """Returns the cause once `/health` has not passed for that long. A busy server passes, if late."""
    pause_s, failed_s = min(_LONGEST_PAUSE_S, limit_s / _LEAST_LOOKS), 0.0
    # The listener is our own, and its certificate need not name the address at which we reach it.
    connector, timeout = aiohttp.TCPConnector(ssl=False), aiohttp.ClientTimeout(total=limit_s)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        probe = asyncio.create_task(_passes(session, url))
        try:
            # Pauses are counted, not the clock's seconds, so that a stop of this process blames no server.
            while failed_s < limit_s:
                await asyncio.sleep(pause_s)
                failed_s = 0.0 if probe.done() and probe.result() else failed_s + pause_s
                if probe.done():
                    probe = asyncio.create_task(_passes(session, url))
        finally:
            probe.cancel()
    return f"{name} is frozen: its /health has not passed for {limit_s:g} s"


async def _passes(session: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with session.get(f"{url}/health") as response:
            await response.read()
            return response.status != 503
    except (aiohttp.ClientError, TimeoutError):
        return False
