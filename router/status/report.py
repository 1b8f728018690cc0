"""The schema of a router's `GET /status.json`. A value is null if nothing was measured."""

from typing import Literal

from msgspec import Struct

State = Literal["ready", "degraded", "unavailable"]


class Rates(Struct):
    """Request, token and KV transfer rates over some seconds."""

    requests_per_s: float
    requests_failed: int  # with a 5xx
    requests_refused: int  # with a 429
    retries: int | None = None
    output_tokens_per_s: float | None = None
    prompt_tokens_per_s: float | None = None
    cache_hit_rate: float | None = None
    transfers_per_s: float | None = None
    transfer_bytes_per_s: float | None = None
    transfers_failed: int | None = None


class Percentiles(Struct):
    p50: float
    p99: float


class Latency(Struct):
    """Percentiles of TTFT, of each output's mean ITL, and of the end-to-end latency."""

    first_token_s: Percentiles | None
    token_gap_s: Percentiles | None
    whole_s: Percentiles | None


class Point(Struct):
    """One point of the page's charts."""

    rates: Rates
    latency: Latency


class StageRow(Struct):
    """One stage of a request's life, such as `queue`: how many requests are in it, and their mean time."""

    stage: str
    requests: int
    mean_s: float | None


class WorkerRow(Struct):
    """One worker's health and load. The engine's own figures are null if it is unreachable."""

    name: str
    problem: str | None
    load: int
    running: int | None = None
    queued: int | None = None
    queued_prompt_tokens: int | None = None
    kv_usage: float | None = None
    cache_hit_rate: float | None = None  # since the worker started


class PoolReport(Struct):
    """The workers of one role."""

    role: str
    workers: list[WorkerRow]  # workers with a problem come first
    stages: list[StageRow]


class StatusReport(Struct):
    """The body of `GET /status.json`."""

    version: str
    model: str | None
    state: State
    cause: str | None
    requests_in_flight: int
    window_s: float  # the period that `rates`, `latency` and the stages' means cover
    rates: Rates
    latency: Latency
    pools: list[PoolReport]
    history: list[Point]  # one point for each second, oldest first
