"""The engine's core loop, which overlaps scheduling on the host with computation on the device.

`EngineLoop` calls `Engine.advance`. Each batch goes through three phases: its forward pass is launched, its
sampling is launched, and its results are applied. Batch N + 1's forward pass is launched while batch N still
runs, and reads N's tokens on the device. Its sampling is launched only after N's results have been applied,
because penalties and grammar masks need those tokens on the host. So at most two batches are in flight.

With speculation they also need the batch's own draft tokens, which the device makes before its forward pass.
"""

from collections.abc import Callable
from typing import Protocol

from .scheduler.batch import BatchKind, ScheduledBatch
from .scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from .scheduler.scheduler import Scheduler


class Executor(Protocol):
    """Runs a `ModelRunner`'s work in order, on a CUDA stream or a thread. No method blocks.

    `runner/executor.py` has the implementations: `CudaExecutor` for a GPU and `ThreadExecutor` for the CPU.
    With several ranks, `BroadcastExecutor` in `distributed/executor.py` wraps one of them.
    """

    needs_polling: bool  # if False, the executor wakes the event loop when a result is ready

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        """Launches the batch's forward pass. Only with `track_completion` may `forward_done` be called."""

    def forward_done(self) -> bool:
        """Whether the latest forward pass has ended."""

    def drafts(self) -> list[list[int]] | None:
        """Returns each row's draft in the latest forward pass, or None if it is not on the host yet.

        It may be called only for a batch in which a row of `processed_rows` has a draft.
        """

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        """Launches the sampling for the latest forward pass."""

    def result(self) -> RunnerOutput | None:
        """Returns the results of the latest `sample`, or None if they are not on the host yet."""

    def layer_slices_done(self) -> int:
        """Returns how many layer slices (see `KvLayout`) of the last sampled batch have written their KV.

        The result has a meaning only for a batch with `reports_layer_progress`.
        """


class Engine:
    """Takes batches from the `Scheduler`, runs them on one `Executor`, and gives the results back.

    An engine process normally has one `Engine` object. With pdmux it has two, which share the scheduler, and
    `kind` limits each to one phase.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        clock: Callable[[], float],
        kind: BatchKind = BatchKind.ALL,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self._clock = clock
        self._kind = kind
        self._forwarded: ScheduledBatch | None = None  # its forward pass is launched, but not its sampling
        self._sampled: ScheduledBatch | None = None  # its sampling is launched, and its results are awaited
        self._waiting_since = 0.0
        self._slices_reported = 0

    @property
    def busy(self) -> bool:
        return self._sampled is not None or self._forwarded is not None

    @property
    def step_age_s(self) -> float:
        """How long the engine has waited for the oldest batch's results or drafts. The watchdog reads it."""
        is_waiting = self._sampled is not None or (self._forwarded and self._forwarded.awaits_drafts)
        return self._clock() - self._waiting_since if is_waiting else 0.0

    def advance(self, may_schedule: bool = True) -> bool:
        """Advances each batch as far as it can without waiting, and returns whether any advanced.

        `may_schedule=False` skips scheduling, for a caller that knows that nothing has changed.
        """
        advanced = False
        if self._forwarded is None:
            self._forwarded = self._launch_next_batch(may_schedule)
            advanced = self._forwarded is not None
        if self._sampled is not None:
            if (output := self.executor.result()) is not None:
                self._apply_results(self._sampled, output, self._clock() - self._waiting_since)
                self._sampled, self._slices_reported = None, 0
                advanced = True
            elif (slices := self.executor.layer_slices_done()) > self._slices_reported:
                self._slices_reported = slices
                self.scheduler.on_layer_slices_done(self._sampled, slices)
        if (batch := self._forwarded) is None or self._sampled is not None:
            return advanced
        if batch.awaits_drafts:
            if (drafts := self.executor.drafts()) is None:
                if advanced:
                    self._waiting_since = self._clock()
                return advanced
            batch.set_draft_tokens(drafts)
        # Grammar masks are computed during the forward pass. Sampling waits for them no longer than that.
        if not batch.awaits_masks or self.executor.forward_done():
            self.executor.sample(batch.output, batch.processor_inputs())
            self._forwarded, self._sampled, self._waiting_since, advanced = None, batch, self._clock(), True
            if batch.num_prefill_tokens:
                batch.hash_prefill_pages()
        return advanced

    def _launch_next_batch(self, may_schedule: bool) -> ScheduledBatch | None:
        """Schedules a batch and launches its forward pass. Returns None if there is nothing to launch."""
        if batch := self.scheduler.schedule(self._kind) if may_schedule else None:
            self._launch(batch)
        return batch

    def _launch(self, batch: ScheduledBatch) -> None:
        self.executor.forward(batch.output, track_completion=batch.has_grammars or batch.awaits_drafts)

    def _apply_results(self, batch: ScheduledBatch, output: RunnerOutput, duration_s: float) -> None:
        self.scheduler.update_from_output(batch, output, duration_s)
