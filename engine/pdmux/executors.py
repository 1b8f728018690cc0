"""The lanes that two phases on one device run on."""

import logging
from collections.abc import Callable

import torch

from ..runner.executor import OwnStreamExecutor, ThreadExecutor
from ..runner.input_batch import BatchShape
from ..runner.model_runner import ModelRunner
from .engine import SmPartition
from .green_contexts import stream_pairs

log = logging.getLogger(__name__)


def partition_gpu(runner: ModelRunner, shapes: list[BatchShape], longest_prompt: int) -> list[SmPartition]:
    """Takes a runner that is warm. Each lane captures those of the graphs that its phase can use."""

    def lane(
        stream: torch.cuda.Stream, num_sms: int, last_step: torch.Event, for_prompts: bool
    ) -> OwnStreamExecutor:
        own = runner.for_another_executor()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            own.warm_up([(0, longest_prompt if for_prompts else 2)], 0)
        if own_shapes := [shape for shape in shapes if shape.has_prefill == for_prompts]:
            own.capture_graphs(own_shapes, stream, num_sms)
        if runner.draft and runner.draft.graph_shapes and not for_prompts:
            own.draft = runner.draft.for_another_executor()
            own.draft.capture_graphs(runner.draft.graph_shapes, stream, num_sms)
        return OwnStreamExecutor(own, stream, last_step)

    torch.cuda.empty_cache()  # the stream that warmed the runner up will run no step
    pairs = stream_pairs(runner.device)
    of_streams, of_prompts = torch.Event(runner.device), torch.Event(runner.device)
    sizes = [pair.num_sms for pair in pairs]
    log.info("beside prompts, streams get one of %s of the GPU's %d processors", sizes[:-1], sizes[-1])
    rests = [*(sizes[-1] - size for size in sizes[:-1]), sizes[-1]]
    return [
        SmPartition(size, lane(first, size, of_streams, False), lane(second, rest, of_prompts, True))
        for (size, first, second), rest in zip(pairs, rests, strict=True)
    ]


def partition_cores(runner: ModelRunner, threads: int, wake: Callable[[], None]) -> list[SmPartition]:
    """On the CPU each phase keeps half of the threads."""
    half = max(1, threads // 2)
    first, second = (
        ThreadExecutor(each, half, wake, lanes=2) for each in (runner, runner.for_another_executor())
    )
    return [SmPartition(half, first, second)]
