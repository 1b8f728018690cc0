"""Prefill-decode multiplexing (`--enable-pdmux`): both phases run at once, on disjoint SMs of one GPU.

Each phase has an `Engine` of its own. They share one scheduler and one KV cache, so a request passes from
prefill to decode without a copy. `SmPartitioner` chooses how the SMs are divided, and `executors.py` builds a
pair of executors for each choice.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import Engine, Executor
from ..scheduler.batch import BatchKind
from ..scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from ..scheduler.scheduler import Scheduler
from .decode_costs import DecodeCosts, DecodeLoad

# The partitioner aims at this share of the ITL target, because step times vary and the host adds jitter.
_TARGET_SHARE = 0.88
# While prefill runs, a decode step is scheduled this long before the previous one is expected to end. That
# covers the host's time to launch it, even if a prefill step is being launched at that moment.
_SCHEDULING_LEAD_S = 0.005


class SmPartition(NamedTuple):
    """One way to divide the SMs between decode and prefill, with an executor for each phase.

    In a list of partitions, the last gives both phases all SMs. It is used when one phase runs alone.
    """

    decode_sms: int
    decode: Executor
    prefill: Executor


class SmPartitioner:
    """Gives decode the fewest SMs that meet the ITL target, and gives a phase that runs alone all of them.

    Only a prefill step changes the partition, and decode follows it. Otherwise the two could use the same
    SMs.
    """

    def __init__(self, scheduler: Scheduler, num_sms: Sequence[int]) -> None:
        self._running = scheduler.running
        self._target_s = _TARGET_SHARE * scheduler.config.itl_target_s
        self._whole = len(num_sms) - 1
        self._prefill_partitions: deque[int] = deque()  # of the prefill steps in flight, oldest first
        config = scheduler.config
        self._weight_tokens = config.weight_tokens
        self._state_tokens = 2 * config.tokens_in(config.kv_specs.num_state_pages)  # it is read and written
        self._decode_steps: deque[tuple[int, DecodeLoad]] = deque()  # those in flight, with their partitions
        self._costs = DecodeCosts(num_sms)

    def for_prefill(self, batch: SchedulerOutput) -> int:
        """Returns the partition for a prefill step, which the decode steps during it then follow."""
        partition, rows = self._whole, {span.row for span in batch.spans}
        decodes = [request for request in self._running if request.will_decode_next]
        if any(request.row not in rows for request in decodes):
            load = self._load([request.num_scheduled_tokens for request in decodes])
            last = max(0, self._whole - 1)  # the largest share that leaves SMs for prefill
            fitting = (each for each in range(last) if self._costs.longest_s(each, load) <= self._target_s)
            partition = next(fitting, last)
        self._prefill_partitions.append(partition)
        return partition

    def for_decode(self, batch: SchedulerOutput) -> int:
        """Returns the largest partition that shares no SM with any prefill step in flight."""
        partition = min(self._prefill_partitions, default=self._whole)
        self._decode_steps.append((partition, self._load([span.start + 1 for span in batch.spans])))
        return partition

    def record_prefill(self, duration_s: float) -> None:
        self._prefill_partitions.popleft()

    def record_decode(self, duration_s: float) -> None:
        self._costs.record(*self._decode_steps.popleft(), duration_s)

    def shortest_decode_s(self) -> float:
        """Returns the least time that the oldest decode step in flight may take, or 0 if that is unknown."""
        return self._costs.shortest_s(*self._decode_steps[0]) if self._decode_steps else 0.0

    def _load(self, lengths: list[int]) -> DecodeLoad:
        """Returns the size of a decode step whose requests have contexts of these lengths."""
        return DecodeLoad(
            len(lengths), self._weight_tokens + sum(lengths) + len(lengths) * self._state_tokens
        )


class _PhaseExecutor:
    """Runs each step of one phase on the partition that `choose` picks, and reports its duration."""

    def __init__(
        self,
        executors: Sequence[Executor],
        choose: Callable[[SchedulerOutput], int],
        record: Callable[[float], None],
        clock: Callable[[], float],
    ) -> None:
        self.needs_polling = executors[0].needs_polling
        self._executors, self._choose, self._record, self._clock = executors, choose, record, clock
        self._forwarded = self._sampled = 0
        self._sampled_at = 0.0

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        self._forwarded = self._choose(batch)
        self._executors[self._forwarded].forward(batch, track_completion)

    def forward_done(self) -> bool:
        return self._executors[self._forwarded].forward_done()

    def drafts(self) -> list[list[int]] | None:
        return self._executors[self._forwarded].drafts()

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._sampled, self._sampled_at = self._forwarded, self._clock()
        self._executors[self._sampled].sample(batch, inputs)

    def result(self) -> RunnerOutput | None:
        if (output := self._executors[self._sampled].result()) is not None:
            self._record(self._clock() - self._sampled_at)
        return output

    def layer_slices_done(self) -> int:
        return self._executors[self._sampled].layer_slices_done()


class PdmuxEngine:
    """Drives a decode engine and a prefill engine. The event loop uses it as it would an `Engine`."""

    def __init__(
        self, scheduler: Scheduler, partitions: Sequence[SmPartition], clock: Callable[[], float]
    ) -> None:
        sizes, decodes, prefills = zip(*partitions, strict=True)
        self._partitioner = partitioner = SmPartitioner(scheduler, sizes)
        decode = _PhaseExecutor(decodes, partitioner.for_decode, partitioner.record_decode, clock)
        prefill = _PhaseExecutor(prefills, partitioner.for_prefill, partitioner.record_prefill, clock)
        self.scheduler = scheduler
        self.executor = decode
        self._decode = Engine(scheduler, decode, clock, BatchKind.DECODE)
        self._prefill = Engine(scheduler, prefill, clock, BatchKind.PREFILL)
        self._prefill_waited = False
        self._decode_is_deferred = False

    @property
    def busy(self) -> bool:
        return self._decode.busy or self._prefill.busy

    @property
    def step_age_s(self) -> float:
        return max(self._decode.step_age_s, self._prefill.step_age_s)

    def advance(self, may_schedule: bool = True) -> bool:
        """Advances both engines, and returns whether the caller should call again without sleeping.

        Launching a prefill step takes the host milliseconds. So when decode has advanced, prefill waits for
        the next call, and the event loop sends the new tokens first.
        """
        wants_decode = may_schedule or self._decode_is_deferred
        self._decode_is_deferred = wants_decode and self._is_too_early_for_decode()
        advanced = self._decode.advance(wants_decode and not self._decode_is_deferred)
        self._prefill_waited = advanced and not self._prefill_waited
        return self._prefill_waited or self._prefill.advance(may_schedule) or advanced

    def _is_too_early_for_decode(self) -> bool:
        """Whether the next decode step should wait, because a prefill step may yet add a request to it.

        If it were scheduled at once, a request's second token would wait for two steps that lack it. Only a
        loop that polls its executor comes back in time.
        """
        if not (self.executor.needs_polling and self._prefill.busy):
            return False
        return self._decode.step_age_s + _SCHEDULING_LEAD_S < self._partitioner.shortest_decode_s()
