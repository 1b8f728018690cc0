"""Fills a transformers model that was built on the meta device with one rank's weights. `model.py` calls it.

transformers' own renamings and conversions map the published tensors to the model's, for example by stacking
the experts. One tensor is converted at a time, so a rank never holds the whole model.
"""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ....common.errors import SetupError
from ...layers.base import LayerContext
from ...layers.parameter import UNQUANTIZED_DTYPES, Parameter, ShardRange
from ...loader.checkpoint import Checkpoint
from .tensor_parallel import Split


def load_weights(
    model: Any, ctx: LayerContext, splits: dict[str, Split], before_read: Callable[[], None]
) -> None:
    _compute_buffers(model, ctx.device)
    expected, loaded = model.state_dict(), set()
    is_stored = isinstance(ctx.checkpoint, Checkpoint)
    for name, tensor in _stored_tensors(model, ctx) if is_stored else _random_tensors(model, ctx):
        before_read()
        if tensor.shape != expected[name].shape:
            shapes = list(tensor.shape), list(expected[name].shape)
            raise SetupError(f"{name!r} is {shapes[0]}, and config.json implies {shapes[1]}")
        if split := splits.get(name):
            tensor = split.shard(tensor, ctx.sharding.tp_rank, ctx.sharding.tp_size)
        dtype = torch.float32 if _stays_float32(model, name, ctx.dtype) else expected[name].dtype
        _assign(model, name, ctx.empty(*tensor.shape, dtype=dtype).copy_(tensor))
        loaded.add(name)
    _tie_weights(model, loaded)
    required = expected if is_stored else dict(model.named_parameters())
    if missing := [name for name in required if name not in loaded]:
        raise SetupError(f"the checkpoint has no tensor {missing[0]!r}")


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Computes the tensors that checkpoints do not hold, such as RoPE's frequencies, as transformers does."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # the parameters are still on the meta device, so only buffers are written
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, buffer.to(device))


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in module._parameters:
        module._parameters[attribute] = (
            tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
        )
    else:
        module._buffers[attribute] = tensor


def _stays_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    patterns += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _tie_weights(model: Any, loaded: set[str]) -> None:
    """Shares tied tensors. As in transformers, two that the checkpoint stores differently stay apart."""
    get = model.get_parameter_or_buffer
    for target, source in model.all_tied_weights_keys.items():
        if source not in loaded:
            target, source = source, target
        if source in loaded and (target not in loaded or torch.equal(get(target), get(source))):
            _assign(model, target, get(source))
            loaded.add(target)


def _random_tensors(model: Any, ctx: LayerContext) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in model.all_tied_weights_keys:
            whole = ctx.empty(*parameter.shape)
            ctx.checkpoint.fill(name, whole, [ShardRange.whole(length) for length in whole.shape])
            yield name, whole


def _stored_tensors(model: Any, ctx: LayerContext) -> Iterator[tuple[str, Tensor]]:
    """Yields the checkpoint's tensors under the model's names. Those that the model lacks are skipped."""
    checkpoint, expected = ctx.checkpoint, model.state_dict()
    assert isinstance(checkpoint, Checkpoint)
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    pending: dict[str, Any] = {}  # a converter with its inputs, by the name of its first output

    def read(name: str) -> Tensor:
        stored = checkpoint.read(name)
        if (
            not stored.is_floating_point() and not ctx.quant.name
        ) or stored.dtype in UNQUANTIZED_DTYPES.values():
            return stored
        whole = Parameter(ctx.empty(*stored.shape), tuple(map(ShardRange.whole, stored.shape)))
        ctx.quant.load_dequantized(checkpoint, name, whole)
        return whole.data

    for name, stored_name in sorted(
        checkpoint.stored_names().items(), key=lambda pair: dot_natural_key(pair[1])
    ):
        # `name` lacks the prefix under which a multimodal checkpoint keeps its text model.
        for key in (stored_name, name):
            target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if target not in expected and key in expected:
                target, pattern = key, None
            if target not in expected:
                continue
            if pattern is None:
                yield target, read(name)
                break
            if target not in pending:
                pending[target] = copy.deepcopy(next(c for c in converters if pattern in c.source_patterns))
            pending[target].add_tensor(target, key, pattern, partial(read, name))
            break
    for first, converter in pending.items():
        for target, tensor in converter.convert(first, model=model, config=model.config).items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor
