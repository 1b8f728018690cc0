"""Measures prefill and decode times for `plan --measure`, through a server's HTTP API.

The server must be idle, and be either one `serve` worker or a router with one worker of each role. `fit.py`
turns the result into a profile.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from random import Random

import aiohttp
import msgspec

from ...common.errors import SetupError
from ...common.protocol.worker_info import WorkerInfo
from ..bench.client import describe_error, describe_http_error, open_session, stream_request
from ..bench.results import Trace
from .fit import Batch, Burst, Contention, Timings

_PROMPT_LENGTHS = (2, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
_BATCH_SIZES = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_TYPICAL_PROMPT = 2048
_SHORT_PROMPT = 16
_MIN_CONTEXT = 256
# A series of growing sizes stops at these times, so that even a slow worker is measured in minutes.
_MAX_TTFT_S = 1.0
_MAX_STEP_S = 0.2
_REPEATS = 5
_BURST_SIZE = 16
_WARMUP_TOKENS = 8
_TIMED_TOKENS = 40
_TIMEOUT_S = 300
_IDLE_TIMEOUT_S = 5
_POLL_S = 0.01
_PAUSE_S = 0.05  # before each timed prompt, because real requests find the server's processes asleep


class _EndedEarlyError(SetupError):
    """A background request ended before the measurement that it was part of."""


class _EngineLoad(msgspec.Struct):
    """One entry of `GET /get_load`."""

    num_running_reqs: int
    num_waiting_reqs: int


async def measure_timings(
    url: str, progress: Callable[[str], None], api_key: str | None = None, ssl_ca_certs: str | None = None
) -> Timings:
    """Runs all measurements on the server at `url`, and tells `progress` which one has begun."""
    async with open_session(api_key, ssl_ca_certs, _TIMEOUT_S) as session:
        url = url.rstrip("/").removesuffix("/v1")
        return await _Probe(session, url, *await _workers_at(session, url)).run(progress)


async def _get(session: aiohttp.ClientSession, url: str) -> bytes:
    try:
        async with session.get(url, allow_redirects=False) as response:
            if response.status != 200:
                raise SetupError(f"{url} gave {await describe_http_error(response)}")
            return await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot reach {url}: {describe_error(error)}") from None


async def _workers_at(session: aiohttp.ClientSession, url: str) -> tuple[list[WorkerInfo], int | None]:
    """Returns the server's workers with the decoding one last, and a router's `--local-prefill-tokens`."""
    try:
        body = msgspec.json.decode(await _get(session, f"{url}/server_info"), type=dict)
        is_router = "workers_count" in body
        workers = msgspec.convert(body["prefill"] + body["decode"] if is_router else [body], list[WorkerInfo])
        local_tokens = msgspec.convert(body.get("local_prefill_tokens") or 0, int) if is_router else None
    except (msgspec.DecodeError, LookupError, TypeError):
        raise SetupError(f"{url} is neither `twostroke serve` nor a router with its workers") from None
    roles = [worker.disaggregation_mode for worker in workers]
    if is_router and "null" in roles:
        raise SetupError(f"{url} has one worker for both phases; start `up` with --prefill 1, or use `serve`")
    if any(worker.attn_dp_size > 1 for worker in workers):
        raise SetupError(
            f"{url} has DP attention; measure a worker without it, and give --attn-dp-size to `plan` instead"
        )
    if roles != (["prefill", "decode"] if is_router else ["null"]) or workers[0].dp_size > 1:
        raise SetupError(
            f"--measure needs one `serve` worker without --dp-size, or a router with one of each role, "
            f"but {url} has {' and '.join(roles * (1 if is_router else workers[0].dp_size)) or 'none'}"
        )
    return workers, local_tokens


class _Probe:
    """Sends the timed requests, whose prompts are random token ids."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, workers: list[WorkerInfo], local_tokens: int | None
    ) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"
        self._load_url = f"{url}/get_load"
        self._is_pair = len(workers) == 2
        self._info = workers[-1]
        self._context = min(worker.context_length for worker in workers)
        self._random = Random()  # It is unseeded, so that a second measurement misses the prefix cache.
        if self._context < _MIN_CONTEXT or self._info.max_running_requests < _BATCH_SIZES[1]:
            raise SetupError(
                f"--measure needs a context of {_MIN_CONTEXT} tokens and {_BATCH_SIZES[1]} running requests, "
                f"but {url} allows {self._context} and {self._info.max_running_requests}"
            )
        self._local_tokens = local_tokens
        self._typical = max(
            each for each in _PROMPT_LENGTHS if each <= min(_TYPICAL_PROMPT, self._context // 2)
        )
        if (local_tokens or 0) >= self._typical:
            raise SetupError(
                f"--measure needs prompts of {self._typical} tokens to be handed off, but the router's "
                f"--local-prefill-tokens is {local_tokens}; start it with --local-prefill-tokens 0"
            )

    async def run(self, progress: Callable[[str], None]) -> Timings:
        await self._wait_until_running([], _IDLE_TIMEOUT_S)
        await self._request(_SHORT_PROMPT, _TIMED_TOKENS)  # This warms up, and connects the pair.
        progress("prompts")
        prompts: dict[int, list[float]] = {}
        local = self._local_tokens or 0
        for length in (each for each in _PROMPT_LENGTHS if each < self._context):
            prompts[length] = await self._ttfts_s(length)
            if len(prompts) > 2 and length > local and min(prompts[length]) > _MAX_TTFT_S:
                break
        handoffs_s = [
            await self._ttft_s(local + 1) - await self._ttft_s(local)
            for _ in range(2 * _REPEATS if local else 0)
        ]
        typical = min(max(prompts), self._typical)
        burst = await self._measure_burst(typical, _BURST_SIZE)
        progress("decode steps")
        batches = [await self._measure_batch(rows, _SHORT_PROMPT) for rows in _BATCH_SIZES[:2]]
        with contextlib.suppress(_EndedEarlyError):
            for rows in _BATCH_SIZES[2:]:
                if rows > self._max_batch_size(_SHORT_PROMPT) or batches[-1].step_s > _MAX_STEP_S:
                    break
                batches.append(await self._measure_batch(rows, _SHORT_PROMPT))
        rows = max(
            each.rows for each in batches if each.rows <= min(_BURST_SIZE, self._max_batch_size(typical))
        )
        long_batch = await self._measure_batch(rows, typical)
        contention = None
        if self._is_pair:
            progress("prefill and decode at once")
            contention = await self._measure_contention(
                burst, min(rows, self._max_batch_size(typical) - 1), batches[0].step_s
            )
        return Timings(
            self._info, prompts, burst, batches, long_batch, contention, self._local_tokens, handoffs_s
        )

    def _max_batch_size(self, prompt_tokens: int) -> int:
        """Returns how many requests with such prompts can decode together without a retraction."""
        info = self._info
        each = min(self._context, prompt_tokens + max(_MIN_CONTEXT, info.num_reserved_decode_tokens))
        each += info.state_pages * info.page_size // info.kv_groups
        return max(1, min(info.max_running_requests, info.max_total_num_tokens // each - 1))

    async def _ttfts_s(self, length: int) -> list[float]:
        return [await self._ttft_s(length) for _ in range(_REPEATS)]

    async def _ttft_s(self, length: int) -> float:
        await asyncio.sleep(_PAUSE_S)
        trace = await self._request(length, 1)
        return trace.token_times_s[0] - trace.started_s

    async def _measure_burst(self, length: int, count: int) -> Burst:
        """Sends `count` prompts at once, and returns when each got its first token."""
        began_s = time.perf_counter()
        traces = await asyncio.gather(*(self._request(length, 1) for _ in range(count)))
        return Burst(length, sorted(trace.token_times_s[0] - began_s for trace in traces))

    async def _measure_batch(self, rows: int, length: int) -> Batch:
        """Times one streaming request in a decode batch of `rows` prompts of `length` tokens."""
        async with self._background_requests(rows - 1, length):
            timed = await self._request(length, _TIMED_TOKENS)
        itls_s = [itl_ms / 1000 for itl_ms in timed.itls_ms[_WARMUP_TOKENS:]]
        return Batch(rows, length + _TIMED_TOKENS, itls_s)

    async def _measure_contention(self, alone: Burst, max_batch_size: int, step_s: float) -> Contention:
        """Times prefill while the decode worker is busy, and decode while the prefill worker is busy."""
        async with self._background_requests(1, _SHORT_PROMPT):
            contention = Contention(await self._ttfts_s(alone.length), [])
            shorter = [
                each for each in _PROMPT_LENGTHS if (self._local_tokens or 0) < each <= alone.length / 4
            ]
            if shorter:
                contention.shorter = Burst(shorter[-1], await self._ttfts_s(shorter[-1]))
        count = min(self._context - _SHORT_PROMPT, _TIMED_TOKENS + int(alone.times_s[-1] / 3 / step_s))
        with contextlib.suppress(_EndedEarlyError):  # A batch of one has no background request.
            for rows in sorted({max(1, max_batch_size * quarters // 4) for quarters in (0, 1, 2, 4)}):
                contention.batches.append(await self._measure_batch_in_burst(rows, alone.length, count))
        return contention

    async def _measure_batch_in_burst(self, rows: int, length: int, count: int) -> Batch:
        """Times a request of `count` tokens in a decode batch, and keeps its ITLs during a burst."""

        async def burst() -> tuple[float, float]:
            await self._request(_SHORT_PROMPT, 1)  # The timed request starts decoding meanwhile.
            began_s = time.perf_counter()
            times_s = (await self._measure_burst(length, _BURST_SIZE // 2)).times_s
            return began_s + times_s[0] / 2, began_s + times_s[-1]

        async with self._background_requests(rows - 1, length):
            stream, (start_s, end_s) = await asyncio.gather(self._request(_SHORT_PROMPT, count), burst())
        timed_itls = zip(stream.token_times_s[1:], stream.itls_ms, strict=True)
        itls_s = [itl_ms / 1000 for at_s, itl_ms in timed_itls if start_s < at_s <= end_s]
        return Batch(rows, length * (rows - 1) // rows + count // 2, itls_s)

    @contextlib.asynccontextmanager
    async def _background_requests(self, count: int, length: int) -> AsyncIterator[None]:
        """Keeps `count` requests decoding for the duration of the block.

        They do not stream, because this client would otherwise become the bottleneck.
        """
        bodies = [self._body(length, self._context - length, stream=False) for _ in range(count)]
        tasks = [asyncio.create_task(stream_request(self._session, self._url, body, 0.0)) for body in bodies]
        try:
            await self._wait_until_running(tasks, _TIMEOUT_S)
            yield
            self._require_running(tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._wait_until_running([], _TIMEOUT_S)

    async def _wait_until_running(self, tasks: list[asyncio.Task[Trace]], timeout_s: float) -> None:
        """Waits until all these requests are decoding and the server has no others."""
        deadline = time.monotonic() + timeout_s
        while True:
            loads = msgspec.json.decode(await _get(self._session, self._load_url), type=list[_EngineLoad])
            running = sum(load.num_running_reqs for load in loads)
            if running == len(tasks) and not any(load.num_waiting_reqs for load in loads):
                return
            self._require_running(tasks)
            if time.monotonic() > deadline:
                raise SetupError(f"--measure needs an idle server, but {self._load_url} shows other requests")
            await asyncio.sleep(_POLL_S)

    def _require_running(self, tasks: list[asyncio.Task[Trace]]) -> None:
        if any(task.done() for task in tasks):
            raise _EndedEarlyError(
                f"of {len(tasks)} requests that were to run during a measurement, one failed or filled its "
                f"context of {self._context} tokens; measure a server with a longer context"
            )

    async def _request(self, length: int, count: int) -> Trace:
        body = self._body(length, count, stream=True)
        trace = await stream_request(self._session, self._url, body, time.perf_counter())
        if trace.error:
            raise SetupError(f"a request of {length} tokens to {self._url} failed: {trace.error}")
        return trace

    def _body(self, length: int, count: int, stream: bool) -> bytes:
        prompt = self._random.choices(range(self._info.vocab_size), k=length)
        params = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": stream}
        return msgspec.json.encode({"model": self._info.served_model_name, "prompt": prompt, **params})
