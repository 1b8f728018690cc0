"""Keeps a worker's ranks in step. Only rank 0 schedules, and it sends each batch to the other ranks.

The other ranks run the same forward pass and send no reply.
"""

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
    """Rank 0's executor, which broadcasts each batch before it runs it on the `local` executor.

    A step ends with a collective of the last pipeline stage, so once it has ended here it has ended on every
    rank.
    """

    def __init__(self, local: Executor, ranks: Ranks) -> None:
        self.needs_polling = local.needs_polling
        self.sample, self.result, self.layer_slices_done = local.sample, local.result, local.layer_slices_done
        self.forward_done, self.drafts = local.forward_done, local.drafts
        self._local = local
        self._ranks = ranks

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        self._ranks.send(_TOPIC, batch)
        self._local.forward(batch, track_completion)


def run_follower(runner: ModelRunner, ranks: Ranks, reactor: Reactor, threads: int) -> None:
    """The main loop of every rank but rank 0. It runs the batches that arrive, and ends only with an error.

    The steps stay on the calling thread, which warmed them up. The reactor gets a new thread.
    """
    batches: SimpleQueue[SchedulerOutput | Exception] = SimpleQueue()

    def react() -> None:
        try:
            if runner.device.type == "cuda":  # transports call the driver, which needs a current context
                torch.cuda.set_device(runner.device)
                torch.cuda.synchronize()
            reactor.run()
        except Exception as error:
            batches.put(error)

    ranks.listen(reactor, _TOPIC, SchedulerOutput, batches.put)
    compute_threads = AdaptiveThreads(threads if runner.device.type == "cpu" else 1)
    threading.Thread(target=react, name="reactor", daemon=True).start()
    while isinstance(batch := batches.get(), SchedulerOutput):
        compute_threads.adjust()
        runner.forward(batch, on_layer=compute_threads.adjust)
        runner.sample(batch)
    raise batch
