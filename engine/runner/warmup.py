"""Prepares a GPU runner for its first request: it sets the stream, compiles kernels and captures graphs."""

import logging

import torch

from ...common.distributed.ranks import Ranks
from ..loader.memory_plan import MemoryPlan
from ..loader.rank_config import RankConfig
from ..pdmux.engine import SmPartition
from ..pdmux.executors import partition_gpu, run_graph_shapes_of_partitions
from ..pdmux.green_contexts import stream_pairs
from ..scheduler.config import PDMUX_PREFILL_TOKENS
from ..speculation.draft_lengths import MAX_DRAFT_MODEL_REQUESTS, MAX_DRAFTING_REQUESTS
from .cuda_graphs import graph_shapes, max_graph_tokens, with_overlap
from .model_runner import ModelRunner

log = logging.getLogger(__name__)


def warm_up_gpu(
    runner: ModelRunner, model: RankConfig, memory: MemoryPlan, ranks: Ranks, graphs: bool
) -> list[SmPartition]:
    """Compiles the runner's kernels, and captures its CUDA graphs if `graphs` is set.

    All ranks call it together. With pdmux it returns the SM partitions, whose executors own the graphs
    instead of `runner`.
    """
    # A CPU build of torch comes without Triton.
    from ..kernels.triton_backend import TritonKernels
    from .parallel_compile import compile_in_parallel

    settings, kernels = model.settings, model.ctx.kernels
    assert isinstance(kernels, TritonKernels)
    # Steps get a stream of their own. Mooncake's copies wait for the default stream, and would wait for them.
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream(runner.device))  # type: ignore[no-untyped-call]
    rows, context_length = memory.rows, memory.limits.context_length
    max_prefill = min(memory.step_tokens, context_length)
    # The ranks exchange hidden states in every step, so each of them runs the steps that any of them needs.
    # Their needs differ: only the last pipeline stage has the LM head, and a stage may have no MoE layer.
    needed = ranks.gather(kernels.warmup_lengths(max_prefill), list[int])
    lengths = sorted({length for of_rank in needed for length in of_rank})
    pairs = stream_pairs(runner.device) if settings.enable_pdmux else []
    max_tokens = max(
        max_graph_tokens(model.source.config, settings.tp_size), PDMUX_PREFILL_TOKENS if pairs else 0
    )
    max_tokens = min(max_tokens, memory.step_tokens + rows)
    shapes = graph_shapes(kernels, rows, max_tokens, memory.limits.draft_tokens) if graphs else []
    expert_tokens = []
    if settings.attn_dp_size > 1:
        shapes = [shape for shape in shapes if not shape.has_prefill]  # All ranks then run eagerly.
        if rule := runner.overlap_rule:
            shapes = [with_overlap(kernels, shape, rows, rule) for shape in shapes]
        most_tokens = settings.attn_dp_size * (max_prefill + rows)
        expert_tokens = [1, *ranks.gather([n + 1 for n in kernels.warmup_lengths(most_tokens)], list[int])[0]]

    if runner.images:
        runner.images.reserve_graph_inputs(max((shape.num_tokens for shape in shapes), default=0))

    def dry_run() -> None:
        with runner.only_representative_layers():
            runner.warm_up(lengths, context_length - 1)
        runner.warm_up_experts(expert_tokens)
        if pairs:
            run_graph_shapes_of_partitions(runner, pairs, shapes)
        elif shapes:
            runner.run_graph_shapes(shapes)

    compile_in_parallel(dry_run, settings.cpu_threads or 1, settings.ranks_per_host)
    runner.warm_up(lengths, context_length - 1)
    runner.warm_up_experts(expert_tokens)
    shapes = shapes if runner.can_be_captured else []
    partitions = partition_gpu(runner, pairs, shapes, max_prefill) if pairs else []
    if shapes and not partitions:
        runner.capture_graphs(shapes)
    if runner.speculation and not shapes:  # Otherwise the graphs have compiled a drafter's kernels.
        has_draft_model = settings.speculative_algorithm == "STANDALONE"
        most = min(rows, MAX_DRAFT_MODEL_REQUESTS if has_draft_model else MAX_DRAFTING_REQUESTS)
        for num_requests in (*range(most, 0, -8), min(2, most)):
            runner.warm_up_drafts(num_requests)
    torch.cuda.synchronize()
    log.info("the warm-up has captured CUDA graphs for %d batch shapes", len(shapes))
    return partitions
