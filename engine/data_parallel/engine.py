"""The engine of one attention rank, which runs every step together with the worker's other attention ranks.

The loader builds it in place of `Engine` when `--attn-dp-size` is above 1.
"""

from collections.abc import Callable

from ..core import Engine, Executor
from ..scheduler.batch import BatchKind, ScheduledBatch
from ..scheduler.output import RunnerOutput, StepSize
from ..scheduler.scheduler import Scheduler
from .agreement import StepAgreement, size_of_step


class DpAttentionEngine(Engine):
    """An `Engine` that launches a batch only once all attention ranks have agreed on the step's sizes.

    If another rank has a batch and this one has none, it runs an *idle step*: an empty batch, for which the
    model runner computes one token of padding, so that this rank's experts serve the other ranks' tokens.

    `has_host_sync` tells from a step's sizes whether its forward pass waits for the device. On a GPU, the
    launch of such a pass blocks the event loop until the pass has nearly ended. So the engine first applies
    the previous step's results, whose tokens and hand-offs would otherwise be a whole step late.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        clock: Callable[[], float],
        agreement: StepAgreement,
        has_host_sync: Callable[[list[StepSize]], bool] = lambda sizes: False,
    ) -> None:
        super().__init__(scheduler, executor, clock)
        self._agreement, self._has_host_sync = agreement, has_host_sync
        self._proposed: ScheduledBatch | None = None  # it waits for the other ranks' sizes
        self._proposed_at = 0.0

    @property
    def busy(self) -> bool:
        return self._proposed is not None or super().busy

    @property
    def step_age_s(self) -> float:
        """How long the engine has waited for a batch's results, or for the other ranks' proposals."""
        return max(super().step_age_s, self._clock() - self._proposed_at if self._proposed else 0.0)

    def _launch_next_batch(self, may_schedule: bool) -> ScheduledBatch | None:
        if self._proposed is None and (may_schedule or self._agreement.is_called):
            self._propose()
        if self._proposed is None:
            return None
        step = self._proposed.output
        step.rank_sizes = step.rank_sizes or self._agreement.take_sizes() or []
        if not step.rank_sizes or (self._sampled is not None and self._has_host_sync(step.rank_sizes)):
            return None
        if self._sampled is None:  # The watchdog's thread must never count the time without work.
            self._waiting_since = self._clock()
        self._launch(self._proposed)  # If this blocks, `step_age_s` still counts.
        batch, self._proposed = self._proposed, None
        return batch

    def _propose(self) -> None:
        batch = self.scheduler.schedule()
        if batch is None and self._agreement.is_called:
            batch = ScheduledBatch(self.scheduler.allocator, BatchKind.ALL)
        if batch is not None:
            self._proposed_at, self._proposed = self._clock(), batch
            self._agreement.propose(size_of_step(batch.output))

    def _apply_results(self, batch: ScheduledBatch, output: RunnerOutput, duration_s: float) -> None:
        if step := output.experts:
            stats = self.scheduler.stats
            stats.experts = stats.experts.plus(step) if stats.experts else step
        if batch.requests or batch.encoder_tokens:  # The scheduler knows nothing of an idle step.
            super()._apply_results(batch, output, duration_s)
