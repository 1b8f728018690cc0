"""Builds the decode and prefill executors of `PdmuxEngine`: a pair for each partition of the device."""

import logging
from collections.abc import Callable

import torch

from ..runner.executor import OwnStreamExecutor, ThreadExecutor
from ..runner.input_batch import BatchShape
from ..runner.model_runner import ModelRunner
from ..scheduler.config import PDMUX_PREFILL_TOKENS
from .engine import SmPartition
from .green_contexts import StreamPair

log = logging.getLogger(__name__)


def run_graph_shapes_of_partitions(
    runner: ModelRunner, pairs: list[StreamPair], shapes: list[BatchShape]
) -> None:
    """Runs the passes that `partition_gpu` would capture or warm up, so that their kernels are compiled."""
    for pair in pairs:
        for own, own_shapes in _runners_of(runner, pair, shapes):
            own.warm_up_lm_head()
            if own_shapes:
                own.run_graph_shapes(own_shapes)


def partition_gpu(
    runner: ModelRunner, pairs: list[StreamPair], shapes: list[BatchShape], max_tokens: int
) -> list[SmPartition]:
    """Builds a pair of executors for each SM partition, from a runner that has been warmed up."""
    torch.cuda.empty_cache()  # the stream that warmed the runner up will run no more steps
    *sizes, total = (pair.decode_sms for pair in pairs)
    log.info("while prefill runs, decode gets one of %s of the GPU's %d SMs", sizes, total)
    decode_done, prefill_done = torch.Event(runner.device), torch.Event(runner.device)
    partitions: list[SmPartition] = []
    larger_decodes: list[OwnStreamExecutor] = []
    for pair in reversed(pairs):
        (decode, decode_shapes), (prefill, prefill_shapes) = _runners_of(runner, pair, shapes)
        _warm_up_on(pair.decode, decode, decode_shapes, 2)
        _warm_up_on(pair.prefill, prefill, prefill_shapes, max_tokens)
        decode_executor = OwnStreamExecutor(decode, pair.decode, decode_done)
        prefill_executor = OwnStreamExecutor(prefill, pair.prefill, prefill_done, tuple(larger_decodes))
        partitions.insert(0, SmPartition(pair.decode_sms, decode_executor, prefill_executor))
        larger_decodes.append(decode_executor)
    return partitions


def _runners_of(
    runner: ModelRunner, pair: StreamPair, shapes: list[BatchShape]
) -> list[tuple[ModelRunner, list[BatchShape]]]:
    """Returns a partition's runners with the shapes of their graphs: decode, and then prefill.

    Only prefill on the whole GPU gets the largest graphs, because a step on a part of it is never that large.
    """
    usable = (
        shapes if pair.is_whole else [shape for shape in shapes if shape.num_tokens <= PDMUX_PREFILL_TOKENS]
    )
    return [
        (runner.for_another_executor(pair.decode_sms), [shape for shape in shapes if not shape.has_prefill]),
        (runner.for_another_executor(pair.prefill_sms), [shape for shape in usable if shape.has_prefill]),
    ]


def _warm_up_on(
    stream: torch.cuda.Stream, runner: ModelRunner, shapes: list[BatchShape], max_tokens: int
) -> None:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        runner.warm_up([max_tokens], 0)
    if shapes:
        runner.capture_graphs(shapes, stream)


def partition_cores(runner: ModelRunner, threads: int, wake: Callable[[], None]) -> list[SmPartition]:
    """Returns the CPU's only partition, in which each phase gets half of the threads."""
    half = max(1, threads // 2)
    runners = runner, runner.for_another_executor()
    return [SmPartition(half, *(ThreadExecutor(each, half, wake, sharers=2) for each in runners))]
