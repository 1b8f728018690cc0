"""The bootstrap server, where a decode worker learns how to reach a prefill worker, and its client.

The server lives in the engine's process. So when its port refuses a connection, or answers with another
boot id, the process that could write to decode's pages has ended.
"""

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, TypeVar

import aiohttp
import msgspec
from aiohttp import web

from ..common.auth.allowed_peers import AllowedPeers
from ..common.auth.cluster_key import PublicKeys, Trust
from ..common.auth.signed_http import Challenge, refusal, reply_headers
from ..common.errors import SetupError
from ..common.net.address import Address, Port, reachable_host, resolve
from ..common.net.http_connections import HttpListener, aiohttp_protocol_factory
from ..common.protocol.engine import Id
from .protocol import Identity, Target, Witness

log = logging.getLogger(__name__)

LOOKUP_TIMEOUT_S = 5.0
_MAX_ROUTE_BYTES = 65_536
_DESCRIPTOR_SHARE = 1 / 8  # lookups are short, and the engine needs its descriptors for KV transfers
_KEEP_ALIVE_S = 75

T = TypeVar("T")


class _BootId(msgspec.Struct, frozen=True):
    """The body of `GET /boot_id`."""

    boot_id: Id


class Route(msgspec.Struct, frozen=True):
    """The body of `GET /route`."""

    boot_id: Id
    identity: Identity
    rank_ip: str  # of the control socket
    rank_port: Port
    seen_host: str = ""  # where the asker came from, for one that listens on every interface
    witnesses: Annotated[list[Witness], msgspec.Meta(max_length=64)] = msgspec.field(default_factory=list)
    public_keys: PublicKeys | None = None  # with a cluster key; the server fills it in


@dataclass(frozen=True)
class NoRoute:
    reason: str
    refused: bool = False


def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bootstrap", daemon=True).start()
    return loop


def serve_bootstrap(listener: socket.socket, route: Route, trust: Trust) -> None:
    """Answers on a thread of its own until the process ends."""
    route = msgspec.structs.replace(route, public_keys=trust.public_keys)

    async def get_route(request: web.Request) -> web.Response:
        asker = _unmapped(request.remote or "")
        if reason := refusal(trust, "/route", request.headers):
            log.warning("refused the route to %s: %s", asker, reason)
            status, body = 403, msgspec.json.encode({"error": "the cluster keys do not match"})
        else:
            status, body = 200, msgspec.json.encode(msgspec.structs.replace(route, seen_host=asker))
        headers = reply_headers(trust, "/route", request.headers, body)
        return web.Response(status=status, body=body, headers=headers, content_type="application/json")

    _serve(listener, route.boot_id, web.get("/route", get_route))


def serve_witness(listener: socket.socket, boot_id: str) -> None:
    """A bootstrap server without a route: it shows only that this process has not ended."""
    _serve(listener, boot_id)


