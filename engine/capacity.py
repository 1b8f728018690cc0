"""How much an engine takes on, from its settings and the device's memory. Decided before any weight loads."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..common.errors import SetupError
from ..common.kv_layout import KvLayout
from ..common.ranks import Ranks
from ..common.settings import DEFAULT_MEM_FRACTION, EngineSettings
from . import sampler
from .green_contexts import SPLITS
from .limits import Limits
from .models.config import ModelConfig
from .speculation.speculator import MOST_SPANS

_DEFAULT_CHUNK_TOKENS = {"cuda": 8192, "cpu": 512}
_FIXED_SCRATCH_BYTES = {"cuda": 2**30, "cpu": 2**28}  # graphs, library workspaces, staging
_DRAFT_POOL_SHARE = 0.1  # of the memory that a draft model's weights leave
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Capacity:
    pages: int
    step_tokens: int  # the most prompt tokens in one step
    rows: int  # of the device's tables, and the most spans in one step
    size_bytes: int  # of weights and pool
    limits: Limits


def plan_capacity(
    settings: EngineSettings,
    config: ModelConfig,
    weight_bytes: int,
    layout: KvLayout,
    device: torch.device,
    ranks: Ranks,
    draft_bytes: int,
    is_draft: bool,
) -> Capacity:
    """From one rank's weights and layout. Every rank gets the pages that the poorest has room for."""
    context_length, running = config.context_length(settings.context_length), settings.max_running_requests
    rows = max(running, MOST_SPANS) if settings.draft_tokens else running
    split_prompts = settings.chunked_prefill_size != -1
    chunk_tokens = (split_prompts and settings.chunked_prefill_size) or _DEFAULT_CHUNK_TOKENS[device.type]
    step_tokens = chunk_tokens if split_prompts else max(chunk_tokens, context_length)

    item_bytes = getattr(torch, layout.dtype).itemsize
    activations = (step_tokens + rows) * config.activations + 2 * rows * config.vocab_size
    scratch_bytes = _FIXED_SCRATCH_BYTES[device.type] + activations * item_bytes
    if settings.enable_pdmux and device.type == "cuda":  # each stream keeps the memory that it has used
        scratch_bytes *= SPLITS
    scratch_bytes += sampler.scratch_bytes(rows, config.vocab_size)
    pages = _count_pages(settings, layout, device, weight_bytes, scratch_bytes, draft_bytes, is_draft)
    pages = min(ranks.gather(pages, int))  # and none loads weights before all have looked at the memory
    if settings.max_total_tokens is None:  # enough for every row to be full, and as much again cached
        pages = min(pages, 2 * running * layout.pages_for(context_length))

    context_length = min(context_length, pages * layout.page_size)
    if settings.context_length is not None and context_length < settings.context_length:
        raise SetupError(
            f"--context-length {settings.context_length} is more than the KV pool's {context_length} tokens; "
            "lower it, or raise --max-total-tokens or --mem-fraction-static"
        )
    limits = Limits(
        page_size=layout.page_size,
        context_length=context_length,
        max_running=running,
        chunk_tokens=chunk_tokens,
        growth_tokens=settings.num_reserved_decode_tokens,
        prefix_cache=not settings.disable_radix_cache,
        split_prompts=split_prompts,
        gap_target_s=settings.gap_target_ms / 1000,
        draft_tokens=settings.draft_tokens,
    )
    return Capacity(pages, step_tokens, rows, weight_bytes + pages * layout.page_bytes, limits)


def _count_pages(
    settings: EngineSettings,
    layout: KvLayout,
    device: torch.device,
    weight_bytes: int,
    scratch_bytes: int,
    draft_bytes: int,
    is_draft: bool,
) -> int:
    """A draft model is loaded first, so `draft_bytes` are part of this worker's share, and no longer free."""
    shares_memory = device.type == "cpu" or settings.gpu_id_step == 0
    free, total = (n // (settings.ranks_per_host if shares_memory else 1) for n in memory_of(device))
    asked_tokens = settings.max_total_tokens
    fraction = settings.mem_fraction_static or (1 if asked_tokens else DEFAULT_MEM_FRACTION[device.type])
    fitting = (
        min(free - scratch_bytes, int(fraction * total) - draft_bytes) - weight_bytes
    ) // layout.page_bytes
    if fitting < 1:
        raise SetupError(
            f"the model does not fit on {device}: its {layout.dtype} weights take {_gib(weight_bytes)} and "
            f"its steps {_gib(scratch_bytes)}; {_gib(free)} is free, and this worker's share of the memory "
            f"(--mem-fraction-static) is {_gib(fraction * total)} for weights and KV pool"
            + (f", of which the draft model has {_gib(draft_bytes)}" if draft_bytes else "")
        )
    if is_draft:
        fitting = int(fitting * _DRAFT_POOL_SHARE)
        return max(1, min(fitting, asked_tokens // layout.page_size) if asked_tokens else fitting)
    if asked_tokens is None:
        return fitting
    pages = asked_tokens // layout.page_size
    if pages == 0:
        raise SetupError(f"--max-total-tokens {asked_tokens} is less than one page")
    if pages > fitting:
        raise SetupError(
            f"--max-total-tokens {asked_tokens} needs {_gib(pages * layout.page_bytes)} on {device}, "
            f"and there is room for {fitting * layout.page_size} tokens"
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
