"""Stand-ins for a device and a link that compute and carry nothing, and take as long as real ones."""

from functools import partial

from ...engine.scheduler.output import RunnerOutput, SamplingRequest, SchedulerOutput
from ...transfer.transports import interface
from ...transfer.transports.interface import ByteRange, WriteCallback
from ..simulator.lane import StandInLane
from ..simulator.model import BLOCKS, stand_in_specs
from ..simulator.network import Node
from ..simulator.timeline import Timeline
from .profile import Profile


class Device:
    """Time slices are much shorter than steps, so a step is slowed evenly for as long as another runs."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._work_left_s: dict[PacedLane, float] = {}
        self._counted_at = 0.0
        self._changes = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._work_left_s)

    def start(self, lane: "PacedLane", work_s: float) -> None:
        self._count_work()
        self._work_left_s[lane] = work_s
        self._await_next_end()

    def _slowdown(self, lane: "PacedLane") -> float:
        return lane.slowdown if len(self._work_left_s) > 1 else 1.0

    def _count_work(self) -> None:
        elapsed_s, self._counted_at = self._timeline.now - self._counted_at, self._timeline.now
        for lane in self._work_left_s:
            self._work_left_s[lane] -= elapsed_s / self._slowdown(lane)

    def _await_next_end(self) -> None:
        self._changes += 1
        for lane, work_s in self._work_left_s.items():
            end = partial(self._end, lane, self._changes)
            self._timeline.later(max(0.0, work_s) * self._slowdown(lane), end)

    def _end(self, lane: "PacedLane", changes: int) -> None:
        if changes == self._changes:
            self._count_work()
            del self._work_left_s[lane]
            self._await_next_end()
            lane.end_part()


class PacedLane(StandInLane):
    """A step that marks its blocks runs in a part for each."""

    needs_polling = False

    def __init__(
        self, profile: Profile, device: Device, slowdowns: list[float], wait_s: float, node: Node
    ) -> None:
        super().__init__(pages=0, kv_specs=stand_in_specs())
        self.slowdown = 1.0  # of this step
        self._slowdowns = slowdowns
        self._wait_s = wait_s
        self._profile = profile
        self._device = device
        self._node = node
        self._parts_left = self._draws = 0
        self._part_s = 0.0

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        """Its time starts with `sample`, which follows the end of the step before."""

    def sample(self, plan: SchedulerOutput, choices: list[SamplingRequest]) -> None:
        rows = context = tokens = pairs = draws = 0
        for span in plan.spans:
            draws += span.sampling is not None
            if (count := len(span.tokens)) == 1:
                rows, context = rows + 1, context + span.start
            else:
                tokens, pairs = tokens + count, pairs + count * (span.start + count // 2)
        self._draws, self._blocks, self._parts_left = draws, 0, BLOCKS if plan.marks_blocks else 1
        self.slowdown = self._node.world.random.choice(self._slowdowns)
        self._part_s = self._profile.step_s(rows, context, tokens, pairs) / self._parts_left
        self._device.start(self, self._part_s + self._device.is_busy * self._wait_s / self.slowdown)

    def end_part(self) -> None:
        self._parts_left -= 1
        if self._parts_left:
            self._blocks += 1
            self._device.start(self, self._part_s)
        self._node.wake()

    def result(self) -> RunnerOutput | None:
        return None if self._parts_left else RunnerOutput([0] * self._draws, {})


class PacedLink:
    """All writes of one prefill worker, one after the other. It is the channel to each of its peers."""

    def __init__(self, node: Node, seconds_per_byte: float) -> None:
        self._node = node
        self._seconds_per_byte = seconds_per_byte
        self._free_at = 0.0

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        duration_s = self._seconds_per_byte * sum(each.size for each in ranges)
        self._free_at = max(self._free_at, self._node.world.now) + duration_s
        self._node.at(self._free_at, partial(report, interface.WriteResult()))

    def close(self) -> None:
        """Every write ends by itself."""

    def forget(self) -> None:
        """As `close`."""
