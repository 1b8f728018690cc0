"""Times an idle worker, or a cluster of one pair, through its HTTP port."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from random import Random

import aiohttp
import msgspec

from ...common.errors import SetupError
from ...common.protocol.worker_info import WorkerInfo
from ..bench.stream import Trace, describe_error, describe_refusal, open_session, stream_request
from .fit import Batch, Burst, Contention, Timings

_PROMPT_LENGTHS = (2, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
_BATCHES = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_TYPICAL_PROMPT = 2048
_SHORT_PROMPT = 16
_LEAST_CONTEXT = 256
_LONGEST_PROMPT_S = 1.0  # these end a series early, so that a slow worker is measured in minutes too
_LONGEST_STEP_S = 0.2
_REPEATS = 5
_BURST = 16
_UNSETTLED_GAPS = 8
_WATCHED_TOKENS = 40
_TIMEOUT_S = 300
_IDLE_PATIENCE_S = 5
_POLL_S = 0.01
_PAUSE_S = 0.05  # before a timed prompt, since real ones find the processes asleep


class _RanOut(SetupError):
    """A request ended that was to run throughout a measurement."""


class _Load(msgspec.Struct):
    num_running_reqs: int
    num_waiting_reqs: int


async def take_timings(
    url: str, progress: Callable[[str], None], api_key: str | None = None, ssl_ca_certs: str | None = None
) -> Timings:
    async with open_session(api_key, ssl_ca_certs, _TIMEOUT_S) as session:
        url = url.rstrip("/").removesuffix("/v1")
        return await _Probe(session, url, *await _workers_at(session, url)).run(progress)


async def _get(session: aiohttp.ClientSession, url: str) -> bytes:
    try:
        async with session.get(url, allow_redirects=False) as response:
            if response.status != 200:
                raise SetupError(f"{url} gave {await describe_refusal(response)}")
            return await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot reach {url}: {describe_error(error)}") from None


async def _workers_at(session: aiohttp.ClientSession, url: str) -> tuple[list[WorkerInfo], int | None]:
    """The one that decodes is last. Also returns a router's --local-prefill-tokens."""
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
    if roles != (["prefill", "decode"] if is_router else ["null"]) or workers[0].dp_size > 1:
        raise SetupError(
            f"--measure needs one `serve` worker without --dp-size, or a router with one of each role, "
            f"but {url} has {' and '.join(roles * (1 if is_router else workers[0].dp_size)) or 'none'}"
        )
    return workers, local_tokens


