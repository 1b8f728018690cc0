"""Builds the decode and prefill executors of `PdmuxEngine`: a pair for each partition of the device."""

import logging
from collections.abc import Callable

import torch

from ..runner.executor import OwnStreamExecutor, ThreadExecutor
from ..runner.input_batch import BatchShape
from ..runner.model_runner import ModelRunner
from .engine import SmPartition
from .green_contexts import StreamPair

log = logging.getLogger(__name__)


def run_graph_shapes_of_partitions(
    runner: ModelRunner, pairs: list[StreamPair], shapes: list[BatchShape]
) -> None:
    """Runs the forward passes that `partition_gpu` would capture, so that their kernels are compiled."""
    for pair in pairs:
        runner.run_graph_shapes([shape for shape in shapes if shape.has_prefill], pair.prefill_sms)
        runner.run_graph_shapes([shape for shape in shapes if not shape.has_prefill], pair.decode_sms)
        if runner.draft and runner.draft.graph_shapes:
            runner.draft.run_graph_shapes(runner.draft.graph_shapes, pair.decode_sms)


def partition_gpu(
    runner: ModelRunner, pairs: list[StreamPair], shapes: list[BatchShape], max_tokens: int
) -> list[SmPartition]:
    """Builds a pair of executors for each SM partition, from a runner that has been warmed up.

    Each executor captures only the CUDA graphs of its own phase.
    """
    decode_done, prefill_done = torch.Event(runner.device), torch.Event(runner.device)

    def executor(stream: torch.cuda.Stream, num_sms: int, is_prefill: bool) -> OwnStreamExecutor:
        own = runner.for_another_executor()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            own.warm_up([(0, max_tokens if is_prefill else 2)], 0)
        if own_shapes := [shape for shape in shapes if shape.has_prefill == is_prefill]:
            own.capture_graphs(own_shapes, stream, num_sms)
        if runner.draft and runner.draft.graph_shapes and not is_prefill:
            own.draft = runner.draft.for_another_executor()
            own.draft.capture_graphs(runner.draft.graph_shapes, stream, num_sms)
        return OwnStreamExecutor(own, stream, prefill_done if is_prefill else decode_done)

    torch.cuda.empty_cache()  # the stream that warmed the runner up will run no more steps
    *sizes, total = (pair.decode_sms for pair in pairs)
    log.info("while prefill runs, decode gets one of %s of the GPU's %d SMs", sizes, total)
    return [
        SmPartition(decode_sms, executor(decode, decode_sms, False), executor(prefill, prefill_sms, True))
        for decode_sms, prefill_sms, decode, prefill in pairs
    ]


def partition_cores(runner: ModelRunner, threads: int, wake: Callable[[], None]) -> list[SmPartition]:
    """Returns the CPU's only partition, in which each phase gets half of the threads."""
    half = max(1, threads // 2)
    runners = runner, runner.for_another_executor()
    return [SmPartition(half, *(ThreadExecutor(each, half, wake, sharers=2) for each in runners))]
