"""How a worker with `--pdlb-url` joins a router: the body of `POST /register`, and the loop that sends it.

The router's side is `router/workers/registration.py`.
"""

import asyncio
import logging
from typing import Annotated

import aiohttp
import msgspec

from ..auth.cluster_key import ClusterKeys
from ..auth.local_token import local_token_headers
from ..auth.route_access import bearer
from ..auth.signed_http import Challenge
from ..config.server import WorkerSettings
from ..errors import SetupError
from ..net.address import Address, is_wildcard, local_ip_towards
from ..net.http_client import CALL_ERRORS, NotUpError, Origin, open_session, read_at_most, to_setup_error
from .engine import Id
from .engine import WorkerRole as WorkerRole
from .worker_info import WorkerInfo

REPEAT_S = 3.0
_FIRST_RETRY_S = 0.2
_TIMEOUT_S = 30.0  # long, because the router calls this worker back before it replies
_MAX_REPLY_BYTES = 2**16

BootstrapPort = Annotated[int, msgspec.Meta(ge=1, le=65535)]

log = logging.getLogger(__name__)


class Registration(msgspec.Struct, frozen=True):
    """Worker to router: the body of `POST /register`. It has SGLang's fields, and adds `boot_id`."""

    mode: WorkerRole
    registry_url: str  # the URL of the worker's own HTTP server
    bootstrap_port: BootstrapPort | None = None  # the port of a prefill worker's bootstrap server
    boot_id: Id | None = None  # set by a worker that repeats its registration for as long as it runs


async def stay_registered(settings: WorkerSettings, info: WorkerInfo, cluster_keys: ClusterKeys) -> None:
    """Registers every `REPEAT_S`, so that a router that has restarted learns of this worker again.

    `settings.port` must be the port that was really bound. An outcome is logged only when it changes.
    """
    assert settings.pdlb_url
    router = Origin.parse(settings.pdlb_url, "--pdlb-url")
    last_outcome, delay_s = "", _FIRST_RETRY_S
    async with open_session(settings, _TIMEOUT_S) as http:
        while True:
            try:
                reply = await _register(http, router, settings, info, cluster_keys)
                if not reply:  # SGLang's load balancer, which would add this worker again at each repeat
                    log.info("registered with %s", router)
                    return
                level, outcome, delay_s = logging.INFO, f"registered with {router}", REPEAT_S
            except SetupError as error:
                level = logging.INFO if isinstance(error, NotUpError) else logging.WARNING
                outcome, delay_s = f"not registered with {router}: {error}", min(2 * delay_s, REPEAT_S)
            if outcome != last_outcome:
                log.log(level, "%s", last_outcome := outcome)
            await asyncio.sleep(delay_s)


async def _register(
    http: aiohttp.ClientSession,
    router: Origin,
    settings: WorkerSettings,
    info: WorkerInfo,
    cluster_keys: ClusterKeys,
) -> bytes:
    """Sends one registration, and returns the reply's body. Raises `SetupError` unless the status is 200."""
    assert info.disaggregation_mode != "null"
    try:
        host = settings.advertise_host or settings.host
        if is_wildcard(host):
            host = await asyncio.to_thread(local_ip_towards, router.address)
        url = str(Origin(Address(host, settings.port.first), settings.scheme))
        body = msgspec.json.encode(
            Registration(info.disaggregation_mode, url, info.disaggregation_bootstrap_port, info.boot_id)
        )
        headers = Challenge(cluster_keys, "/register", body).headers | {"Content-Type": "application/json"}
        headers |= bearer(settings.admin_api_key or (None if cluster_keys.keys else settings.api_key))
        if settings.api_key and not (settings.admin_api_key or cluster_keys.keys):
            headers |= await asyncio.to_thread(local_token_headers, router.host)
        endpoint = f"{router}/register"
        async with http.post(endpoint, data=body, headers=headers, allow_redirects=False) as response:
            reply = await read_at_most(response.content, _MAX_REPLY_BYTES)
    except CALL_ERRORS as error:
        raise to_setup_error(error) from None
    if response.status != 200:
        error_type = NotUpError if response.status == 503 else SetupError
        raise error_type(
            f"it answers with status {response.status}: {reply[:500].decode(errors='replace')!r}"
        )
    return reply
