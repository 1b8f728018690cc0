"""Asks a router for its report, and prints it."""

import asyncio
import signal

import msgspec
from rich.console import Console

from ...common.auth.route_access import bearer
from ...common.config.server import API_KEY_VARIABLE, ServerSettings
from ...common.errors import SetupError
from ...common.net.http_client import CALL_ERRORS, Origin, explain, open_session, read_at_most
from ...router.status.report import StatusReport
from .settings import StatusSettings
from .tables import tables_of

_TIMEOUT_S = 10.0
_MAX_REPORT_BYTES = 2**25
_WIDTH_IN_A_PIPE = 200


def run_status(settings: StatusSettings) -> None:
    """Raises `SetupError` unless the cluster can serve a request."""
    router = Origin.parse(settings.url, "--url")
    try:
        report = asyncio.run(_fetch(router, settings))
    except SetupError as error:
        raise SetupError(f"no status from {router}: {error}") from None
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as under `| head`
    if settings.json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        Console(width=None if Console().is_terminal else _WIDTH_IN_A_PIPE).print(tables_of(report))
    if report.state == "unavailable":
        raise SetupError("the cluster cannot serve a request")


async def _fetch(router: Origin, settings: StatusSettings) -> StatusReport:
    url, headers = f"{router}/status.json", bearer(settings.api_key)
    try:
        async with (
            open_session(ServerSettings(ssl_ca_certs=settings.ssl_ca_certs), _TIMEOUT_S) as http,
            http.get(url, headers=headers, allow_redirects=False) as reply,
        ):
            status, body = reply.status, await read_at_most(reply.content, _MAX_REPORT_BYTES)
    except CALL_ERRORS as error:
        raise explain(error) from None
    if status == 401:
        raise SetupError(f"its API key is missing or wrong; give it in {API_KEY_VARIABLE} or --api-key")
    if status == 503:
        raise SetupError("it answers with status 503, as it does while it starts")
    try:
        return msgspec.json.decode(body, type=StatusReport)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise SetupError(
            f"it is not a Twostroke router (/status.json gave status {status} and no report); "
            "a worker has /metrics instead"
        ) from None
