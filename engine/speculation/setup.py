"""Builds the two sides of speculation for the loader, and says how much device memory they need."""

import time
from collections.abc import Callable

from torch import Tensor

from ...common.protocol.engine import EngineStats
from ..kernels.selection import has_tuned_kernels
from ..kv_cache import tensors
from ..layers.delta_net import allocate_draft_inputs
from ..loader.rank_config import RankConfig
from ..models.causal_lm import CausalLM
from ..models.decoder import Decoder
from ..quantization.online import ONLINE_FP8
from ..runner.cuda_graphs import MAX_PADDING_TOKENS
from ..runner.model_runner import ModelRunner
from ..scheduler.config import SchedulerConfig
from . import head_drafter, ngram
from .draft_lengths import MAX_DRAFTING_REQUESTS, MAX_VERIFIED_TOKENS
from .draft_model_planner import DraftModelPlanner
from .drafter import Drafter
from .model_drafter import ModelDrafter
from .runner import SpeculationRunner
from .speculator import DraftPlanner, Speculator


def add_speculation(
    runner: ModelRunner,
    model: CausalLM,
    config: RankConfig,
    limits: SchedulerConfig,
    step_tokens: int,
    kv: Tensor,
    draft: ModelRunner | None,
) -> None:
    """Gives a rank's runner its `SpeculationRunner`. `step_tokens` is the most prompt tokens in a step."""
    row_state, place, kernels = runner.row_state, config.place, config.ctx.kernels
    allocate_draft_inputs(model, runner.max_running + 1, limits.draft_tokens)
    drafter: Drafter | None = None
    if head := model.draft_head:
        max_tokens = step_tokens + max(runner.max_running, MAX_VERIFIED_TOKENS) + MAX_PADDING_TOKENS
        compute_logits: Callable[[Tensor], Tensor] = head.compute_logits
        if _copies_lm_head(config) and isinstance(model, Decoder) and model.lm_head:
            compute_logits = model.lm_head.in_int8()
        head_kv = tensors.head_of(kv, config.layout)
        drafter = head_drafter.HeadDrafter(runner, head, compute_logits, head_kv, max_tokens)
    elif draft:
        drafter = ModelDrafter(row_state, draft, min(model.config.vocab_size, draft.vocab_size))
    elif place.worker_rank == 0:
        drafter = ngram.NgramDrafter(row_state, kernels, limits.context_length)
    is_last_stage = place.stage == place.stages - 1
    runner.speculation = SpeculationRunner(row_state, drafter, model.collectives if is_last_stage else None)


def build_speculator(
    limits: SchedulerConfig, stats: EngineStats, draft: DraftModelPlanner | None
) -> Speculator:
    planner: DraftPlanner | None = None if limits.has_draft_head else draft or ngram.NgramPlanner()
    return Speculator(limits, planner, stats, time.monotonic)


def scratch_bytes(config: RankConfig, limits: SchedulerConfig, num_partitions: int) -> int:
    """Returns what speculation adds to a rank's memory, apart from weights, KV and a head's activations."""
    if not (length := limits.draft_tokens):
        return 0
    rows, vocab_size = limits.max_running + 1, config.source.config.vocab_size
    # The logits of the draft tokens and of a drafter's pass, which an all-gather or a scatter may copy.
    logits_rows = min(limits.max_running * length, MAX_VERIFIED_TOKENS) + min(rows, MAX_DRAFTING_REQUESTS)
    size = num_partitions * 2 * logits_rows * vocab_size * config.dtype.itemsize
    size += rows * (length + 1) * config.draft_input_bytes
    if _copies_lm_head(config):
        size += vocab_size * config.source.config.hidden_size // config.place.ranks
    if head := config.head:
        size += head_drafter.state_bytes(rows, length, head.sharding.config.hidden_size, config.dtype)
    if config.settings.speculative_algorithm == "NGRAM":
        size += ngram.history_bytes(rows, limits.context_length)
    return size


def _copies_lm_head(config: RankConfig) -> bool:
    """Whether drafts come from an INT8 copy of the LM head, which halves the largest read of an MTP pass.

    For Qwen3.5-27B the copy takes 1.3 GB, and a round reads 3.8 GB less. Its error reaches only the drafts.
    """
    is_mtp = config.settings.speculative_algorithm in ("NEXTN", "EAGLE")
    return is_mtp and config.ctx.quant is not ONLINE_FP8 and has_tuned_kernels(config.device, config.dtype)
