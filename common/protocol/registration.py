"""How a worker announces itself to a router: the body of `POST /register`, and the worker's side of it."""

import asyncio
import logging
import socket
from typing import Annotated

import aiohttp
import msgspec

from ..auth.cluster_key import Trust
from ..auth.local_token import local_token_headers
from ..auth.route_access import bearer
from ..auth.signed_http import Challenge
from ..config.server import WorkerSettings
from ..errors import SetupError
from ..net.address import Address, is_wildcard, resolve
from ..net.http_client import CALL_ERRORS, NotUpError, Origin, explain, open_session, read_at_most
from .engine import Id
from .engine import WorkerRole as WorkerRole
from .worker_info import WorkerInfo

REPEAT_S = 3.0
_FIRST_RETRY_S = 0.2
_TIMEOUT_S = 30.0  # the router asks this worker something before it answers
_MAX_REPLY_BYTES = 2**16

BootstrapPort = Annotated[int, msgspec.Meta(ge=1, le=65535)]

log = logging.getLogger(__name__)


class Registration(msgspec.Struct, frozen=True):
    mode: WorkerRole
    registry_url: str
    bootstrap_port: BootstrapPort | None = None
    boot_id: Id | None = None  # from a worker that repeats its registration for as long as it lives


async def stay_registered(settings: WorkerSettings, info: WorkerInfo, trust: Trust) -> None:
    """Repeats the registration, so that a router that restarts learns of this worker again.

    The settings name the port that was bound.
    """
    assert settings.pdlb_url
    router = Origin.parse(settings.pdlb_url, "--pdlb-url")
    last_news, delay_s = "", _FIRST_RETRY_S
    async with open_session(settings, _TIMEOUT_S) as http:
        while True:
            try:
                reply = await _register(http, router, settings, info, trust)
                if not reply:  # SGLang's own balancer, which would list this worker again with each repeat
                    log.info("registered with %s", router)
                    return
                level, news, delay_s = logging.INFO, f"registered with {router}", REPEAT_S
            except SetupError as error:
                level = logging.INFO if isinstance(error, NotUpError) else logging.WARNING
                news, delay_s = f"not registered with {router}: {error}", min(2 * delay_s, REPEAT_S)
            if news != last_news:
                log.log(level, "%s", last_news := news)
            await asyncio.sleep(delay_s)


async def _register(
    http: aiohttp.ClientSession,
    router: Origin,
    settings: WorkerSettings,
    info: WorkerInfo,
    trust: Trust,
) -> bytes:
    assert info.disaggregation_mode != "null"
    try:
        host = settings.advertise_host or settings.host
        if is_wildcard(host):
            host = await asyncio.to_thread(_own_ip_towards, router.address)
        url = str(Origin(Address(host, settings.port.first), settings.scheme))
        body = msgspec.json.encode(
            Registration(info.disaggregation_mode, url, info.disaggregation_bootstrap_port, info.boot_id)
        )
        headers = Challenge(trust, "/register", body).headers | {"Content-Type": "application/json"}
        headers |= bearer(settings.admin_api_key or (None if trust.keys else settings.api_key))
        if settings.api_key and not (settings.admin_api_key or trust.keys):
            headers |= await asyncio.to_thread(local_token_headers, router.host)
        async with (
            http.post(f"{router}/register", data=body, headers=headers, allow_redirects=False) as response,
        ):
            reply = await read_at_most(response.content, _MAX_REPLY_BYTES)
    except CALL_ERRORS as error:
        raise explain(error) from None
    if response.status != 200:
        kind = NotUpError if response.status == 503 else SetupError
        raise kind(f"it answers with status {response.status}: {reply[:500].decode(errors='replace')!r}")
    return reply


def _own_ip_towards(peer: Address) -> str:
    """Connecting a datagram socket chooses the interface, and sends nothing."""
    ip = resolve(peer.host)
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.connect((ip, peer.port))
        return str(sock.getsockname()[0])
