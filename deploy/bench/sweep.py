"""Runs `bench --sweep` against one server: one benchmark for each request rate.

The sweep also records stalls of its own event loop, so that a slow load generator is not blamed on the
server.
"""

import asyncio
import contextlib
import errno
import os
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from random import Random

from ...common.errors import SetupError
from .client import resolve_model, send_requests
from .goodput import Run, ServerResult, SloAttainment, SweepResult, next_rate, slo_attainment
from .results import Trace, summarise
from .settings import MAX_RUN_REQUESTS, MIN_RATE, BenchSettings, Lengths, SweepSettings
from .workload import PlannedRequest, plan_requests

_WATCH_INTERVAL_S = 0.004
_MIN_STALL_S = 0.002  # Timers have a resolution of about 1 ms.
# aiohttp's error messages end in one of these when this host runs out of file descriptors or ports.
_CLIENT_ERRORS = tuple(f"[{os.strerror(code)}]" for code in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL))
_HALVINGS = 3  # A search halves its first rate at most this often, since slower runs take longer.
_PROBE_TOKENS = 8
# A server counts as idle if a probe takes at most its first latency times the factor, plus the slack.
_IDLE_FACTOR, _IDLE_SLACK_S = 1.5, 0.05
_MIN_RECOVERY_WAIT_S = 5.0
_POLL_S = 0.1


class EventLoopStalls:
    """The intervals in which the load generator's event loop could not run, and so saw tokens late."""

    def __init__(self) -> None:
        self._starts_s: list[float] = []
        self._totals_s = [0.0]  # the total stalled time before each stall, and after the last

    @property
    def total_s(self) -> float:
        return self._totals_s[-1]

    def add(self, start_s: float, end_s: float) -> None:
        self._starts_s.append(start_s)
        self._totals_s.append(self.total_s + end_s - start_s)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Records stalls while the block runs, by timing how late a periodic timer fires."""

        async def watch() -> None:
            while True:
                due_s = time.perf_counter() + _WATCH_INTERVAL_S
                await asyncio.sleep(_WATCH_INTERVAL_S)
                if (now_s := time.perf_counter()) > due_s + _MIN_STALL_S:
                    self.add(due_s, now_s)

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()

    def without_stalls(self, trace: Trace) -> Trace:
        """Returns the trace as timed by a clock that stops during stalls, which is the server's best case."""
        if (trace.error or "").endswith(_CLIENT_ERRORS):
            return Trace(trace.started_s, trace.ended_s, [trace.started_s])  # The request was never sent.
        times_s = [*map(self._stall_free_time, trace.token_times_s)]
        return replace(trace, started_s=self._stall_free_time(trace.started_s), token_times_s=times_s)

    def _stall_free_time(self, at_s: float) -> float:
        if not (begun := bisect_right(self._starts_s, at_s)):
            return at_s
        return max(at_s - self._totals_s[begun], self._starts_s[begun - 1] - self._totals_s[begun - 1])


def empty_result(settings: BenchSettings) -> SweepResult:
    """Returns a result that describes the sweep's workload and SLOs, and has no servers yet."""
    return SweepResult(
        input_len=str(settings.input_len),
        output_len=str(settings.output_len),
        images=settings.images,
        seed=settings.seed,
        duration_s=settings.sweep_options.duration_s,
        first_token_limit_ms=settings.first_token_limit_ms,
        gap_limits_ms=_itl_limits_ms(settings),
    )


def _itl_limits_ms(settings: BenchSettings) -> list[float]:
    return sorted(set(settings.sweep_options.gap_limits_ms)) or [settings.gap_limit_ms]


