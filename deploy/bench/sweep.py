"""Runs one server at one rate after another."""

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
from .goodput import Run, ServerResult, SloAttainment, SweepResult, good_share, next_rate
from .results import Trace, summarise
from .settings import MAX_RUN_REQUESTS, MIN_RATE, BenchSettings, Lengths, SweepSettings
from .workload import PlannedRequest, plan_requests

_TICK_S = 0.004
_LEAST_STALL_S = 0.002  # timers are only as fine as a millisecond
# How aiohttp ends its message when this host has no descriptor or port left for a connection.
_OWN_ERRORS = tuple(f"[{os.strerror(code)}]" for code in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL))
_HALVINGS = 3  # below the first rate of a search; each makes a run of as many requests twice as long
_LONE_TOKENS = 8
_IDLE_FACTOR, _IDLE_SLACK_S = 1.5, 0.05  # how much slower than at first a server that is idle may seem
_LEAST_PATIENCE_S = 5.0
_POLL_S = 0.1


class EventLoopStalls:
    """The times at which the event loop was too busy, or was kept from running, to see a token arrive."""

    def __init__(self) -> None:
        self._starts_s: list[float] = []
        self._totals_s = [0.0]  # before each stall, and after the last

    @property
    def total_s(self) -> float:
        return self._totals_s[-1]

    def add(self, start_s: float, end_s: float) -> None:
        self._starts_s.append(start_s)
        self._totals_s.append(self.total_s + end_s - start_s)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        async def watch() -> None:
            while True:
                due_s = time.perf_counter() + _TICK_S
                await asyncio.sleep(_TICK_S)
                if (now_s := time.perf_counter()) > due_s + _LEAST_STALL_S:
                    self.add(due_s, now_s)

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()

    def excused(self, trace: Trace) -> Trace:
        """The best that the server may have done: the trace by a clock that stands still in each stall."""
        if (trace.error or "").endswith(_OWN_ERRORS):
            return Trace(trace.started_s, trace.ended_s, [trace.started_s])  # it was never sent
        times_s = [*map(self._without_stalls, trace.token_times_s)]
        return replace(trace, started_s=self._without_stalls(trace.started_s), token_times_s=times_s)

    def _without_stalls(self, at_s: float) -> float:
        if not (begun := bisect_right(self._starts_s, at_s)):
            return at_s
        return max(at_s - self._totals_s[begun], self._starts_s[begun - 1] - self._totals_s[begun - 1])


def empty_result(settings: BenchSettings) -> SweepResult:
    return SweepResult(
        input_len=str(settings.input_len),
        output_len=str(settings.output_len),
        seed=settings.seed,
        duration_s=settings.sweep_options.duration_s,
        first_token_limit_ms=settings.first_token_limit_ms,
        gap_limits_ms=_gap_limits_ms(settings),
    )


def _gap_limits_ms(settings: BenchSettings) -> list[float]:
    return sorted(set(settings.sweep_options.gap_limits_ms)) or [settings.gap_limit_ms]


class Sweep:
    """Every server gets the same lengths and arrivals at a rate, and every run gets tokens of its own."""

    def __init__(self, settings: BenchSettings, name: str, url: str, halvings: int = _HALVINGS) -> None:
        self.result = ServerResult(name, url, "")
        self._sweep = settings.sweep_options
        self._first_rate = settings.rate or 1.0
        self._lowest_rate = max(MIN_RATE, self._first_rate / 2**halvings)
        self._gap_limits_ms = _gap_limits_ms(settings)
        self._settings = replace(
            settings, sweep_options=SweepSettings(), url=url, rate=None, gap_limit_ms=self._gap_limits_ms[0]
        )
        self._content = Random()  # unseeded, so that no cache knows a prompt from an earlier sweep either
        self._idle_s = 0.0

    async def prepare(self) -> None:
        """Raises `SetupError` if the server cannot be measured."""
        self.result.model = await resolve_model(self._settings)
        await send_requests(self._settings, self._plan(replace(self._settings, num_requests=1))[0], [])
        self._idle_s, error = await self._lone_request()
        if error:
            raise SetupError(f"a request to {self.result.url} failed: {error}")

    async def runs(self) -> AsyncIterator[Run]:
        """Each is in `result` by the time that it is yielded."""
        while rate := self._next_rate():
            self.result.add(run := await self._run(rate))
            yield run
            # A request that has failed here may still be running there.
            if run.result.failed and (problem := await self._await_idle(run.result.duration_s)):
                self.result.problem = f"it did not recover from {rate:g} requests/s: {problem}"
                return

    def _next_rate(self) -> float | None:
        sweep = self._sweep
        if sweep.rates:
            return min(set(sweep.rates) - {run.rate for run in self.result.runs}, default=None)
        if not self.result.runs:
            return self._first_rate
        return next_rate(
            self.result.goodput, self._lowest_rate, MAX_RUN_REQUESTS / max(1.0, sweep.duration_s)
        )

    async def _run(self, rate: float) -> Run:
        count = max(self._settings.num_requests, round(rate * self._sweep.duration_s))
        settings = replace(self._settings, num_requests=count, rate=rate, warmup_requests=0)
        requests, stalls = self._plan(settings)[1], EventLoopStalls()
        with stalls.watching():
            traces = await send_requests(settings, [], requests)
        result = summarise(settings, self.result.model, traces)
        excused = summarise(settings, self.result.model, [*map(stalls.excused, traces)])
        first_ms = settings.first_token_limit_ms
        verdicts = [
            SloAttainment(
                gap_ms, *(good_share(each.requests, first_ms, gap_ms) for each in (result, excused))
            )
            for gap_ms in self._gap_limits_ms
        ]
        return Run(rate, verdicts, stalls.total_s, result)

    async def _await_idle(self, run_s: float) -> str | None:
        """Until a lone request is about as quick as at first. Returns why not, if none is in time."""
        deadline = time.monotonic() + max(_LEAST_PATIENCE_S, 3 * run_s)
        while True:
            taken_s, error = await self._lone_request()
            if not error and taken_s <= _IDLE_FACTOR * self._idle_s + _IDLE_SLACK_S:
                return None
            if time.monotonic() > deadline:
                return (
                    error or f"a lone request takes {taken_s:.2f} s, and took {self._idle_s:.2f} s at first"
                )
            await asyncio.sleep(_POLL_S)

    async def _lone_request(self) -> tuple[float, str | None]:
        """The seconds that it took, and its error."""
        tokens = min(_LONE_TOKENS, self._settings.output_len.shortest)
        settings = replace(
            self._settings, num_requests=1, warmup_requests=0, output_len=Lengths(tokens, tokens)
        )
        (trace,) = await send_requests(settings, *self._plan(settings))
        return trace.ended_s - trace.started_s, trace.error

    def _plan(self, settings: BenchSettings) -> tuple[list[PlannedRequest], list[PlannedRequest]]:
        return plan_requests(settings, self.result.model, self._content)