def _serve(listener: socket.socket, boot_id: str, *routes: web.RouteDef) -> None:
    async def get_boot_id(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(_BootId(boot_id)), content_type="application/json")

    async def get_health(_: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def start() -> None:
        app = web.Application()
        app.add_routes([*routes, web.get("/boot_id", get_boot_id), web.get("/health", get_health)])
        runner = web.AppRunner(app)
        await runner.setup()
        create_protocol = aiohttp_protocol_factory(runner, access_log=None, keepalive_timeout=_KEEP_ALIVE_S)
        HttpListener(
            listener, create_protocol, descriptor_share=_DESCRIPTOR_SHARE, keep_alive_s=_KEEP_ALIVE_S
        ).start()

    asyncio.run_coroutine_threadsafe(start(), _background_loop()).result()


def _unmapped(host: str) -> str:
    """A listener on both families sees an IPv4 peer as `::ffff:a.b.c.d`."""
    return host.removeprefix("::ffff:") if "." in host else host


class BootstrapClient:
    """Each method calls `done` once, on another thread. Only allowed addresses are dialled or returned."""

    def __init__(self, trust: Trust, allowed: AllowedPeers) -> None:
        self._trust = trust
        self._allowed = allowed
        self._loop = _background_loop()

    def look_up(self, address: Address, done: Callable[[Route | NoRoute], None]) -> None:
        """The route's `rank_ip` and its witnesses' hosts are then IP addresses."""
        self._start(self._fetch_route(address), done)

    def resolve_targets(self, targets: list[Target], done: Callable[[list[Target] | NoRoute], None]) -> None:
        """The same targets, with IP addresses."""
        self._start(self._reach(targets), done)

    def has_exited(self, address: Address, boot_id: str, done: Callable[[bool], None]) -> None:
        """True only on proof: the port refuses the connection, or answers with another boot id."""

        def judge(found: _BootId | NoRoute) -> None:
            done(found.refused if isinstance(found, NoRoute) else found.boot_id != boot_id)

        self._start(self._fetch_boot_id(address), judge)

    def _start(self, fetch: Coroutine[None, None, T], done: Callable[[T | NoRoute], None]) -> None:
        future = asyncio.run_coroutine_threadsafe(_or_no_route(fetch), self._loop)
        future.add_done_callback(lambda finished: done(finished.result()))

    async def _fetch_route(self, address: Address) -> Route:
        server = await self._resolved(address)
        route = await _get(server, "/route", Route, Challenge(self._trust, "/route"))
        self._trust.credentials_for(route.public_keys)  # raises here, so that dialling cannot

        async def seen_from_here(advertised: Address) -> Address:
            return await self._resolved(
                Address(reachable_host(advertised.host, server.host), advertised.port)
            )

        control = await seen_from_here(Address(route.rank_ip, route.rank_port))
        witnesses = [Witness(await seen_from_here(each.address), each.boot_id) for each in route.witnesses]
        await asyncio.gather(*map(self._hear_from, witnesses))
        return msgspec.structs.replace(route, rank_ip=control.host, witnesses=witnesses)

    async def _reach(self, targets: list[Target]) -> list[Target]:
        ips = {address: await self._resolved(address) for target in targets for address in target.addresses}
        targets = [target.with_addresses(ips.__getitem__) for target in targets]
        await asyncio.gather(*(self._hear_from(target.witness) for target in targets))
        return targets

    async def _hear_from(self, witness: Witness) -> None:
        """A port that a firewall refuses from the start would later pass for a process that has ended."""
        found = await _or_no_route(self._fetch_boot_id(witness.address), LOOKUP_TIMEOUT_S / 2)
        if found != _BootId(witness.boot_id):
            raise SetupError(
                f"one of its ranks does not answer at {witness.address}; "
                "open its --disaggregation-control-port, and check its --advertise-host"
            )

    async def _fetch_boot_id(self, address: Address) -> _BootId:
        """Needs no key: the next process on a port may have another, and a refusal is unsigned too."""
        return await _get(await self._resolved(address), "/boot_id", _BootId, None)

    async def _resolved(self, address: Address) -> Address:
        ip = await asyncio.to_thread(resolve, address.host)
        if reason := self._allowed.refusal(ip):
            raise SetupError(reason)
        return Address(ip, address.port)


async def _get(server: Address, path: str, kind: type[T], challenge: Challenge | None) -> T:
    async with (
        aiohttp.ClientSession(
            headers=challenge.headers if challenge else None, auto_decompress=False
        ) as session,
        session.get(server.url + path, allow_redirects=False) as reply,
    ):
        if reply.status in (200, 403) and 0 < (reply.content_length or 0) <= _MAX_ROUTE_BYTES:
            body = await reply.read()
            if challenge is not None:
                challenge.check(reply.headers, body)  # which explains a 403 too
            if reply.status == 200:
                return msgspec.json.decode(body, type=kind)
        raise SetupError(f"it answered with status {reply.status} and no route")


async def _or_no_route(fetch: Coroutine[None, None, T], timeout_s: float = LOOKUP_TIMEOUT_S) -> T | NoRoute:
    try:
        async with asyncio.timeout(timeout_s):
            return await fetch
    except TimeoutError:
        return NoRoute(f"it did not answer within {timeout_s:g} s")
    except (aiohttp.ClientError, OSError, SetupError, msgspec.DecodeError, ValueError) as error:
        return NoRoute(str(error), refused=getattr(error, "errno", None) == errno.ECONNREFUSED)
