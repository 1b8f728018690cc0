"""Clients that keep chats streaming. They only count and time events, so that thousands fit on one core."""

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
class Tally:
    tokens: int = 0
    begun: int = 0  # connections that have had a token
    longest_gap_s: float = 0.0


class _Reader(asyncio.Protocol):
    """One connection, which carries one answer after another."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()
        self._lines = 0
        self._last_part = b""
        self._last_at = 0.0

    async def ask(self, transport: asyncio.WriteTransport, prompt: str, tokens: int) -> None:
        chat = {"model": "stand-in", "messages": [{"role": "user", "content": prompt}], "stream": True}
        body = json.dumps(chat | {"max_tokens": tokens}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self._lines = 0
        self._ended.clear()
        transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        await self._ended.wait()
        if self._lines != 2 * (tokens + 1):
            raise RuntimeError(f"{self._lines // 2} events for {tokens} tokens, ending {self._last_part!r}")
        self._tally.tokens -= 1  # the last event is `[DONE]`

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    def on_body(self, part: bytes) -> None:
        tally, now, before = self._tally, time.perf_counter(), self._lines
        if before:
            tally.longest_gap_s = max(tally.longest_gap_s, now - self._last_at)
        elif not self._last_at:
            tally.begun += 1
        self._lines += part.count(b"\n")  # an event has two
        tally.tokens += self._lines // 2 - before // 2
        self._last_part, self._last_at = part, now

    def on_message_complete(self) -> None:
        self._ended.set()


@contextlib.asynccontextmanager
async def streaming(url: str, streams: int, prompt: str, tokens: int, ramp_s: float) -> AsyncIterator[Tally]:
    """Begins the streams evenly over `ramp_s`, and replaces each as it ends. A short answer is an error."""
    tally, address = Tally(), urlsplit(url)

    async def read(delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        transport, reader = await asyncio.get_running_loop().create_connection(
            lambda: _Reader(tally), address.hostname or "", address.port or 80
        )
        with contextlib.closing(transport):
            while not transport.is_closing():
                await reader.ask(transport, prompt, tokens)
        raise RuntimeError(f"{url} closed a connection")

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(read(ramp_s * index / streams)) for index in range(streams)]
        async with asyncio.timeout(ramp_s + _RAMP_TIMEOUT_S):
            while tally.begun < streams:
                await asyncio.sleep(0.01)
        yield tally
        for task in tasks:
            task.cancel()
