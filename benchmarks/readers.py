"""Lightweight SSE clients for `streams.py`. They only count and time events, so thousands fit on one core."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import httptools

_RAMP_TIMEOUT_S = 120


@dataclass
class StreamStats:
    """Totals over all the streams."""

    tokens: int = 0
    num_started: int = 0  # connections that have had a token
    max_itl_s: float = 0.0


class _Reader(asyncio.Protocol):
    """One HTTP connection, which streams one chat completion after another."""

    def __init__(self, stats: StreamStats) -> None:
        self._stats = stats
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()
        self._lines = 0
        self._last_part = b""
        self._last_at = 0.0

    async def stream_chat(self, transport: asyncio.WriteTransport, prompt: str, tokens: int) -> None:
        chat = {"model": "stand-in", "messages": [{"role": "user", "content": prompt}], "stream": True}
        body = json.dumps(chat | {"max_tokens": tokens}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self._lines = 0
        self._ended.clear()
        transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        await self._ended.wait()
        if self._lines != 2 * (tokens + 1):
            raise RuntimeError(f"{self._lines // 2} events for {tokens} tokens, ending {self._last_part!r}")
        self._stats.tokens -= 1  # the last event is `[DONE]`

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    def on_body(self, part: bytes) -> None:
        stats, now, before = self._stats, time.perf_counter(), self._lines
        if before:
            stats.max_itl_s = max(stats.max_itl_s, now - self._last_at)
        elif not self._last_at:
            stats.num_started += 1
        self._lines += part.count(b"\n")  # an SSE event has two newlines
        stats.tokens += self._lines // 2 - before // 2
        self._last_part, self._last_at = part, now

    def on_message_complete(self) -> None:
        self._ended.set()


@contextlib.asynccontextmanager
async def streaming(
    url: str, streams: int, prompt: str, tokens: int, ramp_s: float
) -> AsyncIterator[StreamStats]:
    """Opens the streams evenly over `ramp_s`, and replaces each as it ends. A short answer is an error."""
    stats, address = StreamStats(), urlsplit(url)

    async def read(delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        transport, reader = await asyncio.get_running_loop().create_connection(
            lambda: _Reader(stats), address.hostname or "", address.port or 80
        )
        with contextlib.closing(transport):
            while not transport.is_closing():
                await reader.stream_chat(transport, prompt, tokens)
        raise RuntimeError(f"{url} closed a connection")

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(read(ramp_s * index / streams)) for index in range(streams)]
        async with asyncio.timeout(ramp_s + _RAMP_TIMEOUT_S):
            while stats.num_started < streams:
                await asyncio.sleep(0.01)
        yield stats
        for task in tasks:
            task.cancel()
