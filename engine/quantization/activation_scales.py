"""Loads the static scales of quantised activations: those of an FP8 KV cache, and those of a GEMM's input.

The attention layers call it for their KV scales, and the methods in `methods.py` for their input scales.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.interface import FP8_MAX
from ..layers.parameter import Parameter, Parameters, ShardRange, TensorSource, WeightSource


def kv_scale_parameters(attention: str, scales: Tensor, kv_heads: ShardRange) -> Parameters:
    """Returns the parameters that fill `scales`, [key or value, local KV heads], for one attention module."""
    return {
        f"{attention}.{name}": Parameter(row, (kv_heads,), _load_kv_scale)
        for name, row in zip(("k_scale", "v_scale"), scales, strict=True)
    }


def latent_scale_parameters(attention: str, scale: Tensor) -> Parameters:
    """Returns the parameter that fills `scale`, [1], for MLA's latents, or sets it to 0 if absent."""
    loader = partial(_load_kv_scale, default=0.0)
    return {f"{attention}.k_scale": Parameter(scale, (ShardRange.whole(1),), loader)}


def scale_for_bound(bound: float) -> float:
    """Returns a scale with which values up to `bound` do not saturate FP8.

    It is a power of two, so dividing by it adds no rounding error.
    """
    return 2.0 ** math.frexp(bound / FP8_MAX)[1]


def _load_kv_scale(checkpoint: WeightSource, name: str, parameter: Parameter, default: float = 1.0) -> None:
    """Reads a K or V scale under any of its published names.

    The scale is `default` if the checkpoint was not calibrated.
    """
    (attention, _, scale), (kv_heads,) = name.rpartition("."), parameter.shards
    names = name, f"{attention}.{scale[0]}_proj.{scale}", f"{attention}.kv_scale"
    scales = _read_activation_scales(checkpoint, names, kv_heads.length, default)
    parameter.data.copy_(scales[kv_heads.slice])


def read_input_scale(source: TensorSource, module: str, is_expert: bool) -> float:
    """Returns the static scale of a module's input, or 0 if the checkpoint has none.

    An expert's scale may be stored as 0, because calibration may never have routed a token to that expert.
    """
    names = f"{module}.input_scale", f"{module}.activation_scale"
    if is_expert and (found := source.read_scales(*names)) and not found[1].any():
        return 0.0
    return float(_read_activation_scales(source, names, 1, default=0.0))


def _read_activation_scales(
    source: TensorSource, names: tuple[str, ...], count: int, default: float
) -> Tensor:
    """Returns `count` scales from the first of these tensors that exists. A single scale is repeated."""
    if (found := source.read_scales(*names)) is None:
        return torch.full((count,), default)
    name, scales = found
    if scales.numel() not in (1, count):
        raise SetupError(f"{name!r} holds {scales.numel()} scales, and should hold {count}")
    if not (scales > 0).all():
        raise SetupError(f"{name!r} must be positive, not {float(scales.min())}")
    return scales.flatten().expand(count)
