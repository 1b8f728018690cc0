"""Runs a transformers model's norms, GEMMs, gated MLPs and attention blocks on the engine's kernels.

A module's class says nothing certain about its arithmetic. So `fuse_modules` builds the engine's version of
each module that has the usual weights, and keeps it only if both give the same float32 output. It compares
them on the module's real input, and on far larger and smaller ones, which show a clamp or another epsilon.
A module that differs keeps transformers' code.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.attention.interface import Rope
from ...kernels.interface import LinearKernel, Norm, TorchLinear
from ...layers.base import LayerContext
from .attention import CURRENT_STEP, Step
from .self_check import InFloat32, ScratchCache, are_close

Forward = Callable[..., Any]
_INPUT_SCALES = 1.0, 1e3, 1e-3
_TOLERANCE = 1e-4
_GEMM_ALIGNMENT = 32  # matrices of other sizes stay with torch
_QKV = "q_proj", "k_proj", "v_proj"
_GATE_UP = "gate_proj", "up_proj"


def fuse_modules(
    trunk: nn.Module, ctx: LayerContext, cache: ScratchCache, run_trunk: Callable[[Step], object]
) -> Counter[str]:
    """Replaces the `forward` of each module that passes the comparison, and counts them by class."""
    step, fused = cache.step(cache.draw_prompts(0)), Counter[str]()
    inputs: dict[nn.Module, list[tuple[Step, Any, Any]]] = {}

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs.setdefault(module, []).append((replace(step), args, kwargs))

    hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in trunk.modules()]
    with InFloat32():
        run_trunk(step)
    for hook in hooks:
        hook.remove()
    # A block is compared before its own norms are replaced, because their kernels do not run in float32.
    for module, calls in inputs.items():
        for build in _candidates(module, ctx.dtype):
            with InFloat32():
                is_same = all(_agrees(module, build(cache.ctx), ctx, *call) for call in calls)
            if is_same:
                module.forward = build(ctx)
                fused[type(module).__name__] += 1
                break
    return fused


def use_engine_gemms(model: nn.Module, ctx: LayerContext) -> None:
    """Gives every plain linear layer the engine's GEMM, which reads the same weights."""
    for module in model.modules():
        if _is_plain_linear(module, ctx.dtype):
            module.forward = partial(_linear, module, ctx.kernels.linear(module.weight, module.bias, True))  # type: ignore[arg-type]


