"""Sends one request and times the events of its answer."""

import time
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
import msgspec
from msgspec import Struct

from ...common.net.http_client import explain
from ...common.net.tls import client_context

_MAX_ERROR_CHARS = 200


class _Delta(Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    def carries_token(self) -> bool:
        """An event without text counts too (half a character), unless it only opens or ends the answer."""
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


@dataclass
class Trace:
    """What the client saw of one request. Times are `time.perf_counter` readings."""

    started_s: float
    ended_s: float = 0.0
    token_times_s: list[float] = field(default_factory=list)
    prompt_tokens: int = 0  # as the server counts them; 0 if it does not say
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def gaps_ms(self) -> list[float]:
        return [(later - earlier) * 1000 for earlier, later in pairwise(self.token_times_s)]


def open_session(api_key: str | None, ssl_ca_certs: str | None, timeout_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A limit would queue requests here, not in the server.
        connector=aiohttp.TCPConnector(limit=0, ssl=client_context(ssl_ca_certs) or True),
        timeout=aiohttp.ClientTimeout(sock_connect=timeout_s, sock_read=timeout_s),
        headers={"Content-Type": "application/json"}
        | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
    )


async def stream_request(session: aiohttp.ClientSession, url: str, body: bytes, started_s: float) -> Trace:
    """A failure of the request is recorded, not raised."""
    trace = Trace(started_s)
    try:
        async with session.post(url, data=body, allow_redirects=False) as response:
            if response.status == 200:
                trace.error = await _read_events(response, trace)
            else:
                trace.error = await describe_refusal(response)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError) as error:
        trace.error = describe_error(error)
    trace.ended_s = time.perf_counter()
    return trace


async def _read_events(response: aiohttp.ClientResponse, trace: Trace) -> str | None:
    """Fills in the trace, and returns what went wrong, if anything did."""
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
            return f"error in the stream: {_message(event.error)}"
        for choice in event.choices or ():
            finished = finished or choice.finish_reason is not None
            if choice.carries_token() or (finished and not trace.token_times_s):
                trace.token_times_s.append(now_s)
        if usage := event.usage:
            trace.prompt_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens
            trace.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
    trace.output_tokens = trace.output_tokens or len(trace.token_times_s)
    return None if finished else "the stream ended without a finish reason"


async def describe_refusal(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    try:
        message = _message(msgspec.json.decode(text))
    except msgspec.DecodeError:
        message = _message(text)
    return f"HTTP {response.status}: {message}"


def describe_error(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return _message(explain(error))
    return _message("timed out" if isinstance(error, TimeoutError) else str(error) or type(error).__name__)


def _message(error: object) -> str:
    """One short line from any of the error shapes that servers use."""
    while isinstance(error, dict) and (
        inner := error.get("error") or error.get("message") or error.get("detail")
    ):
        error = inner
    return " ".join(str(error).split())[:_MAX_ERROR_CHARS]
