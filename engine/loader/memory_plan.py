"""Sizes the KV pool and sets the scheduler's limits, from the settings and the device's memory.

The loader calls `plan_memory` before it downloads any weight, so a model that does not fit is refused early.
Unlike vLLM, it runs no profiling pass: the scratch memory of a step is estimated from the model's shape.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...common.cgroups import host_memory
from ...common.config.engine import DEFAULT_MEM_FRACTION
from ...common.distributed.ranks import Ranks
from ...common.errors import MODEL_DOES_NOT_FIT, SetupError
from ..kernels.attention.interface import PARTIAL_SOFTMAX_BYTES, WIDENED_CACHE_BYTES
from ..kernels.mla.interface import WORKSPACE_VALUES as MLA_WORKSPACE_VALUES
from ..kernels.packed.scratch import SCRATCH_WEIGHTS
from ..pdmux.green_contexts import SPLITS
from ..runner.cuda_graphs import BASE_GRAPH_TOKENS, max_graph_tokens
from ..sampling import sampler
from ..scheduler.config import SchedulerConfig
from ..speculation import setup as speculation
from ..speculation.draft_lengths import MAX_DRAFT_LENGTH, MAX_VERIFIED_TOKENS
from .determinism import lora_split_bytes
from .fit_advice import suggest_flags
from .rank_config import RankConfig
from .vision import image_limits, image_scratch_bytes

_DEFAULT_CHUNK_TOKENS = {"cuda": 8192, "cpu": 512}
_FIXED_SCRATCH_BYTES = {"cuda": 2**30, "cpu": 2**28}  # CUDA graphs, library workspaces and staging buffers
_DRAFT_POOL_SHARE = 0.1  # of the memory that is left for the two models' KV pools
_USEFUL_CONTEXT = 4096  # advice leaves room for a request of this many tokens, unless flags say how many


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of one model's KV pool and of its steps."""

    pages: int
    step_tokens: int  # the most prompt tokens in one step
    rows: int  # of the device's per-request tables, and so the most spans in one step
    limits: SchedulerConfig


class _Budget(NamedTuple):
    """One rank's part of its device's memory, and what the weights and the steps take of it, in bytes."""

    free: int
    total: int
    share: int  # the most that `--mem-fraction-static` allows for the weights and the KV pools
    weights: int
    scratch: int

    @property
    def for_pools(self) -> int:
        return min(self.free - self.scratch, self.share) - self.weights


