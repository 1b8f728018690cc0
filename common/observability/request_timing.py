"""The stages that a request passes in an engine, and the forms in which an engine reports their times."""

from bisect import bisect_left
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

# docs/operate/monitoring.md says what each one means.
Stage = Literal["grammar", "admission", "reservation", "queue", "prefill", "transfer", "receive", "decode"]
STAGES: tuple[Stage, ...] = get_args(Stage)

BUCKETS = [digit * 10**power / 1000 for power in range(6) for digit in (1, 2, 5)]

_Seconds = Annotated[float, Meta(ge=0, le=2**31)]


class Spread(Struct, array_like=True):
    """A histogram. Each count is of the values up to that edge of `BUCKETS`, and above the one before."""

    total: float = 0.0
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))

    def add(self, value: float, times: int = 1) -> None:
        self.total += value * times
        self.counts[bisect_left(BUCKETS, value)] += times


class StageStats(Struct, array_like=True):
    requests: int = 0  # that are in it now
    seconds: Spread = field(default_factory=Spread)


class Timings(Struct):
    # Keyed by text, so that a router can read a newer worker's.
    stages: dict[str, StageStats] = field(default_factory=lambda: {stage: StageStats() for stage in STAGES})
    token_gaps_s: Spread = field(default_factory=Spread)
    transfers_gb_s: Spread = field(default_factory=Spread)


class TraceMark(Struct, frozen=True, array_like=True):
    """Where a request's stages belong in a trace. An engine hands it back, so nobody keeps a table."""

    trace_id: Annotated[bytes, Meta(min_length=16, max_length=16)]
    parent_id: Annotated[bytes, Meta(min_length=8, max_length=8)]
    sent_ns: Annotated[int, Meta(ge=0, le=2**62)]  # on the sender's clock


class StageSpan(Struct, frozen=True, array_like=True):
    """One stay in one stage. It holds durations only, so the engine's clock need not agree with any other."""

    mark: TraceMark
    stage: str
    start_s: _Seconds  # after the request reached the engine
    length_s: _Seconds
