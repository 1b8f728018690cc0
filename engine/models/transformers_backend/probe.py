"""Learns what a model asks of its attention function, from one forward pass on torch's meta device.

`source.py` calls `probe` before any weight is downloaded. Config fields differ from model to model, but the
arguments of the attention function and of the mask function do not. An argument that the paged kernels
cannot honour is refused here by name.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, PreTrainedModel

from ....common.errors import SetupError
from .attention import AttentionCall, set_attention

_PROBE_ATTENTION = "twostroke_probe"
_TOKENS = 3
# The numeric arguments of the attention function that may be ignored. `sliding_window` is among them because
# the mask decides the window, as it does in transformers' eager attention.
_HARMLESS_ARGUMENTS = {"dropout", "sliding_window", "position_ids", "cache_position", "logits_to_keep"}


@dataclass
class ModelProbe:
    """What one forward pass of a model has shown."""

    hf: Any  # transformers' configuration
    model: Any  # on the meta device
    max_positions: int
    calls: list[AttentionCall] = field(default_factory=list)
    called_modules: set[str] = field(default_factory=set)
    trunk: str = ""  # the name of the module that maps tokens to final hidden states
    trunk_output: Any = None
    vocab_size: int = 0
    widest_activation: int = 0  # the most values for one token that a module of the trunk produces
    masks: list[tuple[Tensor, int | None]] = field(default_factory=list)  # each with its window


_CURRENT_PROBE: ContextVar[ModelProbe] = ContextVar("probe")


def build_on_meta(hf: Any, dtype: torch.dtype) -> Any:
    """Builds transformers' own class for a configuration, without allocating its tensors."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            copy.deepcopy(hf), dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds an MoE layer's stacked experts, and uses transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def probe(hf: Any, max_positions: int) -> ModelProbe:
    found = ModelProbe(hf, model := build_on_meta(hf, torch.float32), max_positions)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(_refuse_convolutions, name))
        module.register_forward_hook(partial(_record_module, found, name))
        if is_experts(module):
            module.forward = partial(_skip_experts, found, module)
    set_attention(model, _PROBE_ATTENTION)
    tokens, context = torch.zeros(_TOKENS, 1, dtype=torch.int64, device="meta"), _CURRENT_PROBE.set(found)
    try:
        with torch.no_grad(), _ZerosOnMeta():  # type: ignore[no-untyped-call]
            found.vocab_size = model(input_ids=tokens, position_ids=tokens, use_cache=False).logits.shape[-1]
    except SetupError:
        raise
    except Exception:
        if found.calls or _mentions_attention_interface(model):
            raise
    finally:
        _CURRENT_PROBE.reset(context)
    if not found.calls:
        raise SetupError("its attention does not go through transformers' attention interface")
    if not max_positions:
        raise SetupError("its configuration states no max_position_embeddings")
    if not found.trunk:
        raise SetupError("it has no base model that returns the final hidden states")
    return found


def _mentions_attention_interface(model: nn.Module) -> bool:
    return hasattr(inspect.getmodule(type(model)), "ALL_ATTENTION_FUNCTIONS")


class _ZerosOnMeta(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Answers the operations that read a tensor's values, which a meta tensor lacks, as if all were zero."""

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if args and isinstance(first := args[0], Tensor) and first.is_meta:
            if func is aten._local_scalar_dense.default:
                return torch.zeros((), dtype=first.dtype).item()
            if func is aten.nonzero.default:
                return first.new_empty(0, first.dim(), dtype=torch.int64)
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.zeros(first.shape, dtype=kwargs.get("dtype") or first.dtype)
        return func(*args, **kwargs)


def _refuse_convolutions(name: str, module: nn.Module, _: Any) -> None:
    """Looks at a module's children, because it may use a convolution's weights without calling it."""
    if any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in module.children()):
        raise SetupError(f"{name} has a convolution, which mixes tokens outside attention")


def _record_module(found: ModelProbe, name: str, module: nn.Module, _: Any, output: Any) -> None:
    found.called_modules.add(name)
    if name and isinstance(module, PreTrainedModel) and hasattr(output, "last_hidden_state"):
        found.trunk, found.trunk_output = name, output  # the outermost such module ends last
    elif isinstance(output, Tensor) and not found.trunk:
        found.widest_activation = max(found.widest_activation, output.numel() // _TOKENS)


def _skip_experts(
    found: ModelProbe, experts: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Stands in for the experts, whose shapes depend on the routing, and records their activations."""
    top_k = [*args, *kwargs.values()][0].shape[-1]
    found.widest_activation = max(found.widest_activation, top_k * sum(experts.down_proj.shape[1:]))
    return hidden_states


def _record_mask(*, batch_size: int, local_size: int | None = None, **options: Any) -> Tensor:
    if options.get("use_vmap"):
        raise SetupError("it adds a custom pattern to its attention mask")
    found, mask = _CURRENT_PROBE.get(), torch.empty(batch_size, 1, 1, 1, device="meta")
    found.masks.append((mask, local_size if local_size and local_size < found.max_positions else None))
    return mask


def _record_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    found = _CURRENT_PROBE.get()
    name = next(name for name, each in found.model.named_modules() if each is module)
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise SetupError(f"{name} is not causal (is_causal, is_decoder or use_bidirectional_attention)")
    for option, given in options.items():
        is_numeric = isinstance(given, Tensor | int | float) and not isinstance(given, bool)
        if is_numeric and option not in _HARMLESS_ARGUMENTS:
            raise SetupError(f"{name} passes {option!r} to its attention function")
    windows = [window for mask, window in found.masks if mask is attention_mask]
    if not windows:
        raise SetupError(f"{name} uses a custom mask or a bias on its scores, such as ALiBi")
    if any(each.dim() != 4 or each.shape[::2] != (_TOKENS, 1) for each in (query, key, value)):
        raise SetupError(f"{name} does not attend with one query, key and value for each token")
    (_, heads, _, key_size), (_, kv_heads, _, value_size) = query.shape, value.shape
    if key.shape[1] != kv_heads or heads % kv_heads:
        raise SetupError(f"{name} has {heads} query, {key.shape[1]} key and {kv_heads} value heads")
    scale = key_size**-0.5 if scaling is None else float(scaling)
    shape = heads, kv_heads, key_size, value_size
    found.calls.append(AttentionCall(name, *shape, scale, windows[0], softcap, s_aux is not None))
    return value.new_empty(_TOKENS, 1, heads, value_size), None


AttentionInterface.register(_PROBE_ATTENTION, _record_attention)
AttentionMaskInterface.register(_PROBE_ATTENTION, _record_mask)
