"""`twostroke scale` sets the pool sizes through the router's `/pools` route, and waits for the workers."""

import asyncio
import time

import aiohttp
import msgspec

from ...common.auth.local_token import local_token_headers
from ...common.auth.route_access import bearer
from ...common.config.server import ServerSettings
from ...common.errors import SetupError
from ...common.net.http_client import CALL_ERRORS, Origin, open_session, read_at_most, to_setup_error
from ...common.protocol.scaling import NOT_ON_RAY, ROLES, Member, Pools, Sizes
from .settings import ScaleSettings

_POLL_S = 0.25
_TIMEOUT_S = 30.0
_MAX_REPLY_BYTES = 2**20


class _Refusal(msgspec.Struct):
    message: str


async def run_scale(settings: ScaleSettings) -> None:
    """Applies the sizes if any are given, and then prints the pools."""
    router, sizes = Origin.parse(settings.url, "--url"), Sizes(settings.prefill, settings.decode)
    async with open_session(ServerSettings(ssl_ca_certs=settings.ssl_ca_certs), _TIMEOUT_S) as http:
        http.headers.update(bearer(settings.admin_api_key or settings.api_key))
        pools = await _call(http, router)
        if sizes != Sizes():
            if settings.api_key and not settings.admin_api_key:
                http.headers.update(local_token_headers(router.host))
            deadline, known = time.monotonic() + settings.timeout_s, set(_members(pools))
            pools = await _call(http, router, sizes)
            while settings.timeout_s and (pending := _unsettled(pools, sizes)):
                for member in pending:
                    if member not in known:
                        print(_line(member), flush=True)
                known.update(pending)
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"the sizes are set, but after {settings.timeout_s:g} s {_line(pending[0])}"
                    )
                await asyncio.sleep(_POLL_S)
                pools = await _call(http, router)
    for role in ROLES:
        pool = pools.of(role)
        print(f"{role}: {pool.size} (from {pool.min} to {pool.max})")
        for member in pool.workers:
            print(f"  {_line(member)}")


def _members(pools: Pools) -> list[Member]:
    return [member for role in ROLES for member in pools.of(role).workers]


def _unsettled(pools: Pools, sizes: Sizes) -> list[Member]:
    """Returns the resized pools' workers that are not ready. Raises `SetupError` if one failed to start."""
    members = [member for role in ROLES if getattr(sizes, role) for member in pools.of(role).workers]
    for member in members:
        if member.state == "failing":
            raise SetupError(f"the sizes are set and `up` keeps trying, but {_line(member)}")
    return [member for member in members if member.state != "ready"]


def _line(member: Member) -> str:
    text = f"{member.name} is {member.state}{f' at {member.url}' if member.url else ''}"
    return f"{text}: {member.problem}" if member.problem else text


async def _call(http: aiohttp.ClientSession, router: Origin, sizes: Sizes | None = None) -> Pools:
    """Reads the pools from the router, after setting `sizes` if they are given."""
    # A resize has no total time-out here, because `up --placement-timeout-secs` bounds it.
    timeout = aiohttp.ClientTimeout(connect=_TIMEOUT_S) if sizes else http.timeout
    method, body = ("POST", msgspec.to_builtins(sizes)) if sizes else ("GET", None)
    try:
        async with http.request(
            method, f"{router}/pools", json=body, timeout=timeout, allow_redirects=False
        ) as response:
            reply = await read_at_most(response.content, _MAX_REPLY_BYTES)
    except CALL_ERRORS as error:
        raise SetupError(f"the router at {router}: {to_setup_error(error)}") from None
    if response.status in (404, 405):  # The URL is a `--mini-lb` router or a worker.
        raise SetupError(NOT_ON_RAY)
    try:
        if response.ok:
            return msgspec.json.decode(reply, type=Pools)
        message = msgspec.json.decode(reply, type=_Refusal).message
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise SetupError(f"{router} does not answer as a router does (status {response.status})") from None
    hint = "; `scale` sends $TWOSTROKE_ADMIN_API_KEY, or else $TWOSTROKE_API_KEY"
    raise SetupError(message + (hint if response.status in (401, 403) else ""))
