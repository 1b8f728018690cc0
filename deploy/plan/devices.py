"""The executor and the KV transport that `prediction.py` gives to simulated workers.

They compute and move nothing, and take as much virtual time as the profile says that real ones take.
"""

from functools import partial

from ...engine.scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from ...transfer.protocol import Endpoint
from ...transfer.transports.interface import ByteRange, Channel, WriteCallback, WriteResult
from ..simulator.model import LAYOUT, NUM_LAYER_SLICES
from ..simulator.timeline import Timeline
from ..simulator.worker import SimulatedWorker
from .dp_attention import DpAttention, StepWork
from .profile import Profile


class Device:
    """One GPU, which a prefill worker and a decode worker may share by time slicing.

    Time slices are much shorter than steps, so a step is slowed evenly for as long as another one runs.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._work_left_s: dict[ProfiledExecutor, float] = {}
        self._updated_at = 0.0
        self._generation = 0  # grows whenever work starts or ends, which invalidates the scheduled ends

    @property
    def is_busy(self) -> bool:
        return bool(self._work_left_s)

    def start(self, executor: "ProfiledExecutor", work_s: float) -> None:
        """Starts work that takes `work_s` on an idle device. Its end calls `executor.on_part_done`."""
        self._update_work_left()
        self._work_left_s[executor] = work_s
        self._schedule_ends()

    def _slowdown(self, executor: "ProfiledExecutor") -> float:
        return executor.slowdown if len(self._work_left_s) > 1 else 1.0

    def _update_work_left(self) -> None:
        elapsed_s, self._updated_at = self._timeline.now - self._updated_at, self._timeline.now
        for executor in self._work_left_s:
            self._work_left_s[executor] -= elapsed_s / self._slowdown(executor)

    def _schedule_ends(self) -> None:
        self._generation += 1
        for executor, work_s in self._work_left_s.items():
            end = partial(self._end, executor, self._generation)
            self._timeline.later(max(0.0, work_s) * self._slowdown(executor), end)

    def _end(self, executor: "ProfiledExecutor", generation: int) -> None:
        if generation == self._generation:
            self._update_work_left()
            del self._work_left_s[executor]
            self._schedule_ends()
            executor.on_part_done()


class ProfiledExecutor:
    """An `Executor` whose steps take the profile's times, and always sample token 0.

    A step whose KV is sent slice by slice runs as one part for each layer slice.
    """

    needs_polling = False

    def __init__(
        self, worker: SimulatedWorker, profile: Profile, device: Device, dp_attention: DpAttention | None
    ) -> None:
        self._dp_attention = dp_attention
        self.slowdown = 1.0  # of the current step, while the other role uses the device too
        self._worker, self._profile, self._device = worker, profile, device
        self._slowdowns, self._wait_s = [1.0], 0.0
        if (sharing := profile.sharing) and worker.spec.role == "prefill":
            self._slowdowns, self._wait_s = [sharing.prefill], sharing.prefill_wait_ms / 1000
        elif sharing:
            self._slowdowns = sharing.decode
        self._parts_left = self._layer_slices_done = self._num_sampled = 0
        self._part_s = 0.0

    def forward(self, plan: SchedulerOutput, track_completion: bool) -> None:
        """Does nothing. A step's time starts at `sample`, which follows the end of the previous step."""

    def forward_done(self) -> bool:
        return True

    def drafts(self) -> list[list[int]] | None:
        return []

    def sample(self, plan: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        batch_size = context_tokens = prefill_tokens = query_key_pairs = 0
        for span in plan.spans:
            if (count := len(span.tokens)) == 1:
                batch_size += 1
                context_tokens += span.start
            else:
                prefill_tokens += count
                query_key_pairs += count * (span.start + count // 2)
        self._num_sampled = sum(span.sampling is not None for span in plan.spans)
        self._layer_slices_done, self._parts_left = 0, NUM_LAYER_SLICES if plan.reports_layer_progress else 1
        self.slowdown = self._worker.world.random.choice(self._slowdowns)
        work = StepWork(batch_size, context_tokens, prefill_tokens, query_key_pairs)
        if (group := self._worker.group) and (costs := self._dp_attention):
            group.enter_step(self._worker.spec.dp_rank, work, lambda parts: self._start(costs.step_s(parts)))
        else:
            self._start(self._profile.step_s(*work))

    def _start(self, step_s: float) -> None:
        self._part_s = step_s / self._parts_left
        self._device.start(self, self._part_s + self._device.is_busy * self._wait_s / self.slowdown)

    def on_part_done(self) -> None:
        self._parts_left -= 1
        if self._parts_left:
            self._layer_slices_done += 1
            self._device.start(self, self._part_s)
        self._worker.wake()

    def layer_slices_done(self) -> int:
        return self._layer_slices_done

    def result(self) -> RunnerOutput | None:
        return None if self._parts_left else RunnerOutput([0] * self._num_sampled, {})


class ProfiledTransport:
    """A `Transport` that sends all of one worker's KV writes over one link, one after another.

    It is also its own `Channel` to every peer. No write fails, so its fencing methods are empty.
    """

    path = "simulated"
    ports: tuple[int, ...] = ()

    def __init__(self, worker: SimulatedWorker, profile: Profile, link_bytes_per_s: float) -> None:
        self.endpoint = Endpoint(worker.spec.num_pages * LAYOUT.page_bytes)
        self._worker = worker
        # A simulated page has fewer bytes than the real model's, so each byte takes longer.
        page_s = profile.kv_bytes_per_token * profile.page_size / link_bytes_per_s
        self._seconds_per_byte = page_s / LAYOUT.page_bytes
        self._free_at = 0.0

    def open(self, endpoint: Endpoint) -> Channel:
        return self

    def write(self, ticket: int, ranges: list[ByteRange], report: WriteCallback) -> None:
        duration_s = self._seconds_per_byte * sum(each.size for each in ranges)
        self._free_at = max(self._free_at, self._worker.world.now) + duration_s
        self._worker.at(self._free_at, partial(report, WriteResult()))

    def revoke(self, ticket: int) -> bool:
        return True

    def accept_writes(self) -> None: ...

    def allow(self, ticket: int, extents: list[tuple[int, int]]) -> None: ...

    def close(self) -> None: ...

    def on_peer_exit(self) -> None: ...
