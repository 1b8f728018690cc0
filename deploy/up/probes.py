"""Waits until a server that we started can take a request."""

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
