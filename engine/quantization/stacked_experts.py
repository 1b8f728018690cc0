"""Presents experts that a checkpoint stacks in a few large tensors as modules of their own.

`MoeMethod` reads through it, so a weight format never needs to know how a checkpoint arranges its experts.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.interface import FP8
from ..layers.parameter import UNQUANTIZED_DTYPES, ExpertShard, TensorSource

_MXFP4_GROUP = 32
_STACKS = ("gate_up_proj", "down_proj")
# The suffix of gpt-oss's stacked tensor for each tensor of a module.
_GPT_OSS_SUFFIXES = {"weight": "", "bias": "_bias", "weight_packed": "_blocks", "weight_scale": "_scales"}


class _Stack(NamedTuple):
    """A stored tensor that holds one tensor of one projection for all experts."""

    name: str
    shape: tuple[int, ...]  # empty if the weight format checks it
    dtypes: tuple[torch.dtype, ...]
    select: Callable[[Tensor], Tensor]  # maps one expert's part of the stack to the module's tensor


def expert_tensors(checkpoint: TensorSource, shard: ExpertShard) -> TensorSource:
    """Returns a source in which one MoE layer's tensors have names such as `{prefix}.7.up_proj.weight`."""
    names = (f"{shard.prefix}.{stack}{suffix}" for stack in _STACKS for suffix in _GPT_OSS_SUFFIXES.values())
    return StackedExperts(checkpoint, shard) if any(map(checkpoint.dtype_of, names)) else checkpoint


class StackedExperts(TensorSource):
    """Slices the stacked tensors of one MoE layer, which have one of two layouts.

    - Trainers save what transformers has in memory: `gate_up_proj` is [experts, 2 * intermediate, hidden]
      with the gate rows first, and `down_proj` is [experts, hidden, intermediate]. FP8 matrices have
      their block scales in `*_scale_inv`. Qwen3-VL has them all transposed, which only their shapes show.
    - gpt-oss alternates gate and up outputs, and has biases. Its unquantised matrices are transposed. Its
      MXFP4 matrices are `*_blocks`, [experts, outputs, groups, 16 bytes], with `*_scales` beside them.
    """

    def __init__(self, source: TensorSource, shard: ExpertShard) -> None:
        self._source, self._prefix, self._stacks = source, f"{shard.prefix}.", _stacks_of(shard)
        self._is_gpt_oss = shard.is_interleaved

    def dtype_of(self, name: str) -> str | None:
        return self._source.dtype_of(self.stored_name(name))

    def stored_name(self, name: str) -> str:
        return stack.name if (stack := self._stack_of(name)) else name

    def read(self, name: str) -> Tensor:
        if (stack := self._stack_of(name)) is None:
            return self._source.read(name)
        expert = int(name.removeprefix(self._prefix).partition(".")[0])
        shape = stack.shape and (_transposed(stack.shape) if self._is_transposed else stack.shape)
        part = self._source.view(stack.name, shape or self._source.read(stack.name).shape, *stack.dtypes)[
            expert
        ]
        return stack.select(part.t() if self._is_transposed else part)

    @cached_property
    def _is_transposed(self) -> bool:
        """One of the two stacks may be square, and then the other decides."""
        stacks = [stack for name, stack in self._stacks.items() if name.endswith(".weight")]
        return not self._is_gpt_oss and any(
            stack.shape != _transposed(stack.shape) == self._source.read(stack.name).shape for stack in stacks
        )

    def _stack_of(self, name: str) -> _Stack | None:
        if self._source.dtype_of(name):
            return None
        return self._stacks.get(name.removeprefix(self._prefix).partition(".")[2])


def _stacks_of(shard: ExpertShard) -> dict[str, _Stack]:
    """Returns the stacks that this layer may have, by the end of a tensor's name: `up_proj.weight`."""
    (gate, up, down), hidden, size = shard.names, shard.hidden.length, shard.intermediate.length
    halves = slice(size), slice(size, None)
    if shard.is_interleaved:
        halves = slice(0, None, 2), slice(1, None, 2)
    projections = {
        gate: ("gate_up_proj", 2 * size, hidden, halves[0]),
        up: ("gate_up_proj", 2 * size, hidden, halves[1]),
        down: ("down_proj", hidden, size, slice(None)),
    }
    return {
        f"{projection}.{tensor}": _describe_stack(shard, tensor, *layout)
        for projection, layout in projections.items()
        for tensor in (_GPT_OSS_SUFFIXES if shard.is_interleaved else ("weight",))
    } | ({} if shard.is_interleaved else _block_scale_stacks(shard))


def _block_scale_stacks(shard: ExpertShard) -> dict[str, _Stack]:
    gate, up, down = (f"{projection}.weight_scale_inv" for projection in shard.names)
    gate_up_name, down_name = (f"{shard.prefix}.{stack}_scale_inv" for stack in _STACKS)
    floats = tuple(UNQUANTIZED_DTYPES.values())

    def halves(scales: Tensor) -> tuple[Tensor, ...]:
        block_rows, rest = divmod(2 * shard.intermediate.length, len(scales))
        if rest or len(scales) % 2 or block_rows.bit_count() != 1:
            raise SetupError(f"{gate_up_name!r} has blocks that would span the gate and the up projection")
        return scales.chunk(2)

    return {
        gate: _Stack(gate_up_name, (), floats, lambda scales: halves(scales)[0]),
        up: _Stack(gate_up_name, (), floats, lambda scales: halves(scales)[1]),
        down: _Stack(down_name, (), floats, lambda scales: scales),
    }


def _transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], *shape[:0:-1]


def _describe_stack(
    shard: ExpertShard, tensor: str, projection: str, outputs: int, inputs: int, rows: slice
) -> _Stack:
    name, experts = f"{shard.prefix}.{projection}{_GPT_OSS_SUFFIXES[tensor]}", shard.experts.length
    floats, by_group = tuple(UNQUANTIZED_DTYPES.values()), (experts, outputs, inputs // _MXFP4_GROUP)
    if tensor == "weight_packed":
        shape = (*by_group, _MXFP4_GROUP // 2)
        return _Stack(name, shape, (torch.uint8,), lambda blocks: blocks[rows].flatten(1))
    if tensor == "weight_scale":
        return _Stack(name, by_group, (torch.uint8,), lambda scales: scales[rows])
    if tensor == "bias":
        return _Stack(name, (experts, outputs), floats, lambda bias: bias[rows])
    if shard.is_interleaved:
        return _Stack(name, (experts, inputs, outputs), floats, lambda weight: weight.T[rows])
    return _Stack(name, (experts, outputs, inputs), (*floats, FP8), lambda weight: weight[rows])
