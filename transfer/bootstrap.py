"""The bootstrap server, where a decode worker learns how to reach a prefill worker, and its client.

Rank 0 of a prefill worker serves `GET /route`. Every rank of every worker serves `GET /boot_id`, on a port
that is its liveness endpoint (`Witness` in the messages). These servers run inside the rank's own process. So
when a port that has answered refuses a connection, or shows another boot id, the process that could write KV
pages has exited.
"""

import asyncio
import errno
import logging
import operator
import socket
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, TypeVar

import aiohttp
import msgspec
from aiohttp import web

from ..common.auth.allowed_peers import AllowedPeers
from ..common.auth.cluster_key import ClusterKeys, PublicKeys
from ..common.auth.signed_http import Challenge, refusal, reply_headers
from ..common.errors import SetupError
from ..common.net.address import Address, Port, reachable_host, resolve
from ..common.net.http_connections import HttpListener, aiohttp_protocol_factory
from ..common.net.reactor import Post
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
    """The body of `GET /route`: how to reach a prefill worker, and its other ranks' liveness endpoints."""

    boot_id: Id
    identity: Identity
    rank_ip: str  # the host and port of the control socket
    rank_port: Port
    seen_host: str = ""  # the client's own address, which it needs if it listens on a wildcard
    witnesses: Annotated[list[Witness], msgspec.Meta(max_length=64)] = msgspec.field(default_factory=list)
    public_keys: PublicKeys | None = None  # the server sets it if there is a cluster key


@dataclass(frozen=True)
class NoRoute:
    """Why a request to a bootstrap server or a liveness endpoint failed."""

    reason: str
    refused: bool = False  # the port refused the connection


def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bootstrap", daemon=True).start()
    return loop


def serve_bootstrap(listener: socket.socket, route: Route, cluster_keys: ClusterKeys) -> None:
    """Serves `/route`, `/boot_id` and `/health` on a background thread until the process exits."""
    route = msgspec.structs.replace(route, public_keys=cluster_keys.public_keys)

    async def get_route(request: web.Request) -> web.Response:
        client_host = _unmapped(request.remote or "")
        if reason := refusal(cluster_keys, "/route", request.headers):
            log.warning("refused the route to %s: %s", client_host, reason)
            status, body = 403, msgspec.json.encode({"error": "the cluster keys do not match"})
        else:
            status, body = 200, msgspec.json.encode(msgspec.structs.replace(route, seen_host=client_host))
        headers = reply_headers(cluster_keys, "/route", request.headers, body)
        return web.Response(status=status, body=body, headers=headers, content_type="application/json")

    _serve(listener, route.boot_id, web.get("/route", get_route))


def serve_liveness_endpoint(listener: socket.socket, boot_id: str) -> None:
    """Serves only `/boot_id` and `/health`, which show a peer that this process has not exited."""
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
    """Turns `::ffff:a.b.c.d`, which is how a dual-stack listener sees an IPv4 peer, into `a.b.c.d`."""
    return host.removeprefix("::ffff:") if "." in host else host


