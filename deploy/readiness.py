"""Waits until a server that we started can take a request."""

import asyncio

import aiohttp

from ..common.errors import SetupError

_TIMEOUT_S = 120.0
_POLL_INTERVAL_S = 0.05


async def wait_until_ready(url: str, *, every_worker: bool = False) -> None:
    """A router is ready once it has one pair; `every_worker` waits until it has found the rest too."""
    problem: str | None = "it does not answer"
    try:
        async with asyncio.timeout(_TIMEOUT_S), aiohttp.ClientSession() as session:
            while problem := await _problem(session, url, every_worker):
                await asyncio.sleep(_POLL_INTERVAL_S)
    except TimeoutError:
        raise SetupError(f"{url} is not ready after {_TIMEOUT_S:.0f} s: {problem}") from None


async def _problem(session: aiohttp.ClientSession, url: str, every_worker: bool) -> str | None:
    try:
        if every_worker:
            async with session.get(f"{url}/workers", raise_for_status=True) as response:
                for worker in (await response.json())["workers"]:
                    if not worker["is_healthy"]:
                        return f"the worker {worker['url']}: {worker['problem']}"
        async with session.get(f"{url}/readiness") as response:
            return None if response.status == 200 else f"{response.status} {await response.text()}"
    except aiohttp.ClientError as error:
        return repr(error)
