"""Lightweight SSE clients for `streams.py`. They only count and time events, so thousands fit on one core."""

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import httptools

_RAMP_TIMEOUT_S = 120


class Api(NamedTuple):
    """How to ask one API for a stream, and how to recognise its events without parsing them."""

    path: bytes
    messages_field: str
    limit_field: str
    token_marker: bytes  # occurs once in each event that holds a token
    end_marker: bytes  # occurs only in an answer that has reached its token limit


APIS = {
    "Chat": Api(b"/v1/chat/completions", "messages", "max_tokens", b'"delta":', b'"finish_reason":"length"'),
    "Responses": Api(
        b"/v1/responses",
        "input",
        "max_output_tokens",
        b"event: response.output_text.delta",
        b"event: response.incomplete",
    ),
    "Messages": Api(
        b"/v1/messages",
        "messages",
        "max_tokens",
        b"event: content_block_delta",
        b'"stop_reason":"max_tokens"',
    ),
}


@dataclass
class StreamStats:
    """Totals over all the streams."""

    tokens: int = 0
    num_started: int = 0  # connections that have had a token
    max_itl_s: float = 0.0


class _Reader(asyncio.Protocol):
    """One HTTP connection, which streams one answer after another."""

    def __init__(self, stats: StreamStats, api: Api) -> None:
        self._stats = stats
        self._api = api
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()
        self._last_parts: deque[bytes] = deque(maxlen=4)
        self._last_at = 0.0

    async def stream_answer(self, transport: asyncio.WriteTransport, prompt: str, tokens: int) -> None:
        api = self._api
        fields = {api.messages_field: [{"role": "user", "content": prompt}], api.limit_field: tokens}
        body = json.dumps({"model": "stand-in", "stream": True} | fields).encode()
        head = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n" % api.path
        self._last_parts.clear()
        self._ended.clear()
        transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        await self._ended.wait()
        if api.end_marker not in (ending := b"".join(self._last_parts)):
            raise RuntimeError(f"an answer ended before its {tokens} tokens, with {ending!r}")

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    def on_body(self, part: bytes) -> None:
        stats, now = self._stats, time.perf_counter()
        if self._last_parts:
            stats.max_itl_s = max(stats.max_itl_s, now - self._last_at)
        elif not self._last_at:
            stats.num_started += 1
        stats.tokens += part.count(self._api.token_marker)
        self._last_parts.append(part)
        self._last_at = now

    def on_message_complete(self) -> None:
        self._ended.set()


@contextlib.asynccontextmanager
async def streaming(
    url: str, streams: int, prompt: str, tokens: int, ramp_s: float, api: Api = APIS["Chat"]
) -> AsyncIterator[StreamStats]:
    """Opens the streams evenly over `ramp_s`, and replaces each as it ends. A short answer is an error."""
    stats, address = StreamStats(), urlsplit(url)

    async def read(delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        transport, reader = await asyncio.get_running_loop().create_connection(
            lambda: _Reader(stats, api), address.hostname or "", address.port or 80
        )
        with contextlib.closing(transport):
            while not transport.is_closing():
                await reader.stream_answer(transport, prompt, tokens)
        raise RuntimeError(f"{url} closed a connection")

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(read(ramp_s * index / streams)) for index in range(streams)]
        async with asyncio.timeout(ramp_s + _RAMP_TIMEOUT_S):
            while stats.num_started < streams:
                await asyncio.sleep(0.01)
        yield stats
        for task in tasks:
            task.cancel()
