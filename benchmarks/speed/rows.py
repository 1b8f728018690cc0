"""The workloads of the speed table, and the HTTP client that times them on any OpenAI-compatible server.

Every request has fresh random token ids, so no prefix cache helps. It samples at temperature 1 with a seed of
its own, so the requests of a batch are routed to different experts.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import msgspec

DECODE_PROMPT_TOKENS, DECODE_STEPS = 1024, 256
PROMPT_VOCAB_SIZE = 32_000  # prompts use the ids below this, which every real model has


class Client:
    """Sends completions to one server. Its session must not limit the number of connections."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url, self._random = session, url, random.Random()

    async def time_s(self, prompt_lengths: Sequence[int], output_lengths: Sequence[int]) -> float:
        """Sends the requests at once, and returns the time until the last has its whole answer."""
        bodies = list(map(self._body, prompt_lengths, output_lengths))
        began_s = time.perf_counter()
        await asyncio.gather(*map(self._send, bodies, output_lengths))
        return time.perf_counter() - began_s

    def _body(self, prompt_length: int, output_length: int) -> bytes:
        prompt, seed = (
            self._random.choices(range(PROMPT_VOCAB_SIZE), k=prompt_length),
            self._random.getrandbits(30),
        )
        sampling = {"max_tokens": output_length, "temperature": 1, "seed": seed, "ignore_eos": True}
        return msgspec.json.encode({"prompt": prompt, **sampling})

    async def _send(self, body: bytes, output_length: int) -> None:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(f"{self._url}/v1/completions", data=body, headers=headers) as response:
            answer = await response.json()
        if answer.get("usage", {}).get("completion_tokens") != output_length:
            raise RuntimeError(f"{self._url} did not answer with {output_length} tokens: {answer}")


@dataclass(frozen=True)
class DecodeStep:
    """One decode step of `batch` requests: the time for 257 tokens less the time for 1, divided by 256."""

    batch: int

    def __str__(self) -> str:
        return f"decode-{self.batch}"

    async def measure_s(self, client: Client) -> float:
        prompts = [DECODE_PROMPT_TOKENS] * self.batch
        await client.time_s(prompts, [2] * self.batch)  # Some servers compile kernels at their first use.
        prefill_s = await client.time_s(prompts, [1] * self.batch)
        return (await client.time_s(prompts, [DECODE_STEPS + 1] * self.batch) - prefill_s) / DECODE_STEPS


@dataclass(frozen=True)
class Ttft:
    """The median time of a one-token answer to a prompt of `tokens` tokens, on an idle server."""

    tokens: int

    def __str__(self) -> str:
        return f"ttft-{self.tokens}"

    async def measure_s(self, client: Client) -> float:
        runs = 25 if self.tokens < 2048 else 9 if self.tokens < 8192 else 5
        return statistics.median([await client.time_s([self.tokens], [1]) for _ in range(runs)])


@dataclass(frozen=True)
class Burst:
    """The time for `requests` simultaneous requests, with 100 to 1,024 tokens in and out."""

    requests: int

    def __str__(self) -> str:
        return f"burst-{self.requests}"

    async def measure_s(self, client: Client) -> float:
        lengths = random.Random(1)
        prompts, outputs = ([lengths.randint(100, 1024) for _ in range(self.requests)] for _ in range(2))
        return await client.time_s(prompts, outputs)


Row = DecodeStep | Ttft | Burst
DEFAULT_ROWS: list[Row] = [*map(DecodeStep, (1, 32, 128)), *map(Ttft, (128, 2048, 8192)), Burst(256)]
_KINDS: dict[str, type[Row]] = {"decode": DecodeStep, "ttft": Ttft, "burst": Burst}


def parse_row(name: str) -> Row:
    """Reads a row's name, such as `decode-32`."""
    kind, _, size = name.partition("-")
    if kind not in _KINDS:
        raise ValueError(name)
    return _KINDS[kind](int(size))


async def measure_rows(url: str, rows: Sequence[Row]) -> dict[str, float]:
    """Returns each row's seconds, by its name."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        client = Client(session, url)
        return {str(row): await row.measure_s(client) for row in rows}
