"""Waits until a server that we started can take a request.

Finds out that a server which was ready has frozen, as a liveness probe does on Kubernetes.
"""

import asyncio

import aiohttp

from ...common.auth.route_access import bearer
from ...common.config.server import ServerSettings
from ...common.errors import SetupError

_TIMEOUT_S = 120.0
_POLL_INTERVAL_S = 0.05


async def wait_until_ready(url: str, settings: ServerSettings, *, is_router: bool = False) -> None:
    """Waits for every worker or replica, although a server takes requests before it has found them all."""
    problem: str | None = "it does not answer"
    # The listener is our own, and its certificate need not name the address at which we reach it.
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=False), headers=bearer(settings.api_key)
    )
    try:
        async with asyncio.timeout(_TIMEOUT_S), session:
            while problem := await _problem(session, url, is_router):
                await asyncio.sleep(_POLL_INTERVAL_S)
    except TimeoutError:
        raise SetupError(f"{url} is not ready after {_TIMEOUT_S:.0f} s: {problem}") from None


async def _problem(session: aiohttp.ClientSession, url: str, is_router: bool) -> str | None:
    try:
        if is_router:
            async with session.get(f"{url}/workers", raise_for_status=True) as response:
                for worker in (await response.json())["workers"]:
                    if not worker["is_healthy"]:
                        return f"the worker {worker['url']}: {worker['problem']}"
        async with session.get(f"{url}/{'readiness' if is_router else 'health'}") as response:
            if response.status == 200 and (await response.json())["status"] != "degraded":
                return None
            return f"{response.status} {await response.text()}"
    except aiohttp.ClientError as error:
        return f"{type(error).__name__}: {error}"  # its repr would show the key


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