class Sweep:
    """The sweep of one server.

    At a given rate, every server gets the same lengths and arrival times. Every run gets new tokens.
    """

    def __init__(self, settings: BenchSettings, name: str, url: str, halvings: int = _HALVINGS) -> None:
        self.result = ServerResult(name, url, "")
        self._sweep = settings.sweep_options
        self._first_rate = settings.rate or 1.0
        self._lowest_rate = max(MIN_RATE, self._first_rate / 2**halvings)
        self._itl_limits_ms = _itl_limits_ms(settings)
        self._settings = replace(
            settings, sweep_options=SweepSettings(), url=url, rate=None, gap_limit_ms=self._itl_limits_ms[0]
        )
        self._token_rng = Random()  # It is unseeded, so that prompts of earlier sweeps give no cache hits.
        self._idle_s = 0.0

    async def prepare(self) -> None:
        """Warms the server up and measures its idle latency. Raises `SetupError` if a request fails."""
        self.result.model = await resolve_model(self._settings)
        await send_requests(self._settings, self._plan(replace(self._settings, num_requests=1))[0], [])
        self._idle_s, error = await self._probe()
        if error:
            raise SetupError(f"a request to {self.result.url} failed: {error}")

    async def runs(self) -> AsyncIterator[Run]:
        """Runs each rate in turn, and yields each run after adding it to `result`."""
        while rate := self._next_rate():
            self.result.add(run := await self._run(rate))
            yield run
            # A request that failed in the client may still be running on the server.
            if run.result.failed and (problem := await self._wait_until_idle(run.result.duration_s)):
                self.result.problem = f"it did not recover from {rate:g} requests/s: {problem}"
                return

    def _next_rate(self) -> float | None:
        sweep = self._sweep
        if sweep.rates:
            return min(set(sweep.rates) - {run.rate for run in self.result.runs}, default=None)
        if not self.result.runs:
            return self._first_rate
        highest_rate = MAX_RUN_REQUESTS / max(1.0, sweep.duration_s)
        return next_rate(self.result.goodput, self._lowest_rate, highest_rate)

    async def _run(self, rate: float) -> Run:
        count = max(self._settings.num_requests, round(rate * self._sweep.duration_s))
        settings = replace(self._settings, num_requests=count, rate=rate, warmup_requests=0)
        requests, stalls = self._plan(settings)[1], EventLoopStalls()
        with stalls.watching():
            traces = await send_requests(settings, [], requests)
        result = summarise(settings, self.result.model, traces)
        adjusted = summarise(settings, self.result.model, [*map(stalls.without_stalls, traces)])
        ttft_ms = settings.first_token_limit_ms
        verdicts = []
        for itl_ms in self._itl_limits_ms:
            shares = (slo_attainment(each.requests, ttft_ms, itl_ms) for each in (result, adjusted))
            verdicts.append(SloAttainment(itl_ms, *shares))
        return Run(rate, verdicts, stalls.total_s, result)

    async def _wait_until_idle(self, run_s: float) -> str | None:
        """Waits until a probe is about as fast as before the sweep. Returns the problem if that times out."""
        deadline = time.monotonic() + max(_MIN_RECOVERY_WAIT_S, 3 * run_s)
        while True:
            taken_s, error = await self._probe()
            if not error and taken_s <= _IDLE_FACTOR * self._idle_s + _IDLE_SLACK_S:
                return None
            if time.monotonic() > deadline:
                return error or f"a probe request takes {taken_s:.2f} s, against {self._idle_s:.2f} s before"
            await asyncio.sleep(_POLL_S)

    async def _probe(self) -> tuple[float, str | None]:
        """Sends one short request, and returns its latency in seconds and its error."""
        tokens = min(_PROBE_TOKENS, self._settings.output_len.shortest)
        probe = replace(self._settings, num_requests=1, warmup_requests=0, output_len=Lengths(tokens, tokens))
        (trace,) = await send_requests(probe, *self._plan(probe))
        return trace.ended_s - trace.started_s, trace.error

    def _plan(self, settings: BenchSettings) -> tuple[list[PlannedRequest], list[PlannedRequest]]:
        return plan_requests(settings, self.result.model, self._token_rng)
