"""The benchmark's HTTP client. It streams requests at a fixed rate or concurrency, and times each token."""

import asyncio
import time
from collections.abc import Callable, Coroutine

import aiohttp
import msgspec
from msgspec import Struct

from ...common.auth.route_access import bearer
from ...common.errors import SetupError
from ...common.net.http_client import to_setup_error
from ...common.net.tls import client_context
from .results import BenchResult, Trace, summarise
from .settings import BenchSettings
from .workload import PlannedRequest, plan_requests

_MAX_ERROR_CHARS = 200
Send = Callable[[PlannedRequest, float], Coroutine[None, None, Trace]]


class _Delta(Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    def carries_token(self) -> bool:
        """Whether the event stands for a token. An event that only opens or closes the response does not.

        Any other event without text counts, because a token can be part of a character.
        """
        delta = self.delta or _Delta()
        return bool(self.text or delta.content or delta.reasoning_content) or not (
            delta.role or self.finish_reason
        )


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_decode_event = msgspec.json.Decoder(_Event).decode


def open_session(api_key: str | None, ssl_ca_certs: str | None, timeout_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A connection limit would queue requests in the client, and hide the server's own queueing.
        connector=aiohttp.TCPConnector(limit=0, ssl=client_context(ssl_ca_certs) or True),
        timeout=aiohttp.ClientTimeout(sock_connect=timeout_s, sock_read=timeout_s),
        headers={"Content-Type": "application/json", **bearer(api_key)},
    )


async def stream_request(session: aiohttp.ClientSession, url: str, body: bytes, started_s: float) -> Trace:
    """Sends one request and returns its trace. A failure is recorded in the trace, and is not raised."""
    trace = Trace(started_s)
    try:
        async with session.post(url, data=body, allow_redirects=False) as response:
            if response.status == 200:
                trace.error = await _read_events(response, trace)
            else:
                trace.error = await describe_http_error(response)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError) as error:
        trace.error = describe_error(error)
    trace.ended_s = time.perf_counter()
    return trace


async def _read_events(response: aiohttp.ClientResponse, trace: Trace) -> str | None:
    """Records the SSE stream's token times and usage in the trace. Returns an error message, or None."""
    finished = False
    async for line in response.content:
        now_s = time.perf_counter()
        data = line[5:].strip() if line.startswith(b"data:") else b""
        if data in (b"", b"[DONE]"):
            continue
        try:
            event = _decode_event(data)
        except msgspec.DecodeError as error:
            return f"malformed event: {error}"
        if event.error is not None:
            return f"error in the stream: {_short_message(event.error)}"
        for choice in event.choices or ():
            finished = finished or choice.finish_reason is not None
            if choice.carries_token() or (finished and not trace.token_times_s):
                trace.token_times_s.append(now_s)
        if usage := event.usage:
            trace.prompt_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens
            trace.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
    trace.output_tokens = trace.output_tokens or len(trace.token_times_s)
    return None if finished else "the stream ended without a finish reason"


async def describe_http_error(response: aiohttp.ClientResponse) -> str:
    """Returns one line with the status and the error message of a failed response."""
    text = await response.text(errors="replace")
    try:
        message = _short_message(msgspec.json.decode(text))
    except msgspec.DecodeError:
        message = _short_message(text)
    return f"HTTP {response.status}: {message}"


def describe_error(error: Exception) -> str:
    """Returns one line that describes a connection error or a timeout."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return _short_message(to_setup_error(error))
    text = "timed out" if isinstance(error, TimeoutError) else str(error)
    return _short_message(text or type(error).__name__)


def _short_message(error: object) -> str:
    """Extracts one short line from any of the error formats that servers use."""
    while isinstance(error, dict) and (
        inner := error.get("error") or error.get("message") or error.get("detail")
    ):
        error = inner
    return " ".join(str(error).split())[:_MAX_ERROR_CHARS]


async def run_bench(settings: BenchSettings, on_done: Callable[[], None] = lambda: None) -> BenchResult:
    """Runs one benchmark, and calls `on_done` after each measured request.

    Raises `SetupError` if the server is unreachable or a warm-up request fails.
    """
    model = await resolve_model(settings)
    warmup, measured = plan_requests(settings, model)
    return summarise(settings, model, await send_requests(settings, warmup, measured, on_done))


async def send_requests(
    settings: BenchSettings,
    warmup: list[PlannedRequest],
    measured: list[PlannedRequest],
    on_done: Callable[[], None] = lambda: None,
) -> list[Trace]:
    """Sends the warm-up requests and then the measured ones. Returns the latter's traces by start time."""
    url = settings.api_url + ("/chat/completions" if settings.endpoint == "chat" else "/completions")
    async with open_session(settings.api_key, settings.ssl_ca_certs, settings.timeout_s) as session:
        for request in warmup:
            if error := (await stream_request(session, url, request.body, time.perf_counter())).error:
                raise SetupError(f"the warm-up request to {url} failed: {error}")

        async def send(request: PlannedRequest, started_s: float) -> Trace:
            trace = await stream_request(session, url, request.body, started_s)
            on_done()
            return trace

        if settings.rate:
            traces = await _at_rate(send, measured)
        else:
            traces = await _at_concurrency(send, measured, settings.concurrency or 1)
    return sorted(traces, key=lambda trace: trace.started_s)


async def _at_rate(send: Send, requests: list[PlannedRequest]) -> list[Trace]:
    """Sends each request at its arrival time, however many are still running (open loop)."""
    began_s = time.perf_counter()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for request in requests:
            due_s = began_s + request.arrival_s
            await asyncio.sleep(due_s - time.perf_counter())
            # A request that is sent late is timed from when it was due, to avoid coordinated omission.
            tasks.append(group.create_task(send(request, min(due_s, time.perf_counter()))))
    return [task.result() for task in tasks]


async def _at_concurrency(send: Send, requests: list[PlannedRequest], concurrency: int) -> list[Trace]:
    """Sends the next request whenever one finishes (closed loop)."""
    waiting = iter(requests)

    async def client() -> list[Trace]:
        return [await send(request, time.perf_counter()) for request in waiting]

    by_client = await asyncio.gather(*(client() for _ in range(min(concurrency, len(requests)))))
    return [trace for traces in by_client for trace in traces]


async def resolve_model(settings: BenchSettings) -> str:
    """Returns `--model`, or else the first model that the server lists."""
    if settings.model:
        return settings.model
    url = f"{settings.api_url}/models"
    try:
        async with (
            open_session(settings.api_key, settings.ssl_ca_certs, settings.timeout_s) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise SetupError(f"{url} gave {await describe_http_error(response)}; name one with --model")
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot reach {url}: {describe_error(error)}") from None
    except (msgspec.DecodeError, LookupError, TypeError):
        raise SetupError(f"{url} lists no model; name one with --model") from None
