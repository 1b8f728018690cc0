"""The engine: a scheduler that keeps a lane full."""

from collections.abc import Callable
from typing import Protocol

from .scheduler.batch import BatchKind, ScheduledBatch
from .scheduler.output import RunnerOutput, SamplingRequest, SchedulerOutput
from .scheduler.scheduler import Scheduler


class Executor(Protocol):
    """Runs what it is given in order, somewhere else. No call waits for that."""

    needs_polling: bool  # if not, the lane wakes the loop when a result is ready

    def forward(self, plan: SchedulerOutput, watched: bool) -> None: ...

    def forward_done(self) -> bool:
        """Whether the last forward pass has ended, if it is watched."""

    def sample(self, plan: SchedulerOutput, choices: list[SamplingRequest]) -> None: ...

    def result(self) -> RunnerOutput | None:
        """Of the last `sample`, once it exists."""

    def blocks_done(self) -> int:
        """How many blocks of layers have written their KV in that step, if its plan asked."""


class Engine:
    """Plans and launches a step's forward pass while the step before it still runs."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        clock: Callable[[], float],
        work: BatchKind = BatchKind.ALL,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self._clock = clock
        self._work = work
        self._forwarded: ScheduledBatch | None = None
        self._sampled: ScheduledBatch | None = None
        self._sampled_at = 0.0
        self._blocks_noted = 0

    @property
    def busy(self) -> bool:
        return self._sampled is not None or self._forwarded is not None

    @property
    def step_age_s(self) -> float:
        return 0.0 if self._sampled is None else self._clock() - self._sampled_at

    def turn(self, may_plan: bool = True) -> bool:
        """Does what can be done without waiting, and says whether that was anything.

        `may_plan=False` skips planning when the caller knows that nothing has changed.
        """
        moved = False
        if self._forwarded is None and may_plan:
            self._forwarded = self.scheduler.schedule(self._work)
            if self._forwarded is not None:
                self.executor.forward(self._forwarded.output, watched=self._forwarded.has_grammars)
                moved = True
        if self._sampled is not None:
            if (outcome := self.executor.result()) is not None:
                self.scheduler.update_from_output(self._sampled, outcome, self.step_age_s)
                self._sampled, self._blocks_noted = None, 0
                moved = True
            elif (blocks := self.executor.blocks_done()) > self._blocks_noted:
                self._blocks_noted = blocks
                self.scheduler.note_blocks(self._sampled, blocks)
        step = self._forwarded
        # Masks are computed while the forward pass runs, and the step waits for them no longer than that.
        if step and self._sampled is None and (not step.awaits_masks or self.executor.forward_done()):
            self.executor.sample(step.output, step.choices())
            self._forwarded, self._sampled, self._sampled_at, moved = None, step, self._clock(), True
        return moved
