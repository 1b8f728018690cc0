"""Where steps run: on a CUDA stream, or on a thread that stands in for one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from ...common.protocol.engine import MAX_SAMPLES
from ..scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from .async_output import AsyncRunnerOutput
from .model_runner import ModelRunner
from .torch_threads import AdaptiveThreads


class CudaExecutor:
    needs_polling = True

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._done = torch.Event(runner.device)
        self._tokens = torch.empty(runner.max_running * MAX_SAMPLES, dtype=torch.int32, pin_memory=True)
        self._count = 0
        self._output = AsyncRunnerOutput()
        self._forwarded = torch.Event(runner.device)
        self._marks: list[torch.Event] = []
        self._next_marks: list[torch.Event] = []

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        self._next_marks = []
        self._runner.forward(plan, self._mark)
        if watched:
            self._forwarded.record()

    def forward_done(self) -> bool:
        return self._forwarded.query()

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._marks = self._next_marks
        tokens, self._output = self._runner.sample(plan, inputs)
        self._count = len(tokens)
        self._tokens[: self._count].copy_(tokens, non_blocking=True)
        self._done.record()

    def result(self) -> RunnerOutput | None:
        if not self._done.query():
            return None
        return self._output.read(self._tokens[: self._count].tolist())

    def blocks_done(self) -> int:
        return sum(mark.query() for mark in self._marks)

    def _mark(self, blocks: int) -> None:
        self._next_marks.append(torch.Event(self._runner.device))
        self._next_marks[-1].record()


class OwnStreamExecutor(CudaExecutor):
    """One of several that take turns with the same requests. `last_step` keeps their steps in order."""

    def __init__(self, runner: ModelRunner, stream: torch.cuda.Stream, last_step: torch.Event) -> None:
        super().__init__(runner)
        self._stream = stream
        self._last_step = last_step

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        with torch.cuda.stream(self._stream):
            self._last_step.wait()
            super().forward(plan, watched)

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        with torch.cuda.stream(self._stream):
            super().sample(plan, inputs)
            self._last_step.record()


class ThreadExecutor:
    """A CPU step can take many seconds. Meanwhile the loop must answer pings and move pages."""

    needs_polling = False

    def __init__(self, runner: ModelRunner, threads: int, wake: Callable[[], None], lanes: int = 1) -> None:
        """`threads` is this lane's limit, and `lanes` is the number of lanes that share the cores."""
        self._runner = runner
        self._wake = wake
        self._compute_threads = AdaptiveThreads(threads, lanes)
        self._thread = ThreadPoolExecutor(1, "lane")
        self._forward: Future[None]
        self._outcome: Future[RunnerOutput]
        self._sampled: SchedulerOutput | None = None
        self._marked: tuple[SchedulerOutput | None, int] = None, 0

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        self._forward = self._thread.submit(self._run_forward, plan)
        if watched:
            self._forward.add_done_callback(lambda _: self._wake())

    def forward_done(self) -> bool:
        return self._forward.done()

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._sampled = plan
        self._outcome = self._thread.submit(self._sample, plan, inputs, self._forward)
        self._outcome.add_done_callback(lambda _: self._wake())

    def result(self) -> RunnerOutput | None:
        return self._outcome.result() if self._outcome.done() else None

    def blocks_done(self) -> int:
        plan, blocks = self._marked
        return blocks if plan is self._sampled else 0

    def _run_forward(self, plan: SchedulerOutput) -> None:
        self._compute_threads.adjust()
        self._runner.forward(plan, partial(self._mark, plan), on_layer=self._compute_threads.adjust)

    def _mark(self, plan: SchedulerOutput, blocks: int) -> None:
        self._marked = plan, blocks
        self._wake()

    def _sample(
        self, plan: SchedulerOutput, inputs: list[ProcessorInput], forward: Future[None]
    ) -> RunnerOutput:
        forward.result()  # raises what the forward pass raised
        tokens, output = self._runner.sample(plan, inputs)
        return output.read(tokens.tolist())
