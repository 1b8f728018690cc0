"""The bootstrap server, where a decode worker learns how to reach a prefill worker, and its client.

The server lives in the engine's process. So when its port refuses a connection, or answers with another
boot id, the process that could write to decode's pages has ended.
"""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from ..common.address import Address, Port, reachable_host, resolve
from ..common.errors import SetupError
from ..common.messages import Id
from .messages import Identity

_LOOKUP_TIMEOUT_S = 5.0
_MAX_ROUTE_BYTES = 65_536


class Route(msgspec.Struct, frozen=True):
    """The body of `GET /route`."""

    boot_id: Id
    identity: Identity
    rank_ip: str  # of the control socket
    rank_port: Port
    seen_host: str = ""  # where the asker came from, for one that listens on every interface


@dataclass(frozen=True)
class NoRoute:
    reason: str
    refused: bool = False


def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bootstrap", daemon=True).start()
    return loop


def serve_bootstrap(listener: socket.socket, route: Route) -> None:
    """Answers on a thread of its own until the process ends."""

    async def get_route(request: web.Request) -> web.Response:
        body = msgspec.json.encode(msgspec.structs.replace(route, seen_host=_unmapped(request.remote or "")))
        return web.Response(body=body, content_type="application/json")

    async def get_health(_: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def start() -> None:
        app = web.Application()
        app.add_routes([web.get("/route", get_route), web.get("/health", get_health)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()

    asyncio.run_coroutine_threadsafe(start(), _background_loop()).result()


def _unmapped(host: str) -> str:
    """A listener on both families sees an IPv4 peer as `::ffff:a.b.c.d`."""
    return host.removeprefix("::ffff:") if "." in host else host


class BootstrapClient:
    def __init__(self) -> None:
        self._loop = _background_loop()

    def look_up(self, address: Address, done: Callable[[Route | NoRoute], None]) -> None:
        """Calls `done` once, on another thread. The route's `rank_ip` is then an IP address."""
        future = asyncio.run_coroutine_threadsafe(self._fetch(address), self._loop)
        future.add_done_callback(lambda finished: done(finished.result()))

    async def _fetch(self, address: Address) -> Route | NoRoute:
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S), aiohttp.ClientSession() as session:
                ip = await asyncio.to_thread(resolve, address.host)
                async with session.get(
                    f"{Address(ip, address.port).url}/route", allow_redirects=False
                ) as reply:
                    if reply.status != 200 or not 0 < (reply.content_length or 0) <= _MAX_ROUTE_BYTES:
                        return NoRoute(f"it answered with status {reply.status} and no route")
                    route = msgspec.json.decode(await reply.read(), type=Route)
                rank_ip = await asyncio.to_thread(resolve, reachable_host(route.rank_ip, ip))
                return msgspec.structs.replace(route, rank_ip=rank_ip)
        except TimeoutError:
            return NoRoute(f"it did not answer within {_LOOKUP_TIMEOUT_S:g} s")
        except (aiohttp.ClientError, OSError, SetupError, msgspec.DecodeError, ValueError) as error:
            return NoRoute(str(error), refused=getattr(error, "errno", None) == errno.ECONNREFUSED)