class BootstrapClient:
    """Queries bootstrap servers and liveness endpoints on a background thread.

    Each method calls `done` once, through `post`. The client connects to, and returns, only addresses that
    `--allowed-peers` permits.
    """

    def __init__(self, cluster_keys: ClusterKeys, allowed: AllowedPeers, post: Post = operator.call) -> None:
        self._cluster_keys = cluster_keys
        self._allowed = allowed
        self._post = post
        self._loop = _background_loop()

    def look_up(self, address: Address, done: Callable[[Route | NoRoute], None]) -> None:
        """Fetches a prefill worker's route, resolves its hosts, and checks that its ranks answer."""
        self._start(self._fetch_route(address), done)

    def resolve_targets(self, targets: list[Target], done: Callable[[list[Target] | NoRoute], None]) -> None:
        """Resolves the hosts of a decode worker's ranks to IP addresses, and checks that the ranks answer."""
        self._start(self._resolve_targets(targets), done)

    def has_exited(self, address: Address, boot_id: str, done: Callable[[bool], None]) -> None:
        """Reports True only on proof: the port refuses the connection, or shows another boot id."""

        def on_reply(found: _BootId | NoRoute) -> None:
            done(found.refused if isinstance(found, NoRoute) else found.boot_id != boot_id)

        self._start(self._fetch_boot_id(address), on_reply)

    def _start(self, fetch: Coroutine[None, None, T], done: Callable[[T | NoRoute], None]) -> None:
        future = asyncio.run_coroutine_threadsafe(_or_no_route(fetch), self._loop)
        future.add_done_callback(lambda _: self._post(lambda: done(future.result())))

    async def _fetch_route(self, address: Address) -> Route:
        server = await self._resolve(address)
        route = await _get(server, "/route", Route, Challenge(self._cluster_keys, "/route"))
        # Check the peer's keys here, where an error becomes a `NoRoute`. `ControlClient.connect` makes the
        # same call later, and must not raise.
        self._cluster_keys.credentials_for(route.public_keys)

        async def as_seen(given: Address) -> Address:
            return await self._resolve(Address(reachable_host(given.host, server.host), given.port))

        control = await as_seen(Address(route.rank_ip, route.rank_port))
        witnesses = [Witness(await as_seen(each.address), each.boot_id) for each in route.witnesses]
        await asyncio.gather(*map(self._require_answer, witnesses))
        return msgspec.structs.replace(route, rank_ip=control.host, witnesses=witnesses)

    async def _resolve_targets(self, targets: list[Target]) -> list[Target]:
        ips = {address: await self._resolve(address) for target in targets for address in target.addresses}
        targets = [target.with_addresses(ips.__getitem__) for target in targets]
        await asyncio.gather(*(self._require_answer(target.witness) for target in targets))
        return targets

    async def _require_answer(self, witness: Witness) -> None:
        """Raises unless the rank's liveness endpoint answers.

        Without this check, a port that a firewall refuses would later look like the exit of that rank.
        """
        found = await _or_no_route(self._fetch_boot_id(witness.address), LOOKUP_TIMEOUT_S / 2)
        if found != _BootId(witness.boot_id):
            raise SetupError(
                f"one of its ranks does not answer at {witness.address}; "
                "open its --disaggregation-control-port, and check its --advertise-host"
            )

    async def _fetch_boot_id(self, address: Address) -> _BootId:
        """Fetches the boot id without the cluster key, which the next process on the port may lack."""
        return await _get(await self._resolve(address), "/boot_id", _BootId, None)

    async def _resolve(self, address: Address) -> Address:
        """Resolves the host to an IP address, and raises unless `--allowed-peers` permits that address."""
        ip = await asyncio.to_thread(resolve, address.host)
        if reason := self._allowed.refusal(ip):
            raise SetupError(reason)
        return Address(ip, address.port)


async def _get(server: Address, path: str, kind: type[T], challenge: Challenge | None) -> T:
    headers = challenge.headers if challenge else None
    session = aiohttp.ClientSession(headers=headers, auto_decompress=False)
    async with session, session.get(server.url + path, allow_redirects=False) as reply:
        if reply.status in (200, 403) and 0 < (reply.content_length or 0) <= _MAX_ROUTE_BYTES:
            body = await reply.read()
            if challenge is not None:
                challenge.check(reply.headers, body)  # this also explains a 403
            if reply.status == 200:
                return msgspec.json.decode(body, type=kind)
        raise SetupError(
            f"it answered GET {path} with status {reply.status} and no usable body; check the port"
        )


async def _or_no_route(fetch: Coroutine[None, None, T], timeout_s: float = LOOKUP_TIMEOUT_S) -> T | NoRoute:
    try:
        async with asyncio.timeout(timeout_s):
            return await fetch
    except TimeoutError:
        return NoRoute(f"it did not answer within {timeout_s:g} s")
    except (aiohttp.ClientError, OSError, SetupError, msgspec.DecodeError, ValueError) as error:
        return NoRoute(str(error), refused=getattr(error, "errno", None) == errno.ECONNREFUSED)