class _Probe:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, workers: list[WorkerInfo], local_tokens: int | None
    ) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"
        self._load_url = f"{url}/get_load"
        self._is_pair = len(workers) == 2
        self._info = workers[-1]
        self._context = min(worker.context_length for worker in workers)
        self._random = Random()  # a second measurement must not find the first one's prompts in the cache
        if self._context < _LEAST_CONTEXT or self._info.max_running_requests < _BATCHES[1]:
            raise SetupError(
                f"--measure needs a context of {_LEAST_CONTEXT} tokens and {_BATCHES[1]} running requests, "
                f"but {url} allows {self._context} and {self._info.max_running_requests}"
            )
        self._local_tokens = local_tokens
        self._typical = max(
            each for each in _PROMPT_LENGTHS if each <= min(_TYPICAL_PROMPT, self._context // 2)
        )
        if (local_tokens or 0) >= self._typical:
            raise SetupError(
                f"--measure needs prompts of {self._typical} tokens to be split, but the router's "
                f"--local-prefill-tokens is {local_tokens}; start it with --local-prefill-tokens 0"
            )

    async def run(self, progress: Callable[[str], None]) -> Timings:
        await self._await_running([], _IDLE_PATIENCE_S)
        await self._answer(_SHORT_PROMPT, _WATCHED_TOKENS)  # the first request also joins the pair
        progress("prompts")
        prompts: dict[int, list[float]] = {}
        local = self._local_tokens or 0
        for length in (each for each in _PROMPT_LENGTHS if each < self._context):
            prompts[length] = await self._first_tokens_s(length)
            if len(prompts) > 2 and length > local and min(prompts[length]) > _LONGEST_PROMPT_S:
                break
        handoffs_s = [
            await self._first_token_s(local + 1) - await self._first_token_s(local)
            for _ in range(2 * _REPEATS if local else 0)
        ]
        typical = min(max(prompts), self._typical)
        burst = await self._burst(typical, _BURST)
        progress("decode steps")
        batches = [await self._batch(rows, _SHORT_PROMPT) for rows in _BATCHES[:2]]
        with contextlib.suppress(_RanOut):
            for rows in _BATCHES[2:]:
                if rows > self._most_rows(_SHORT_PROMPT) or batches[-1].step_s > _LONGEST_STEP_S:
                    break
                batches.append(await self._batch(rows, _SHORT_PROMPT))
        rows = max(each.rows for each in batches if each.rows <= min(_BURST, self._most_rows(typical)))
        long_batch = await self._batch(rows, typical)
        contention = None
        if self._is_pair:
            progress("both at once")
            contention = await self._contend(
                burst, min(rows, self._most_rows(typical) - 1), batches[0].step_s
            )
        return Timings(
            self._info, prompts, burst, batches, long_batch, contention, self._local_tokens, handoffs_s
        )

    def _most_rows(self, prompt_tokens: int) -> int:
        info = self._info
        each = min(self._context, prompt_tokens + max(_LEAST_CONTEXT, info.num_reserved_decode_tokens))
        return max(1, min(info.max_running_requests, info.max_total_num_tokens // each - 1))

    async def _first_tokens_s(self, length: int) -> list[float]:
        return [await self._first_token_s(length) for _ in range(_REPEATS)]

    async def _first_token_s(self, length: int) -> float:
        await asyncio.sleep(_PAUSE_S)
        trace = await self._answer(length, 1)
        return trace.token_times_s[0] - trace.started_s

    async def _burst(self, length: int, count: int) -> Burst:
        began_s = time.perf_counter()
        traces = await asyncio.gather(*(self._answer(length, 1) for _ in range(count)))
        return Burst(length, sorted(trace.token_times_s[0] - began_s for trace in traces))

    async def _batch(self, rows: int, length: int) -> Batch:
        async with self._decoding(rows - 1, length):
            watched = await self._answer(length, _WATCHED_TOKENS)
        gaps_s = [gap_ms / 1000 for gap_ms in watched.gaps_ms[_UNSETTLED_GAPS:]]
        return Batch(rows, length + _WATCHED_TOKENS, gaps_s)

    async def _contend(self, alone: Burst, most_rows: int, step_s: float) -> Contention:
        async with self._decoding(1, _SHORT_PROMPT):
            contention = Contention(await self._first_tokens_s(alone.length), [])
            shorter = [
                each for each in _PROMPT_LENGTHS if (self._local_tokens or 0) < each <= alone.length / 4
            ]
            if shorter:
                contention.shorter = Burst(shorter[-1], await self._first_tokens_s(shorter[-1]))
        count = min(self._context - _SHORT_PROMPT, _WATCHED_TOKENS + int(alone.times_s[-1] / 3 / step_s))
        with contextlib.suppress(_RanOut):  # which one row never does
            for rows in sorted({max(1, most_rows * quarters // 4) for quarters in (0, 1, 2, 4)}):
                contention.batches.append(await self._batch_in_a_burst(rows, alone.length, count))
        return contention

    async def _batch_in_a_burst(self, rows: int, length: int, count: int) -> Batch:
        async def burst() -> tuple[float, float]:
            await self._answer(_SHORT_PROMPT, 1)  # so that the stream has begun
            began_s = time.perf_counter()
            times_s = (await self._burst(length, _BURST // 2)).times_s
            return began_s + times_s[0] / 2, began_s + times_s[-1]

        async with self._decoding(rows - 1, length):
            stream, (start_s, end_s) = await asyncio.gather(self._answer(_SHORT_PROMPT, count), burst())
        gaps = zip(stream.token_times_s[1:], stream.gaps_ms, strict=True)
        gaps_s = [gap_ms / 1000 for at_s, gap_ms in gaps if start_s < at_s <= end_s]
        return Batch(rows, length * (rows - 1) // rows + count // 2, gaps_s)

    @contextlib.asynccontextmanager
    async def _decoding(self, count: int, length: int) -> AsyncIterator[None]:
        """That many requests run meanwhile. They do not stream, or this client would be what is measured."""
        bodies = [self._body(length, self._context - length, stream=False) for _ in range(count)]
        tasks = [asyncio.create_task(stream_request(self._session, self._url, body, 0.0)) for body in bodies]
        try:
            await self._await_running(tasks, _TIMEOUT_S)
            yield
            self._require_running(tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._await_running([], _TIMEOUT_S)

    async def _await_running(self, tasks: list[asyncio.Task[Trace]], patience_s: float) -> None:
        """Until these requests decode, and the server has no other."""
        deadline = time.monotonic() + patience_s
        while True:
            loads = msgspec.json.decode(await _get(self._session, self._load_url), type=list[_Load])
            running = sum(load.num_running_reqs for load in loads)
            if running == len(tasks) and not any(load.num_waiting_reqs for load in loads):
                return
            self._require_running(tasks)
            if time.monotonic() > deadline:
                raise SetupError(f"--measure needs an idle server, but {self._load_url} shows other requests")
            await asyncio.sleep(_POLL_S)

    def _require_running(self, tasks: list[asyncio.Task[Trace]]) -> None:
        if any(task.done() for task in tasks):
            raise _RanOut(
                f"of {len(tasks)} requests that were to run during a measurement, one failed or filled its "
                f"context of {self._context} tokens; measure a server with a longer context"
            )

    async def _answer(self, length: int, count: int) -> Trace:
        body = self._body(length, count, stream=True)
        trace = await stream_request(self._session, self._url, body, time.perf_counter())
        if trace.error:
            raise SetupError(f"a request of {length} tokens to {self._url} failed: {trace.error}")
        return trace

    def _body(self, length: int, count: int, stream: bool) -> bytes:
        prompt = self._random.choices(range(self._info.vocab_size), k=length)
        asked = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": stream}
        return msgspec.json.encode({"model": self._info.served_model_name, "prompt": prompt, **asked})
