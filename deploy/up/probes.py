"""Readiness and liveness probes over HTTP, like those of Kubernetes, for servers that we have started."""

import asyncio

import aiohttp

from ...common.auth.route_access import bearer
from ...common.config.server import ServerSettings
from ...common.errors import SetupError

_READY_TIMEOUT_S = 120.0
_READY_POLL_S = 0.05
_MAX_PROBE_INTERVAL_S = 2.0
_MIN_PROBES = 10  # A server is probed at least this often before it counts as frozen.


def _unverified_connector() -> aiohttp.TCPConnector:
    """Skips TLS verification: the server is our own, and its certificate need not name the local address."""
    return aiohttp.TCPConnector(ssl=False)


async def wait_until_ready(url: str, settings: ServerSettings, *, is_router: bool = False) -> None:
    """Waits until a router can use all its workers, or a worker all its replicas.

    This is stricter than the server's own readiness, which needs only enough of them to serve a request.
    """
    problem: str | None = "it does not answer"
    session = aiohttp.ClientSession(connector=_unverified_connector(), headers=bearer(settings.api_key))
    try:
        async with asyncio.timeout(_READY_TIMEOUT_S), session:
            while problem := await _readiness_problem(session, url, is_router):
                await asyncio.sleep(_READY_POLL_S)
    except TimeoutError:
        raise SetupError(f"{url} is not ready after {_READY_TIMEOUT_S:.0f} s: {problem}") from None


async def _readiness_problem(session: aiohttp.ClientSession, url: str, is_router: bool) -> str | None:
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
        return f"{type(error).__name__}: {error}"  # The repr would show the API key.


async def until_frozen(name: str, url: str, limit_s: float) -> str:
    """Returns a description once `/health` has not passed for `limit_s`.

    A slow reply still counts as a pass.
    """
    interval_s, failed_s = min(_MAX_PROBE_INTERVAL_S, limit_s / _MIN_PROBES), 0.0
    timeout = aiohttp.ClientTimeout(total=limit_s)
    async with aiohttp.ClientSession(connector=_unverified_connector(), timeout=timeout) as session:
        probe = asyncio.create_task(_is_healthy(session, url))
        try:
            # Intervals are summed instead of reading a clock, so suspending this process blames no server.
            while failed_s < limit_s:
                await asyncio.sleep(interval_s)
                failed_s = 0.0 if probe.done() and probe.result() else failed_s + interval_s
                if probe.done():
                    probe = asyncio.create_task(_is_healthy(session, url))
        finally:
            probe.cancel()
    return f"{name} is frozen: its /health has not passed for {limit_s:g} s"


async def _is_healthy(session: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with session.get(f"{url}/health") as response:
            await response.read()
            return response.status != 503
    except (aiohttp.ClientError, TimeoutError):
        return False
