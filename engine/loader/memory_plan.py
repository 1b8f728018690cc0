"""How much an engine takes on, from its settings and the device's memory. Decided before any weight loads."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from ...common.config.engine import DEFAULT_MEM_FRACTION
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ..pdmux.green_contexts import SPLITS
from ..sampling import sampler
from ..scheduler.config import SchedulerConfig
from ..speculation.speculator import MOST_SPANS
from .rank_config import RankConfig

_DEFAULT_CHUNK_TOKENS = {"cuda": 8192, "cpu": 512}
_FIXED_SCRATCH_BYTES = {"cuda": 2**30, "cpu": 2**28}  # graphs, library workspaces, staging
_DRAFT_POOL_SHARE = 0.1  # of the memory that both models' weights leave
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryPlan:
    pages: int
    step_tokens: int  # the most prompt tokens in one step
    rows: int  # of the device's tables, and the most spans in one step
    limits: SchedulerConfig


def plan_memory(
    model: RankConfig, draft: RankConfig | None, ranks: Ranks
) -> tuple[MemoryPlan, MemoryPlan | None]:
    """Of the model and its draft model. Every rank gets the pages that the poorest has room for."""
    room_bytes, of_draft = _room_for_pools(model, draft), None
    if draft:
        pages = int(_DRAFT_POOL_SHARE * room_bytes) // draft.layout.page_bytes
        if asked_tokens := draft.settings.max_total_tokens:
            pages = min(pages, asked_tokens // draft.layout.page_size * len(draft.kv_specs))
        of_draft = _capacity(draft, max(len(draft.kv_specs), pages))
        room_bytes -= of_draft.pages * draft.layout.page_bytes
    # No rank loads weights before all have looked at the memory.
    return _capacity(model, min(ranks.gather(_count_pages(model, room_bytes), int))), of_draft


def _capacity(model: RankConfig, pages: int) -> MemoryPlan:
    settings, layout, context_length = model.settings, model.layout, _context_length(model)
    limits = SchedulerConfig(
        kv_specs=model.kv_specs,
        context_length=context_length,
        max_running=settings.max_running_requests,
        chunk_tokens=_chunk_tokens(model),
        growth_tokens=settings.num_reserved_decode_tokens,
        prefix_cache=not settings.disable_radix_cache,
        split_prompts=settings.chunked_prefill_size != -1,
        gap_target_s=settings.gap_target_ms / 1000,
        draft_tokens=settings.draft_tokens,
        weight_tokens=1 + model.weight_bytes * layout.page_size // (len(model.kv_specs) * layout.page_bytes),
        adapters=frozenset(adapter.digest for adapter in model.adapters.values()),
    )
    if settings.max_total_tokens is None:  # enough for every row to be full, and as much again cached
        pages = min(pages, 2 * settings.max_running_requests * limits.pages_to_read(context_length))
    context_length = bisect_right(range(1, context_length + 1), pages, key=limits.pages_to_read)
    if settings.context_length is not None and context_length < settings.context_length:
        raise SetupError(
            f"--context-length {settings.context_length} is more than the KV pool's {context_length} tokens; "
            "lower it, or raise --max-total-tokens or --mem-fraction-static"
        )
    return MemoryPlan(
        pages, _step_tokens(model), _rows(model), replace(limits, context_length=context_length)
    )


def _context_length(model: RankConfig) -> int:
    return model.source.config.context_length(model.settings.context_length)


def _chunk_tokens(model: RankConfig) -> int:
    asked = model.settings.chunked_prefill_size
    return _DEFAULT_CHUNK_TOKENS[model.device.type] if asked is None or asked == -1 else asked


def _step_tokens(model: RankConfig) -> int:
    unsplit = _context_length(model) if model.settings.chunked_prefill_size == -1 else 0
    return max(_chunk_tokens(model), unsplit)


def _rows(model: RankConfig) -> int:
    return max(model.settings.max_running_requests, MOST_SPANS if model.settings.draft_tokens else 0)


def _scratch_bytes(model: RankConfig) -> int:
    """A CUDA stream keeps the memory that it has used. Each split has two, of which one takes long steps."""
    config, rows, kind = model.source.config, _rows(model), model.device.type
    splits, lanes = (SPLITS, 2 * SPLITS) if model.settings.enable_pdmux and kind == "cuda" else (1, 1)
    activations = (_step_tokens(model) + rows) * config.activations + 2 * rows * config.vocab_size
    of_steps = _FIXED_SCRATCH_BYTES[kind] + activations * model.dtype.itemsize
    return splits * of_steps + sampler.scratch_bytes(rows, config.vocab_size, lanes)


def _room_for_pools(model: RankConfig, draft: RankConfig | None) -> int:
    """The bytes that weights and steps leave of this rank's share: enough for a page of each model."""
    settings, device, models = model.settings, model.device, [model, draft] if draft else [model]
    shares_memory = device.type == "cpu" or settings.gpu_id_step == 0
    scratch_bytes = sum(map(_scratch_bytes, models))
    free, total = (n // (settings.ranks_per_host if shares_memory else 1) for n in memory_of(device))
    default = 1 if settings.max_total_tokens else DEFAULT_MEM_FRACTION[device.type]
    share = int((settings.mem_fraction_static or default) * total)
    room_bytes = min(free - scratch_bytes, share) - sum(each.weight_bytes for each in models)
    if room_bytes < sum(len(each.kv_specs) * each.layout.page_bytes for each in models):
        of_draft = f", the draft model's {_gib(draft.weight_bytes)}," if draft else ""
        raise SetupError(
            f"the model does not fit on {device}: its {model.layout.dtype} weights take "
            f"{_gib(model.weight_bytes)}{of_draft} and its steps {_gib(scratch_bytes)}; "
            f"{_gib(free)} is free, and this worker's share of the memory (--mem-fraction-static) is "
            f"{_gib(share)} for weights and KV pool"
        )
    return room_bytes


def _count_pages(model: RankConfig, room_bytes: int) -> int:
    layout, asked_tokens = model.layout, model.settings.max_total_tokens
    fitting = max(len(model.kv_specs), room_bytes // layout.page_bytes)
    if asked_tokens is None:
        return fitting
    pages = asked_tokens // layout.page_size * len(model.kv_specs)
    if pages == 0:
        raise SetupError(f"--max-total-tokens {asked_tokens} is less than one page")
    if pages > fitting:
        raise SetupError(
            f"--max-total-tokens {asked_tokens} needs {_gib(pages * layout.page_bytes)} on {model.device}, "
            f"and there is room for {fitting // len(model.kv_specs) * layout.page_size} tokens"
        )
    return pages


def memory_of(device: torch.device) -> tuple[int, int]:
    """Free and total bytes. In a container, its limit is the total."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    total = min([host.total, *(int(limit) for limit in limits if limit.isdigit())])
    return min(host.available, total - psutil.Process().memory_info().rss), total


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