def _linear(module: Any, kernel: LinearKernel, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype or not x.numel():  # an expert may get no tokens
        return functional.linear(x, module.weight, module.bias)
    return kernel.forward(_rows(x)).view(*x.shape[:-1], -1)


def _is_plain_linear(module: Any, dtype: torch.dtype) -> bool:
    if type(module) is not nn.Linear or module.weight.dtype != dtype:
        return False
    return not any(size % _GEMM_ALIGNMENT for size in module.weight.shape)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _candidates(module: Any, dtype: torch.dtype) -> list[Callable[[LayerContext], Forward]]:
    """Returns the builders of the engine's versions that a module's weights would fit."""
    children = {name for name, child in module.named_children() if list(child.parameters())}
    own = {name for name, _ in module.named_parameters(recurse=False)}

    def can_stack(names: Sequence[str]) -> bool:
        """Whether these linear layers can run as one GEMM.

        A layer with a hook cannot, because the hook all-gathers its output and one GEMM would bypass it.
        """
        layers = [getattr(module, name) for name in names]
        are_plain = all(_is_plain_linear(each, dtype) and not each._forward_hooks for each in layers)
        return are_plain and len({each.bias is None for each in layers}) == 1

    if _is_norm(module) and module.weight.dtype == dtype:
        return [partial(_build_norm, module, offset) for offset in (0, 1)]
    if not own and children == {*_GATE_UP, "down_proj"} and can_stack(_GATE_UP):
        return [partial(_build_gated_mlp, module)]
    norms = children - {*_QKV, "o_proj"}
    if not own and len(children - norms) == 4 and norms in (set(), {"q_norm", "k_norm"}) and can_stack(_QKV):
        return [partial(_build_attention, module)] if all(_is_norm(getattr(module, n)) for n in norms) else []
    return []


def _agrees(module: nn.Module, fused: Forward, ctx: LayerContext, step: Step, args: Any, kwargs: Any) -> bool:
    """Compares two versions of a module. Every rank makes the same calls, and gets the same answer."""
    kwargs, is_same = dict(kwargs), True
    hidden = args[0] if args else kwargs.pop("hidden_states", None)
    if not isinstance(hidden, Tensor) or any(isinstance(each, Tensor) for each in args[1:]):
        return False
    if isinstance(positions := kwargs.get("position_ids"), Tensor):  # some models scale late queries
        kwargs["position_ids"] = torch.full_like(positions, ctx.sharding.config.max_positions - 1)
    for scale in _INPUT_SCALES:
        try:
            actual = replace(step).run(fused, hidden * scale, *args[1:], **kwargs)
        except (TypeError, ValueError, RuntimeError):  # the module takes other arguments or other shapes
            return False
        expected = replace(step).run(module.forward, hidden * scale, *args[1:], **kwargs)
        if type(actual) is not type(expected):
            return False
        if isinstance(actual, tuple):
            is_same &= len(actual) == len(expected)
            actual, expected = actual[0], expected[0]
        is_same &= are_close(actual, expected, _TOLERANCE)
    return not ctx.collectives.all_reduce(hidden.new_tensor([not is_same])).item()


def _is_norm(module: Any) -> bool:
    shapes = {name: weight.dim() for name, weight in module.named_parameters()}
    return shapes == {"weight": 1} and _epsilon(module) is not None


def _epsilon(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _build_norm(module: Any, offset: int, ctx: LayerContext) -> Forward:
    """An RMSNorm that multiplies by `offset + weight`."""
    norm = Norm(module.weight.float() + offset, _epsilon(module) or 0.0)

    def forward(hidden_states: Tensor) -> Tensor:
        return ctx.kernels.add_norm(None, _rows(hidden_states), norm).view(hidden_states.shape)

    return forward


def _stack(module: Any, names: Sequence[str], ctx: LayerContext) -> LinearKernel:
    """Returns one GEMM for several linear layers. Their weights become views of it, so none is held twice."""
    layers = [getattr(module, name) for name in names]
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if InFloat32.is_active():  # this is a copy for the comparison
        return TorchLinear(ctx.kernels, weight, bias)
    for layer, view in zip(layers, torch.split(weight, [len(layer.weight) for layer in layers]), strict=True):
        layer.weight = nn.Parameter(view, requires_grad=False)
    return ctx.kernels.linear(weight, bias, shared=True)


def _build_gated_mlp(module: Any, ctx: LayerContext) -> Forward:
    """down_proj(SiLU(gate_proj(x)) * up_proj(x))."""
    gate_up = _stack(module, _GATE_UP, ctx)

    def forward(hidden_states: Tensor) -> Any:
        if not hidden_states.numel():  # an expert may get no tokens
            return hidden_states
        hidden = ctx.kernels.act_and_mul(gate_up.forward(_rows(hidden_states)))
        return module.down_proj(hidden.view(*hidden_states.shape[:-1], -1))

    return forward


def _build_attention(module: Any, ctx: LayerContext) -> Forward:
    """Llama's attention block, with Qwen3's optional RMSNorm on each query and key head."""
    qkv_proj = _stack(module, _QKV, ctx)
    query_norm, key_norm, eps = None, None, 0.0
    if _is_norm(getattr(module, "q_norm", None) or nn.Identity()):
        query_norm, key_norm, eps = module.q_norm.weight, module.k_norm.weight, _epsilon(module.q_norm) or 0.0

    def forward(hidden_states: Tensor, position_embeddings: Sequence[Tensor], *_: Any, **__: Any) -> Any:
        layer, kv, batch = CURRENT_STEP.get().next_layer()
        (cos, sin), x, half = position_embeddings, _rows(hidden_states), layer.head_size // 2
        # The kernel looks its angles up by position, so this step's are written into a table of that form.
        if (key := ("rope", id(cos))) not in batch.memo:
            table = torch.empty_like(ctx.cos_sin[0])
            table[batch.cos_sin_rows] = torch.cat((cos[:, 0, :half], sin[:, 0, :half]), 1).float()
            batch.memo[key] = table, cos  # holding `cos` keeps its id from being used again
            x = x.clone()  # kernels that launch early (PDL) must not directly follow the table's write
        qkv = qkv_proj.forward(x).view(len(x), -1, layer.head_size)
        attended = layer.store_and_attend(qkv, kv, batch, Rope(batch.memo[key][0], query_norm, key_norm, eps))
        return module.o_proj(attended[:, None]), None

    return forward
