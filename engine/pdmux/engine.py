"""Prefill-decode multiplexing (`--enable-pdmux`): both phases run at once, on disjoint SMs of one GPU.

Each phase has an `Engine` of its own. They share one scheduler and one KV cache, so a request passes from
prefill to decode without a copy. `SmPartitioner` chooses how the SMs are divided, and `executors.py` builds a
pair of executors for each choice.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import Engine, Executor
from ..scheduler.batch import BatchKind
from ..scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from ..scheduler.scheduler import Scheduler

# The partitioner aims at this share of the ITL target. One more request can lengthen a decode step by a
# tenth, and the partition changes only with the next prefill step.
_TARGET_SHARE = 0.85
_HISTORY_STEPS = 8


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
        self._num_sms = num_sms
        self._whole = len(num_sms) - 1
        self._prefill_partitions: deque[int] = deque()  # of the prefill steps in flight, oldest first
        config = scheduler.config
        self._weight_tokens = config.weight_tokens
        self._state_tokens = 2 * config.tokens_in(config.kv_specs.num_state_pages)  # it is read and written
        # A decode step's cost is its SM-seconds for each token's worth of bytes that it reads. The cost is
        # lower on fewer SMs, so the latest steps are a safe estimate for a smaller partition. That
        # partition's own history may give a lower one.
        self._latest_costs = deque([0.0, 0.0], _HISTORY_STEPS)
        self._costs = [deque([math.inf, math.inf], _HISTORY_STEPS) for _ in num_sms]

    def for_prefill(self, batch: SchedulerOutput) -> int:
        partition = self._whole
        if self._has_other_decodes(batch):
            last = max(0, self._whole - 1)
            partition = next((each for each in range(last) if self._meets_target(each)), last)
        self._prefill_partitions.append(partition)
        return partition

    def for_decode(self, batch: SchedulerOutput) -> int:
        return self._prefill_partitions[0] if self._prefill_partitions else self._whole

    def record_prefill(self, partition: int, duration_s: float) -> None:
        self._prefill_partitions.popleft()

    def record_decode(self, partition: int, duration_s: float) -> None:
        cost = duration_s * self._num_sms[partition] / self._tokens_read()
        self._latest_costs.append(cost)
        self._costs[partition].append(cost)

    def _meets_target(self, partition: int) -> bool:
        """Whether a decode step on this partition is predicted to meet the ITL target.

        The prediction uses the second-highest cost, because a change of partition may cause one slow step.
        """
        cost = min(sorted(costs)[-2] for costs in (self._latest_costs, self._costs[partition]))
        return cost * self._tokens_read() <= self._target_s * self._num_sms[partition]

    def _tokens_read(self) -> int:
        """Returns the bytes of weights, KV and state that a decode step moves, in units of one token's KV."""
        lengths = [request.num_scheduled_tokens for request in self._running if request.will_decode_next]
        return self._weight_tokens + sum(lengths) + len(lengths) * self._state_tokens

    def _has_other_decodes(self, batch: SchedulerOutput) -> bool:
        rows = {span.row for span in batch.spans}
        return any(request.will_decode_next and request.row not in rows for request in self._running)


class _PhaseExecutor:
    """Runs each step of one phase on the partition that `choose` picks, and reports its duration."""

    def __init__(
        self,
        executors: Sequence[Executor],
        choose: Callable[[SchedulerOutput], int],
        record: Callable[[int, float], None],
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

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self._sampled, self._sampled_at = self._forwarded, self._clock()
        self._executors[self._sampled].sample(batch, inputs)

    def result(self) -> RunnerOutput | None:
        if (output := self._executors[self._sampled].result()) is not None:
            self._record(self._sampled, self._clock() - self._sampled_at)
        return output

    def layer_slices_done(self) -> int:
        return self._executors[self._sampled].layer_slices_done()


class PdmuxEngine:
    """Drives a decode engine and a prefill engine. The event loop uses it as it would an `Engine`."""

    def __init__(
        self, scheduler: Scheduler, partitions: Sequence[SmPartition], clock: Callable[[], float]
    ) -> None:
        sizes, decodes, prefills = zip(*partitions, strict=True)
        partitioner = SmPartitioner(scheduler, sizes)
        decode = _PhaseExecutor(decodes, partitioner.for_decode, partitioner.record_decode, clock)
        prefill = _PhaseExecutor(prefills, partitioner.for_prefill, partitioner.record_prefill, clock)
        self.scheduler = scheduler
        self.executor = decode
        self._decode = Engine(scheduler, decode, clock, BatchKind.DECODE)
        self._prefill = Engine(scheduler, prefill, clock, BatchKind.PREFILL)
        self._prefill_waited = False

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
        advanced = self._decode.advance(may_schedule)
        self._prefill_waited = advanced and not self._prefill_waited
        return self._prefill_waited or self._prefill.advance(may_schedule) or advanced
