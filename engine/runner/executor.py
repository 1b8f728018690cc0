"""The executors, which run a `ModelRunner`'s steps without blocking the engine's event loop.

`Engine` drives them through the `Executor` protocol of `core.py`. On a GPU the work is queued on a CUDA
stream. On the CPU a thread takes the stream's place.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from ...common.protocol.engine import MAX_SAMPLES
from ..scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from .async_output import AsyncRunnerOutput
from .model_runner import ModelRunner
from .torch_threads import AdaptiveThreads


class CudaExecutor:
    """Launches steps on the current CUDA stream, and polls CUDA events to learn when they have ended."""

    needs_polling = True

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._done = torch.Event(runner.device)
        self._tokens = torch.empty(runner.max_running * MAX_SAMPLES, dtype=torch.int32, pin_memory=True)
        self._num_tokens = 0
        self._output = AsyncRunnerOutput()
        self._forwarded = torch.Event(runner.device)
        self._drafted, self._drafts = torch.Event(runner.device), torch.empty(0)
        # An event for each layer slice: in the step that was last sampled, and in the one after it.
        self._slice_events: list[torch.Event] = []
        self._next_slice_events: list[torch.Event] = []

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        self._next_slice_events = []
        self._runner.forward(batch, self._on_layer_slices_done, on_drafts=self._on_drafts)
        if track_completion:
            self._forwarded.record()

    def forward_done(self) -> bool:
        return self._forwarded.query()

    def drafts(self) -> list[list[int]] | None:
        return self._drafts.T.tolist() if self._drafted.query() else None

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._slice_events = self._next_slice_events
        tokens, self._output = self._runner.sample(batch, inputs)
        self._num_tokens = len(tokens)
        self._tokens[: self._num_tokens].copy_(tokens, non_blocking=True)
        self._done.record()

    def result(self) -> RunnerOutput | None:
        if not self._done.query():
            return None
        return self._output.read(self._tokens[: self._num_tokens].tolist())

    def layer_slices_done(self) -> int:
        return sum(event.query() for event in self._slice_events)

    def _on_layer_slices_done(self, slices: int) -> None:
        self._next_slice_events.append(torch.Event(self._runner.device))
        self._next_slice_events[-1].record()

    def _on_drafts(self, drafts: Tensor) -> None:
        self._drafts = drafts
        self._drafted.record()


class OwnStreamExecutor(CudaExecutor):
    """A `CudaExecutor` with a stream of its own, for one phase of pdmux on one SM partition.

    The executors of a phase serve the same requests in turn. They share the event `last_step`, which keeps
    their steps in order across the streams.

    A step also waits for the forward passes that the executors in `overlapping` have launched, which use some
    of its SMs. On shared SMs each short decode kernel would wait for a long prefill kernel, and the decode
    step would take as long as the prefill step.
    """

    def __init__(
        self,
        runner: ModelRunner,
        stream: torch.cuda.Stream,
        last_step: torch.Event,
        overlapping: Sequence["OwnStreamExecutor"] = (),
    ) -> None:
        super().__init__(runner)
        self._stream = stream
        self._last_step = last_step
        self._overlapping = overlapping

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        with torch.cuda.stream(self._stream):
            self._last_step.wait()
            for other in self._overlapping:
                other._forwarded.wait()
            super().forward(batch, track_completion=True)

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        with torch.cuda.stream(self._stream):
            super().sample(batch, inputs)
            self._last_step.record()


class ThreadExecutor:
    """Runs steps on a thread of its own, and calls `wake` when there is progress.

    A step on the CPU can take many seconds, during which the event loop must still answer pings and send
    pages.
    """

    needs_polling = False

    def __init__(self, runner: ModelRunner, threads: int, wake: Callable[[], None], sharers: int = 1) -> None:
        """`threads` limits this executor's OpenMP threads, and `sharers` executors divide the free cores."""
        self._runner = runner
        self._wake = wake
        self._compute_threads = AdaptiveThreads(threads, sharers)
        self._thread = ThreadPoolExecutor(1, "executor")
        self._forward: Future[None]
        self._result: Future[RunnerOutput]
        self._drafts: list[list[int]] | None = None
        self._sampled: SchedulerOutput | None = None
        self._progress: tuple[SchedulerOutput | None, int] = None, 0

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        self._drafts = None
        self._forward = self._thread.submit(self._run_forward, batch)
        if track_completion:
            self._forward.add_done_callback(lambda _: self._wake())

    def forward_done(self) -> bool:
        return self._forward.done()

    def drafts(self) -> list[list[int]] | None:
        if self._forward.done():
            self._forward.result()  # raises what the forward pass raised
        return self._drafts

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._sampled = batch
        self._result = self._thread.submit(self._sample, batch, inputs, self._forward)
        self._result.add_done_callback(lambda _: self._wake())

    def result(self) -> RunnerOutput | None:
        return self._result.result() if self._result.done() else None

    def layer_slices_done(self) -> int:
        batch, slices = self._progress
        return slices if batch is self._sampled else 0

    def _run_forward(self, batch: SchedulerOutput) -> None:
        self._compute_threads.adjust()
        on_layer_slices = partial(self._on_layer_slices_done, batch)
        self._runner.forward(batch, on_layer_slices, self._compute_threads.adjust, self._on_drafts)

    def _on_drafts(self, drafts: Tensor) -> None:
        self._drafts = drafts.T.tolist()
        self._wake()

    def _on_layer_slices_done(self, batch: SchedulerOutput, slices: int) -> None:
        self._progress = batch, slices
        self._wake()

    def _sample(
        self, batch: SchedulerOutput, inputs: list[ProcessorInput], forward: Future[None]
    ) -> RunnerOutput:
        forward.result()  # raises what the forward pass raised
        tokens, output = self._runner.sample(batch, inputs)
        return output.read(tokens.tolist())
