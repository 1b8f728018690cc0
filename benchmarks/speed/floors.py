"""Computes the bytes and FLOPs that each row of the speed table needs, from which its floor follows.

Bytes count the weights in their stored format, the KV that is read, and any recurrent state, read and
written. Of an MoE layer's experts they count only those that a step routes to, so for an MoE model this
module loads the weights and runs some steps. FLOPs count the layers' GEMMs and causal attention on expanded
heads. Routers and norms are left out.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor
from torch.nn import functional

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.engine.kernels.interface import MoeSpec
from twostroke.engine.kernels.reference.moe import route
from twostroke.engine.layers.linear import Linear
from twostroke.engine.layers.moe import FusedMoe
from twostroke.engine.loader.load import choose_device
from twostroke.engine.loader.rank_config import RankConfig, build_rank_config
from twostroke.engine.models.config import LINEAR
from twostroke.engine.models.decoder import Decoder

from ..hardware import Rates
from ..in_process import start_engine
from .models import Model
from .rows import DECODE_PROMPT_TOKENS, DECODE_STEPS, PROMPT_VOCAB_SIZE, Burst, DecodeStep, Row, Ttft

_COUNTED_STEPS = 16


class Work(NamedTuple):
    """What one row must move and compute."""

    size_bytes: float
    flops: float
    fp8_flops: float = 0.0

    def floor_s(self, rates: Rates) -> float:
        compute_s = self.flops / rates.flops_per_s + self.fp8_flops / rates.fp8_flops_per_s
        return max(self.size_bytes / rates.copy_bytes_per_s, compute_s)


def work_of_rows(model: Model, folder: Path, rows: Sequence[Row], **more_settings: Any) -> dict[str, Work]:
    """Returns the work of each row that has a floor, by the row's name. `folder` is the model's."""
    settings = EngineSettings(model_path=str(folder), **model.engine_settings, **more_settings)
    rank = build_rank_config(settings, Ranks(), choose_device(settings, 0), folder)
    steps = [row for row in rows if not isinstance(row, Burst)]
    used = _shares_of_experts_used(settings, steps) if rank.source.config.arch.moe else {}
    decoder = rank.source.family(replace(rank.ctx, checkpoint=rank.open_weights()))
    assert isinstance(decoder, Decoder), "only native model families have floors"

    def work(row: DecodeStep | Ttft) -> Work:
        weight_bytes = _weight_bytes(decoder, used.get(row, 1.0))
        if isinstance(row, DecodeStep):
            return Work(weight_bytes + row.batch * _decode_cache_bytes(rank), 0.0)
        gemm, attention = _gemm_flops(decoder) * row.tokens, _attention_flops(rank, row.tokens)
        is_w8a8 = model.weight_format in ("fp8", "block-fp8")
        return Work(weight_bytes, attention, gemm) if is_w8a8 else Work(weight_bytes, attention + gemm)

    return {str(row): work(row) for row in steps}


def _weight_bytes(decoder: Decoder, experts_used: float) -> float:
    assert decoder.lm_head
    return decoder.lm_head.method.size_bytes() + sum(
        experts_used * each.method.size_bytes() if isinstance(each, FusedMoe) else each.size_bytes()
        for layer in decoder.layers.values()
        for each in layer.walk()
    )


def _decode_cache_bytes(rank: RankConfig) -> float:
    """Returns the bytes of KV and of state that one request moves in an average decode step."""
    config, context, total = rank.source.config, DECODE_PROMPT_TOKENS + DECODE_STEPS / 2, 0.0
    for layer in range(config.layers):
        if (state := config.arch.state) and layer in state.layers:  # float32, read and written
            total += state.heads * state.head_values * 4 * 2
        else:
            shape = rank.layout.shape_of(config.group_at(layer))
            tokens = min(context, config.window_at(layer) or context)
            total += tokens * shape.heads * shape.head_bytes / rank.layout.page_size
    return total


def _gemm_flops(decoder: Decoder) -> int:
    """Returns the FLOPs of the layers' GEMMs for one token."""
    config = decoder.config
    weights = sum(
        each.matrix.numel for each in decoder.walk() if isinstance(each, Linear) and not each.is_lm_head
    )
    if moe := config.arch.moe:
        weights += len(moe.layers) * moe.routing.top_k * 3 * moe.intermediate_size * config.hidden_size
    if mla := config.arch.mla:  # `kv_b_proj` is no `Linear`
        layers = sum(config.layer_type_at(layer) != LINEAR for layer in range(config.layers))
        weights += layers * config.heads * (mla.qk_nope_head_dim + mla.v_head_dim) * mla.kv_lora_rank
    return 2 * weights


def _attention_flops(rank: RankConfig, tokens: int) -> float:
    config, mla, total = rank.source.config, rank.source.config.arch.mla, 0.0
    for layer in range(config.layers):
        if config.layer_type_at(layer) != LINEAR:
            window = min(tokens, config.window_at(layer) or tokens)
            key_and_value = 2 * config.kv_shape_at(layer)[1]
            if mla:
                key_and_value = mla.qk_nope_head_dim + mla.qk_rope_head_dim + mla.v_head_dim
            total += 2 * config.heads * key_and_value * window * (tokens - window / 2)
    return total


def _shares_of_experts_used(settings: EngineSettings, rows: Sequence[DecodeStep | Ttft]) -> dict[Row, float]:
    """Returns the mean share of a layer's experts that each row's steps route to.

    The engine runs without CUDA graphs, so that every call of an MoE layer can be seen.
    """
    shares_by_tokens, forward = defaultdict(list), FusedMoe.forward

    def count_and_forward(layer: FusedMoe, update: Tensor | None, residual: Tensor, *rest: Any) -> Any:
        x = (layer.router_norm or layer.norm).forward(update, residual.clone())
        logits = functional.linear(x.float(), layer.router_weight.float(), layer.logit_bias)
        spec = MoeSpec(layer.moe.routing, layer.router_weight, x.dtype, correction_bias=layer.router_bias)
        shares_by_tokens[len(x)].append(len(set(route(logits, spec)[0].flatten().tolist())) / logits.shape[1])
        return forward(layer, update, residual, *rest)

    batch = max((row.batch for row in rows if isinstance(row, DecodeStep)), default=1)
    generate = start_engine(
        replace(settings, disable_cuda_graph=True, max_running_requests=batch), temperature=1.0
    )
    shares: dict[Row, float] = {}
    with mock.patch.object(FusedMoe, "forward", count_and_forward):
        for row in rows:
            is_decode = isinstance(row, DecodeStep)
            step_tokens = row.batch if isinstance(row, DecodeStep) else row.tokens
            lengths = [DECODE_PROMPT_TOKENS] * step_tokens if is_decode else [step_tokens]
            shares_by_tokens.clear()
            # The last prompts start some steps after the first, and all must then decode together.
            generate(
                [random.choices(range(PROMPT_VOCAB_SIZE), k=length) for length in lengths],
                [step_tokens // 4 + _COUNTED_STEPS if is_decode else 1] * len(lengths),
            )
            shares[row] = statistics.fmean(
                shares_by_tokens[step_tokens if is_decode else max(shares_by_tokens)]
            )
    return shares
