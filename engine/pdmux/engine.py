"""Two phases on one device: streams and prompts step at once, on processors of their own.

Both lanes serve one scheduler and one pool, so a request passes from one to the other without moving a byte.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import Engine, Executor
from ..scheduler.batch import BatchKind
from ..scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from ..scheduler.scheduler import Scheduler

_AIM = 0.85  # of the gap target: one more stream can lengthen a step by a tenth, and a split follows late
_STEPS_REMEMBERED = 8


class SmPartition(NamedTuple):
    """One way to divide the device. In the last of a list each lane has all of it, and should be alone."""

    num_sms: int  # of the streams
    streams: Executor
    prompts: Executor


class SmPartitioner:
    """Gives streams the fewest processors that keep the gap target, and either phase all when it is alone.

    Only a step of prompts changes the split, and the streams follow. Otherwise the two would overlap.
    """

    def __init__(self, scheduler: Scheduler, num_sms: Sequence[int]) -> None:
        self._running = scheduler.running
        self._aim_s = _AIM * scheduler.config.itl_target_s
        self._num_sms = num_sms
        self._whole = len(num_sms) - 1
        self._of_prompts: deque[int] = deque()  # in flight, oldest first
        self._weight_tokens = scheduler.config.weight_tokens
        # A cost is seconds for each token's worth of bytes read, times processors. It is lower with fewer of
        # them, so the latest steps never promise too much of a smaller split, and its own may know better.
        self._latest_costs = deque([0.0, 0.0], _STEPS_REMEMBERED)
        self._own_costs = [deque([math.inf, math.inf], _STEPS_REMEMBERED) for _ in num_sms]

    def for_prompts(self, plan: SchedulerOutput) -> int:
        split = self._whole
        if self._has_streams_beside(plan):
            last = max(0, self._whole - 1)
            split = next((each for each in range(last) if self._keeps_target(each)), last)
        self._of_prompts.append(split)
        return split

    def for_streams(self, plan: SchedulerOutput) -> int:
        return self._of_prompts[0] if self._of_prompts else self._whole

    def note_prompts(self, split: int, duration_s: float) -> None:
        self._of_prompts.popleft()

    def note_streams(self, split: int, duration_s: float) -> None:
        cost = duration_s * self._num_sms[split] / self._tokens_read()
        self._latest_costs.append(cost)
        self._own_costs[split].append(cost)

    def _keeps_target(self, split: int) -> bool:
        """One slow step may be a change of split."""
        cost = min(sorted(costs)[-2] for costs in (self._latest_costs, self._own_costs[split]))
        return cost * self._tokens_read() <= self._aim_s * self._num_sms[split]

    def _tokens_read(self) -> int:
        return self._weight_tokens + sum(
            request.num_scheduled_tokens for request in self._running if request.will_decode_next
        )

    def _has_streams_beside(self, plan: SchedulerOutput) -> bool:
        rows = {span.row for span in plan.spans}
        return any(request.will_decode_next and request.row not in rows for request in self._running)


class _MovingLane:
    """Runs each step on one of a phase's lanes. Those keep their steps in order among themselves."""

    def __init__(
        self,
        lanes: Sequence[Executor],
        choose: Callable[[SchedulerOutput], int],
        note: Callable[[int, float], None],
        clock: Callable[[], float],
    ) -> None:
        self.needs_polling = lanes[0].needs_polling
        self._lanes, self._choose, self._note, self._clock = lanes, choose, note, clock
        self._forwarded = self._sampled = 0
        self._sampled_at = 0.0

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        self._forwarded = self._choose(plan)
        self._lanes[self._forwarded].forward(plan, watched)

    def forward_done(self) -> bool:
        return self._lanes[self._forwarded].forward_done()

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._sampled, self._sampled_at = self._forwarded, self._clock()
        self._lanes[self._sampled].sample(plan, inputs)

    def result(self) -> RunnerOutput | None:
        if (outcome := self._lanes[self._sampled].result()) is not None:
            self._note(self._sampled, self._clock() - self._sampled_at)
        return outcome

    def blocks_done(self) -> int:
        return self._lanes[self._sampled].blocks_done()


class PdmuxEngine:
    """To the loop it is an `Engine`."""

    def __init__(
        self, scheduler: Scheduler, splits: Sequence[SmPartition], clock: Callable[[], float]
    ) -> None:
        divider = SmPartitioner(scheduler, [split.num_sms for split in splits])
        streams = _MovingLane([s.streams for s in splits], divider.for_streams, divider.note_streams, clock)
        prompts = _MovingLane([s.prompts for s in splits], divider.for_prompts, divider.note_prompts, clock)
        self.scheduler = scheduler
        self.executor = streams
        self._streams = Engine(scheduler, streams, clock, BatchKind.DECODE)
        self._prompts = Engine(scheduler, prompts, clock, BatchKind.PREFILL)
        self._prompts_waited = False

    @property
    def busy(self) -> bool:
        return self._streams.busy or self._prompts.busy

    @property
    def step_age_s(self) -> float:
        return max(self._streams.step_age_s, self._prompts.step_age_s)

    def turn(self, may_schedule: bool = True) -> bool:
        """Launching prompts takes the host milliseconds. So tokens get one turn in which to leave first."""
        moved = self._streams.turn(may_schedule)
        self._prompts_waited = moved and not self._prompts_waited
        return self._prompts_waited or self._prompts.turn(may_schedule) or moved
