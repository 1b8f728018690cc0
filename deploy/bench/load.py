"""Drives a server at a rate or at a concurrency."""

import asyncio
import time
from collections.abc import Callable, Coroutine

import aiohttp
import msgspec

from ...common.errors import SetupError
from .results import BenchResult, summarise
from .settings import BenchSettings
from .stream import Trace, describe_error, describe_refusal, open_session, stream_request
from .workload import PlannedRequest, plan_requests

Send = Callable[[PlannedRequest, float], Coroutine[None, None, Trace]]


async def run_bench(settings: BenchSettings, on_done: Callable[[], None] = lambda: None) -> BenchResult:
    """Calls `on_done` as each measured request ends. Raises `SetupError` if the run cannot begin."""
    model = await model_of(settings)
    warmup, measured = plan_requests(settings, model)
    return summarise(settings, model, await play(settings, warmup, measured, on_done))


async def play(
    settings: BenchSettings,
    warmup: list[PlannedRequest],
    measured: list[PlannedRequest],
    on_done: Callable[[], None] = lambda: None,
) -> list[Trace]:
    """Returns when every request has ended, with the traces in the order of their starts."""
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
    began_s = time.perf_counter()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for request in requests:
            due_s = began_s + request.arrival_s
            await asyncio.sleep(due_s - time.perf_counter())
            # A request that we send late is timed from when it was due, so that no delay goes uncounted.
            tasks.append(group.create_task(send(request, min(due_s, time.perf_counter()))))
    return [task.result() for task in tasks]


async def _at_concurrency(send: Send, requests: list[PlannedRequest], concurrency: int) -> list[Trace]:
    waiting = iter(requests)

    async def client() -> list[Trace]:
        return [await send(request, time.perf_counter()) for request in waiting]

    by_client = await asyncio.gather(*(client() for _ in range(min(concurrency, len(requests)))))
    return [trace for traces in by_client for trace in traces]


async def model_of(settings: BenchSettings) -> str:
    if settings.model:
        return settings.model
    url = f"{settings.api_url}/models"
    try:
        async with (
            open_session(settings.api_key, settings.ssl_ca_certs, settings.timeout_s) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise SetupError(f"{url} gave {await describe_refusal(response)}; name one with --model")
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot reach {url}: {describe_error(error)}") from None
    except (msgspec.DecodeError, LookupError, TypeError):
        raise SetupError(f"{url} lists no model; name one with --model") from None