def plan_memory(
    model: RankConfig, draft: RankConfig | None, ranks: Ranks
) -> tuple[MemoryPlan, MemoryPlan | None]:
    """Returns the plans of the model and of its draft model. All ranks call it together.

    Ranks share one page numbering, so every rank gets the pages that the one with least memory can hold.
    """
    pool_bytes, draft_plan = _bytes_for_pools(model, draft), None
    if draft:
        pages = int(_DRAFT_POOL_SHARE * pool_bytes) // draft.layout.page_bytes
        if asked_tokens := draft.settings.max_total_tokens:
            pages = min(pages, asked_tokens // draft.layout.page_size * len(draft.kv_specs))
        draft_plan = _plan_with_pool(draft, max(len(draft.kv_specs), pages))
        pool_bytes -= draft_plan.pages * draft.layout.page_bytes
    # The gather is also a barrier: no rank loads weights before all have measured the free memory.
    return _plan_with_pool(model, min(ranks.gather(_count_pages(model, pool_bytes), int))), draft_plan


def _plan_without_pool(model: RankConfig) -> MemoryPlan:
    """Returns the limits that follow from the settings alone, in a plan with no pages."""
    settings, chunk = model.settings, model.settings.chunked_prefill_size
    chunk_tokens = _DEFAULT_CHUNK_TOKENS[model.device.type] if chunk is None or chunk == -1 else chunk
    limits = SchedulerConfig(
        kv_specs=model.kv_specs,
        context_length=model.source.config.context_length(settings.context_length),
        max_running=settings.share_of_scheduler(settings.max_running_requests),
        chunk_tokens=settings.share_of_scheduler(chunk_tokens),
        growth_tokens=settings.num_reserved_decode_tokens,
        prefix_cache=not settings.disable_radix_cache,
        chunked_prefill=chunk != -1,
        itl_target_s=settings.gap_target_ms / 1000,
        draft_tokens=min(settings.draft_tokens, MAX_DRAFT_LENGTH),
        adapts_drafts=not settings.disable_adaptive_speculation,
        draft_state_bytes=model.head.sharding.config.hidden_size * model.dtype.itemsize if model.head else 0,
        weight_tokens=1 + model.weight_bytes * model.layout.page_size // _position_bytes(model),
        adapters=frozenset(adapter.digest for adapter in model.adapters.values()),
        has_lm_head=model.has_lm_head,
        images=image_limits(model),
    )
    step_tokens = max(limits.max_chunk_tokens, limits.context_length if chunk == -1 else 0)
    return MemoryPlan(0, step_tokens, limits.max_running, limits)


def _plan_with_pool(model: RankConfig, pages: int) -> MemoryPlan:
    """Shortens the context to what a pool of at most `pages` holds, so that any one request can run alone."""
    settings, limits = model.settings, (plan := _plan_without_pool(model)).limits
    if settings.max_total_tokens is None:  # enough for a full context in each row, and as much cached
        pages = min(pages, 2 * limits.max_running * limits.max_prefill_pages(limits.context_length))
    context_length = bisect_right(range(1, limits.context_length + 1), pages, key=limits.max_prefill_pages)
    if settings.context_length is not None and context_length < settings.context_length:
        raise SetupError(
            f"--context-length {settings.context_length} is more than the KV pool's {context_length} tokens; "
            "lower it, or raise --max-total-tokens or --mem-fraction-static"
        )
    return replace(plan, pages=pages, limits=replace(limits, context_length=context_length))


def _position_bytes(model: RankConfig) -> int:
    """Returns the bytes that one page of tokens takes on this rank, in all attention groups together."""
    return len(model.kv_specs.paged) * model.layout.page_bytes


def _min_pages(model: RankConfig) -> int:
    """Returns the size of the smallest pool in which a request can run, with its recurrent state if any."""
    return model.kv_specs.max_pages(num_tokens=1, tokens_in_flight=1)


def _scratch_bytes(model: RankConfig) -> int:
    """Estimates the memory that steps need beside the weights and the KV pool.

    A CUDA stream keeps the memory that it has used. With `--enable-pdmux`, each SM partition has two streams,
    of which one runs the long prefill steps.
    """
    config, plan, kind = model.source.config, _plan_without_pool(model), model.device.type
    partitions, streams = (SPLITS, 2 * SPLITS) if model.settings.enable_pdmux and kind == "cuda" else (1, 1)
    activations = (plan.step_tokens + plan.rows) * config.activations + 2 * plan.rows * config.vocab_size
    if (attn_dp_size := model.settings.attn_dp_size) > 1:
        # The experts compute all ranks' tokens. Their input and output exist with padding and without.
        decode_tokens = max(plan.rows, MAX_VERIFIED_TOKENS if plan.limits.draft_tokens else 0)
        step_tokens = plan.step_tokens + 2 * decode_tokens  # The graphs have memory of their own.
        activations += step_tokens * (
            (attn_dp_size - 1) * config.activations + 4 * attn_dp_size * config.hidden_size
        )
    if config.arch.mla and kind == "cuda":  # eager steps and the CUDA graphs have a workspace each
        activations += 2 * MLA_WORKSPACE_VALUES
    if model.source.quant and not model.source.quant.is_fp8 and kind == "cuda":
        activations += 2 * SCRATCH_WEIGHTS  # long prompts dequantise weight-only matrices, in graphs or not
    if model.settings.enable_deterministic_inference and kind == "cuda":
        activations += (
            (plan.step_tokens + plan.rows) * lora_split_bytes(model.adapters) // model.dtype.itemsize
        )
        activations += 2 * PARTIAL_SOFTMAX_BYTES // model.dtype.itemsize  # in graphs and outside them
    elif model.layout.is_fp8 and not config.arch.mla and kind == "cuda":
        activations += WIDENED_CACHE_BYTES // model.dtype.itemsize
    step_bytes = _FIXED_SCRATCH_BYTES[kind] + activations * model.dtype.itemsize
    rope_bytes = model.source.cos_sin_bytes(plan.limits.context_length)
    if model.head and not model.head.files.source.shares_rope:
        rope_bytes += model.head.files.source.layer.cos_sin_bytes(plan.limits.context_length)
    sampler_bytes = sampler.scratch_bytes(plan.rows, config.vocab_size, streams)
    return (
        partitions * (step_bytes + _head_step_bytes(model, plan))
        + _large_graph_bytes(model, plan)
        + rope_bytes
        + sampler_bytes
        + speculation.scratch_bytes(model, plan.limits, partitions)
        + image_scratch_bytes(model, plan.step_tokens + plan.rows, partitions)
    )


def _head_step_bytes(model: RankConfig, plan: MemoryPlan) -> int:
    """Returns what a draft head adds to a step's activations, for eager steps and for the CUDA graphs.

    The model's hidden states stay until the head has run. The head's layer reuses the memory of the model's
    layers, unless it is larger than they are.
    """
    if (head := model.head) is None:
        return 0
    own, config = head.sharding.config, model.source.config
    values = 2 * head.target_values + 4 * own.hidden_size + max(0, own.activations - config.activations)
    graph_tokens = max_graph_tokens(config, model.settings.tp_size) if model.device.type == "cuda" else 0
    values *= plan.step_tokens + plan.rows + graph_tokens
    if (stored := head.files.source.layer.quant) and not stored.is_fp8 and model.device.type == "cuda":
        values += 0 if stored is model.source.quant else 2 * SCRATCH_WEIGHTS
    return values * model.dtype.itemsize


def _large_graph_bytes(model: RankConfig, plan: MemoryPlan) -> int:
    """Returns what CUDA graphs beyond the size that every model gets add to the graphs' memory pool."""
    if model.device.type != "cuda" or model.settings.disable_cuda_graph:
        return 0
    config = model.source.config
    tokens = min(max_graph_tokens(config, model.settings.tp_size), plan.step_tokens + plan.rows)
    return max(0, tokens - BASE_GRAPH_TOKENS) * config.activations * model.dtype.itemsize


def _budget_of(model: RankConfig, draft: RankConfig | None, memory: tuple[int, int]) -> _Budget:
    settings, device, models = model.settings, model.device, [model, draft] if draft else [model]
    shares_memory = device.type == "cpu" or settings.gpu_id_step == 0
    free, total = (n // (settings.ranks_per_host if shares_memory else 1) for n in memory)
    default = 1 if settings.max_total_tokens else DEFAULT_MEM_FRACTION[device.type]
    share = int((settings.mem_fraction_static or default) * total)
    weights = sum(each.weight_bytes for each in models)
    return _Budget(free, total, share, weights, sum(map(_scratch_bytes, models)))


def _bytes_for_pools(model: RankConfig, draft: RankConfig | None) -> int:
    """Returns what weights and scratch leave of this rank's memory. It must hold the smallest pools."""
    budget = _budget_of(model, draft, memory := memory_of(model.device))
    if budget.for_pools < sum(_min_pages(each) * each.layout.page_bytes for each in (model, draft) if each):
        on_gpu, pool_bytes = model.device.type == "cuda", _useful_pool_bytes(model, draft)
        kind = "quantised" if model.source.quant and not model.source.quant.is_fp8 else "FP8"
        precision = (f"{kind} and " if on_gpu and model.ctx.quant.name else "") + model.layout.dtype
        of_draft = f", the draft model's {_gib(draft.weight_bytes)}," if draft else ""
        each_rank = f"this one of its {model.settings.ranks} ranks" if model.settings.ranks > 1 else "it"
        raise SetupError(
            f"{MODEL_DOES_NOT_FIT} on {model.device}: its {precision} weights take "
            f"{_gib(model.weight_bytes)}{of_draft} and its steps {_gib(budget.scratch)}, so with a small KV "
            f"pool {each_rank} needs {_gib(budget.weights + budget.scratch + pool_bytes)}; "
            f"{_gib(budget.free)} is free, and this worker's share of the memory (--mem-fraction-static) is "
            f"{_gib(budget.share)} for weights and KV pool; {_advise(model, draft, memory)}"
        )
    return budget.for_pools


def _useful_pool_bytes(model: RankConfig, draft: RankConfig | None) -> int:
    """Returns the room for KV pools that a suggested set of flags must leave."""
    settings, limits = model.settings, _plan_without_pool(model).limits
    pages = limits.max_prefill_pages(settings.context_length or min(limits.context_length, _USEFUL_CONTEXT))
    if settings.max_total_tokens:
        pages = settings.max_total_tokens // limits.page_size * len(model.kv_specs.paged)
    pool_bytes = max(pages, _min_pages(model)) * model.layout.page_bytes
    return math.ceil(pool_bytes / (1 - _DRAFT_POOL_SHARE)) if draft else pool_bytes


def _advise(model: RankConfig, draft: RankConfig | None, memory: tuple[int, int]) -> str:
    """Says with which flags the model would fit on devices that have this free and total memory."""

    def fits(rank: RankConfig) -> bool:
        own_draft = draft if rank.place.stage == rank.place.stages - 1 else None
        return _budget_of(rank, own_draft, memory).for_pools >= _useful_pool_bytes(rank, own_draft)

    options, budget = suggest_flags(model, fits), _budget_of(model, draft, memory)
    static_bytes = budget.weights + _useful_pool_bytes(model, draft)
    if static_bytes + budget.scratch <= budget.free and model.settings.pp_size == 1:  # stages differ in size
        options.insert(0, f"--mem-fraction-static {math.ceil(100 * static_bytes / budget.total) / 100}")
    if not options:
        return "no --tp-size or --pp-size would make it fit; use devices with more free memory"
    return f"it would fit with {', or with '.join(options)}"


def _count_pages(model: RankConfig, pool_bytes: int) -> int:
    """Returns the pages that `--max-total-tokens` asks for, or else as many as fit in `pool_bytes`."""
    layout, asked_tokens = model.layout, model.settings.max_total_tokens
    num_groups, min_pages = len(model.kv_specs.paged), _min_pages(model)
    fitting = max(min_pages, pool_bytes // layout.page_bytes)
    pages = fitting if asked_tokens is None else asked_tokens // layout.page_size * num_groups
    if pages == 0:
        raise SetupError(f"--max-total-tokens {asked_tokens} is less than one page; raise it")
    if pages < min_pages:
        raise SetupError(
            f"--max-total-tokens {asked_tokens} leaves no room for one request's recurrent state; "
            f"raise it to at least {-(-min_pages // num_groups) * layout.page_size}"
        )
    if pages > fitting:
        raise SetupError(
            f"--max-total-tokens {asked_tokens} needs {_gib(pages * layout.page_bytes)} on {model.device}, "
            f"and there is room for {fitting // num_groups * layout.page_size} tokens"
        )
    return pages


def memory_of(device: torch.device) -> tuple[int, int]:
    """Returns the device's free and total bytes. In a container, the cgroup's limit is the host's total."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    return host_memory()


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
