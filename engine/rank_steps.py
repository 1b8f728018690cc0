"""Rank 0 alone schedules. The other ranks run each of its plans, and have nothing to answer."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..common.ranks import Ranks
from ..common.reactor import Reactor
from .core import Lane
from .plan import Plan
from .runner import ModelRunner

_TOPIC = b"step"


class LeadingLane:
    """Rank 0's lane. A step ends in a collective, so its result here means that it has ended everywhere."""

    def __init__(self, lane: Lane, ranks: Ranks) -> None:
        self.needs_polling = lane.needs_polling
        self.sample, self.result, self.blocks_done = lane.sample, lane.result, lane.blocks_done
        self.forward_done = lane.forward_done
        self._lane = lane
        self._ranks = ranks

    def forward(self, plan: Plan, watched: bool) -> None:
        self._ranks.send(_TOPIC, plan)
        self._lane.forward(plan, watched)


def follow_steps(runner: ModelRunner, ranks: Ranks, reactor: Reactor, threads: int) -> None:
    """On a thread of their own, so that pages move meanwhile. A step's failure is raised in the reactor."""

    def prepare() -> None:
        torch.set_num_threads(threads)
        if runner.device.type == "cuda":
            torch.cuda.set_device(runner.device)

    def step(plan: Plan) -> None:
        runner.forward(plan)
        runner.sample(plan)

    def queue(plan: Plan) -> None:
        thread.submit(step, plan).add_done_callback(raise_failure)

    def raise_failure(future: Future[None]) -> None:
        if future.exception():
            reactor.post(future.result)

    thread = ThreadPoolExecutor(1, "lane", prepare)
    ranks.listen(reactor, _TOPIC, Plan, queue)
