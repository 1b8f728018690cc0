"""Makes a runner on a GPU ready for its first request: its stream, its kernels and its graphs."""

import logging

import torch

from ..kernels.interface import Kernels
from ..loader.memory_plan import MemoryPlan
from ..pdmux.engine import SmPartition
from ..pdmux.executors import partition_gpu
from ..scheduler.config import TOKENS_BESIDE_STREAMS
from .cuda_graphs import MAX_MIXED_TOKENS, graph_shapes
from .model_runner import ModelRunner

log = logging.getLogger(__name__)


def warm_up_gpu(
    runner: ModelRunner, kernels: Kernels, capacity: MemoryPlan, graphs: bool, pdmux: bool
) -> list[SmPartition]:
    """With `pdmux`, the graphs belong to the lanes that it returns, and the runner has none."""
    from ..kernels.triton_backend import TritonKernels  # a CPU build of torch comes without Triton

    assert isinstance(kernels, TritonKernels)
    # Mooncake's copies wait for the default stream, and so would wait for every step that is queued.
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream(runner.device))  # type: ignore[no-untyped-call]
    rows, context_length = capacity.rows, capacity.limits.context_length
    longest = min(capacity.step_tokens, context_length)
    runner.warm_up(kernels.warmup_spans(longest, context_length), context_length - 1)
    most_tokens = min(capacity.step_tokens + rows, TOKENS_BESIDE_STREAMS if pdmux else MAX_MIXED_TOKENS)
    shapes = graph_shapes(kernels, rows, most_tokens) if graphs else []
    splits = partition_gpu(runner, shapes, longest) if pdmux else []
    if shapes and not splits:
        runner.capture_graphs(shapes)
    torch.cuda.synchronize()
    log.info("the warm-up has captured CUDA graphs for %d batch shapes", len(shapes))
    return splits
