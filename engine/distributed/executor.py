"""Rank 0 alone schedules. The other ranks run each of its plans, and have nothing to answer."""

import threading
from queue import SimpleQueue

import torch

from ...common.distributed.ranks import Ranks
from ...common.net.reactor import Reactor
from ..core import Executor
from ..runner.model_runner import ModelRunner
from ..runner.torch_threads import AdaptiveThreads
from ..scheduler.output import SchedulerOutput

_TOPIC = b"step"


class BroadcastExecutor:
    """Rank 0's lane. A step ends in a collective of the last stage, so by then it has ended everywhere."""

    def __init__(self, lane: Executor, ranks: Ranks) -> None:
        self.needs_polling = lane.needs_polling
        self.sample, self.result, self.blocks_done = lane.sample, lane.result, lane.blocks_done
        self.forward_done = lane.forward_done
        self._lane = lane
        self._ranks = ranks

    def forward(self, plan: SchedulerOutput, watched: bool) -> None:
        self._ranks.send(_TOPIC, plan)
        self._lane.forward(plan, watched)


def run_follower(runner: ModelRunner, ranks: Ranks, reactor: Reactor, threads: int) -> None:
    """Steps stay on the thread that warmed them up, as cuDNN's plans do. The reactor gets another."""
    plans: SimpleQueue[SchedulerOutput | Exception] = SimpleQueue()

    def react() -> None:
        try:
            if runner.device.type == "cuda":  # transports call the driver, which needs a current context
                torch.cuda.set_device(runner.device)
                torch.cuda.synchronize()
            reactor.run()
        except Exception as error:
            plans.put(error)

    ranks.listen(reactor, _TOPIC, SchedulerOutput, plans.put)
    compute_threads = AdaptiveThreads(threads if runner.device.type == "cpu" else 1)
    threading.Thread(target=react, name="reactor", daemon=True).start()
    while isinstance(plan := plans.get(), SchedulerOutput):
        compute_threads.adjust()
        runner.forward(plan, on_layer=compute_threads.adjust)
        runner.sample(plan)
    raise plan
