"""The stages of a request in an engine, and the structs in which the engine reports their durations.

`engine/scheduler/timing.py` records them. They travel in `Status`, and become metrics and trace spans. A
stage here is a part of a request's life, such as `queue` or `prefill`, and not a pipeline stage.
"""

from bisect import bisect_left
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

# docs/operate/monitoring.md says what each one means.
Stage = Literal["grammar", "admission", "reservation", "queue", "prefill", "transfer", "receive", "decode"]
STAGES: tuple[Stage, ...] = get_args(Stage)

# The upper edges of every histogram's buckets: 0.001, 0.002, 0.005, 0.01 and so on, up to 500.
BUCKETS = [digit * 10**power / 1000 for power in range(6) for digit in (1, 2, 5)]

_Seconds = Annotated[float, Meta(ge=0, le=2**31)]


class HistogramData(Struct, array_like=True):
    """A histogram over `BUCKETS`. The counts are not cumulative, and the last one has no upper edge."""

    total: float = 0.0  # the sum of the values
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))

    def add(self, value: float, times: int = 1) -> None:
        self.total += value * times
        self.counts[bisect_left(BUCKETS, value)] += times


class StageStats(Struct, array_like=True):
    """The statistics of one stage."""

    requests: int = 0  # the requests that are in the stage now
    seconds: HistogramData = field(default_factory=HistogramData)  # how long requests spent in the stage


class Timings(Struct):
    """An engine's histograms, as part of `EngineStats`."""

    # The keys are `str` and not `Stage`, so that a router can decode a newer worker's stages.
    stages: dict[str, StageStats] = field(default_factory=lambda: {stage: StageStats() for stage in STAGES})
    token_gaps_s: HistogramData = field(default_factory=HistogramData)  # every ITL
    transfers_gb_s: HistogramData = field(default_factory=HistogramData)  # the speed of each KV transfer


class TraceMark(Struct, frozen=True, array_like=True):
    """The trace context of a `Submit`. The engine returns it in each span, so the sender keeps no table."""

    trace_id: Annotated[bytes, Meta(min_length=16, max_length=16)]
    parent_id: Annotated[bytes, Meta(min_length=8, max_length=8)]
    sent_ns: Annotated[int, Meta(ge=0, le=2**62)]  # when it was sent, on the sender's clock


class StageSpan(Struct, frozen=True, array_like=True):
    """One visit of a traced request to a stage. It has only durations, so clocks need not be synchronised."""

    mark: TraceMark
    stage: str
    start_s: _Seconds  # counts from when the request reached the engine
    length_s: _Seconds
