"""Finds the flags with which a model that does not fit would fit. The memory planner calls it to refuse one.

Each candidate is sized by the code that sizes a real rank. So the advice counts the parts that every rank
holds whole, and it never names a size or a precision that start-up would refuse for this model.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...common.config.engine import MAX_RANKS, EngineSettings
from ...common.errors import SetupError
from .rank_config import RankConfig

Fits = Callable[[RankConfig], bool]  # whether a rank fits on a device like this one


def suggest_flags(model: RankConfig, fits: Fits) -> list[str]:
    """Returns alternatives that would fit, such as "--tp-size 4 on 4 GPUs like this one for each worker".

    The first keeps the precision. A lower precision is listed only if it needs fewer devices than that.
    """
    suggestions, too_many_ranks = [], MAX_RANKS + 1
    for flag, precision in _precisions(model):
        for settings in _layouts(model):
            if settings.ranks < too_many_ranks and _every_stage_fits(model, settings, precision, fits):
                suggestions.append(f"{flag} {_describe(model, settings)}".strip())
                too_many_ranks = settings.ranks
                break
    return suggestions


def _precisions(model: RankConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the present precision and then the lower ones, each as a flag and as the settings it changes."""
    yield "", {}
    if model.layout.dtype == "float32":
        yield "--dtype bfloat16", {"dtype": "bfloat16"}
    if model.device.type == "cuda" and not model.ctx.quant.name:  # the CPU dequantises FP8 while it loads
        yield "--quantization fp8", {"quantization": "fp8"}


def _layouts(model: RankConfig) -> Iterator[EngineSettings]:
    """Yields the present settings, then every TP size, and then every size with more pipeline stages.

    Each rank of a new layout has a device to itself, which on the CPU means a host.
    """
    yield (present := model.settings)
    sizes = [(tp, pp) for pp in range(present.pp_size, MAX_RANKS + 1) for tp in range(1, MAX_RANKS // pp + 1)]
    for tp, pp in sorted(sizes, key=lambda size: (size[1] > present.pp_size, size[0] * size[1], size[1])):
        hosts = tp * pp if model.device.type == "cpu" else present.nnodes
        if tp * pp > 1:
            with suppress(SetupError):  # --ep-size or --nnodes does not divide this size
                step = present.gpu_id_step or 1
                yield replace(
                    present, tp_size=tp, pp_size=pp, nnodes=hosts, gpu_id_step=step, enable_pdmux=False
                )


def _every_stage_fits(
    model: RankConfig, settings: EngineSettings, precision: dict[str, Any], fits: Fits
) -> bool:
    """Sizes the last rank of each pipeline stage, which has the larger part of a dimension that is uneven."""
    try:
        settings = replace(settings, **precision)
        last_ranks = range(settings.tp_size - 1, settings.ranks, settings.tp_size)
        return all(fits(model.resized(settings, rank)) for rank in last_ranks)
    except SetupError:  # the model cannot be split or quantised in this way
        return False


def _describe(model: RankConfig, settings: EngineSettings) -> str:
    present = model.settings
    if settings is present:
        return ""
    words = [f"--tp-size {settings.tp_size}"]
    if settings.pp_size > 1:
        words.append(f"--pp-size {settings.pp_size}")
    if model.device.type == "cpu":
        words.append(f"--nnodes {settings.nnodes}")
    elif not present.gpu_id_step:
        words.append("--gpu-id-step 1")
    if present.enable_pdmux:
        words.append("without --enable-pdmux")
    devices = "hosts" if model.device.type == "cpu" else "GPUs"
    return f"{' '.join(words)} on {settings.ranks} {devices} like this one for each worker"
