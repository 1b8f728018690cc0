"""The interface of quantisation methods, and the methods for unquantised weights.

A model has one `QuantConfig`, which gives each linear layer and each MoE layer a method of its own. The
method owns that layer's matrices: `create` allocates them, `load` reads one checkpoint tensor, `finish` picks
the kernel, `apply` runs it, and `size_bytes` says beforehand how much memory they will take. `fp8.py` has the
FP8 configurations and methods.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..kernels.interface import ExpertWeights, Kernels, LinearKernel, MoeKernel, MoeSpec
from ..layers.parameter import (
    ExpertShard,
    MatrixShard,
    Parameter,
    Parameters,
    ShardRange,
    WeightSource,
    copy_shard,
)


@dataclass(frozen=True)
class WeightContext:
    """Where a rank's weights come from, in which format they are kept, and which kernels run them."""

    checkpoint: WeightSource
    quant: "QuantConfig"
    dtype: torch.dtype
    device: torch.device
    kernels: Kernels

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


class QuantConfig:
    """Chooses each layer's quantisation method. This base class quantises nothing."""

    @property
    def name(self) -> str | None:
        """The description that the fingerprint and the log carry."""
        return None

    def linear_method(self, ctx: WeightContext, matrix: MatrixShard, is_lm_head: bool) -> "LinearMethod":
        return UnquantizedLinearMethod(ctx, matrix)

    def moe_method(self, ctx: WeightContext, shard: ExpertShard) -> "MoeMethod":
        return (InterleavedMoeMethod if shard.is_interleaved else UnquantizedMoeMethod)(ctx, shard)

    def load_dequantized(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """The weight loader of a matrix that stays unquantised, even if the checkpoint has quantised it."""
        copy_shard(checkpoint, name, parameter)


UNQUANTIZED = QuantConfig()


_Shard = TypeVar("_Shard", MatrixShard, ExpertShard)


class QuantMethod(ABC, Generic[_Shard]):
    """What the methods of linear layers and of MoE layers have in common."""

    def __init__(self, ctx: WeightContext, shard: _Shard) -> None:
        self._ctx = ctx
        self._shard: _Shard = shard

    @abstractmethod
    def create(self) -> Parameters:
        """Allocates the matrices and their scales, and returns the table that says how to fill them."""

    def load(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """Reads one weight tensor. `create` names this as the loader of the weights."""
        self._ctx.quant.load_dequantized(checkpoint, name, parameter)

    @abstractmethod
    def size_bytes(self) -> int:
        """Returns the size of what `create` allocates."""


class LinearMethod(QuantMethod[MatrixShard]):
    """The quantisation method of one linear layer."""

    kernel: LinearKernel  # set by `finish`; it also has the variants of `apply` that fuse other operations

    @abstractmethod
    def finish(self, bias: Tensor | None) -> None:
        """Sets `kernel`, and frees the loaded matrix if the kernel has repacked it."""

    def apply(self, x: Tensor) -> Tensor:
        return self.kernel.forward(x)


class MoeMethod(QuantMethod[ExpertShard]):
    """The quantisation method of the routed experts of one MoE layer."""

    kernel: MoeKernel  # set by `finish`

    @abstractmethod
    def finish(self, spec: MoeSpec) -> None:
        """Sets `kernel`, and frees the loaded matrices if the kernel has repacked them."""


class UnquantizedLinearMethod(LinearMethod):
    """Keeps a matrix in the model's dtype."""

    def create(self) -> Parameters:
        self.weight = self._ctx.empty(*self._shard.shape)
        return self._shard.weight_parameters(self.weight, self.load)

    def finish(self, bias: Tensor | None) -> None:
        self.kernel = self._ctx.kernels.linear(self.weight, bias)
        if self.kernel.is_repacked:
            del self.weight

    def size_bytes(self) -> int:
        return self._shard.numel * self._ctx.dtype.itemsize


class UnquantizedMoeMethod(MoeMethod):
    """Keeps the experts in the model's dtype, stacked into one gate-up tensor and one down tensor."""

    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def create(self) -> Parameters:
        _, _, experts, intermediate, hidden, _ = self._shard
        self.gate_up = self._ctx.empty(len(experts.kept), 2 * len(intermediate.kept), hidden.length)
        self.down = self._ctx.empty(len(experts.kept), hidden.length, len(intermediate.kept))
        return self._name_parameters()

    def _name_parameters(self) -> Parameters:
        prefix, names, experts, intermediate, hidden, _ = self._shard
        parameters: Parameters = {}
        for local, expert in enumerate(experts.kept):
            gate, up, down = (f"{prefix}.{expert}.{name}" for name in names)
            gate_up = MatrixShard({gate: intermediate, up: intermediate}, hidden)
            parameters |= gate_up.weight_parameters(self.gate_up[local], self.load)
            parameters[f"{down}.weight"] = Parameter(self.down[local], (hidden, intermediate), self.load)
        return parameters

    def load(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """Reads one projection of one expert.

        It also accepts a checkpoint that stacks all experts in two tensors, as transformers does in memory.
        Trainers save that layout.
        """
        prefix, expert, projection, _ = name.rsplit(".", 3)
        _, up, down = self._shard.names
        stacked = f"{prefix}.down_proj" if projection == down else f"{prefix}.gate_up_proj"
        if checkpoint.dtype_of(name) or not checkpoint.dtype_of(stacked):
            super().load(checkpoint, name, parameter)
            return
        rows, columns = parameter.shards
        if projection != down:
            offset = rows.length if projection == up else 0
            rows = ShardRange(2 * rows.length, range(offset + rows.kept.start, offset + rows.kept.stop))
        one_expert = ShardRange(self._shard.experts.length, range(int(expert), int(expert) + 1))
        checkpoint.fill(stacked, parameter.data[None], (one_expert, rows, columns))

    def finish(self, spec: MoeSpec) -> None:
        first, biases = self._shard.experts.kept.start, (self.gate_up_bias, self.down_bias)
        self.kernel = self._ctx.kernels.moe(spec, ExpertWeights(first, self.gate_up, self.down, *biases))
        if self.kernel.is_repacked:
            del self.gate_up, self.down

    def size_bytes(self) -> int:
        _, _, experts, intermediate, hidden, _ = self._shard
        return 3 * len(experts.kept) * len(intermediate.kept) * hidden.length * self._ctx.dtype.itemsize


class InterleavedMoeMethod(UnquantizedMoeMethod):
    """Loads experts that have biases and are stored as gpt-oss stores them, into the kernels' usual layout.

    `gate_up_proj` is [experts, hidden, 2 * intermediate], and its gate and up columns alternate. `down_proj`
    is [experts, intermediate, hidden]. Each parameter's `data` is a view in the checkpoint's order.
    """

    def _name_parameters(self) -> Parameters:
        prefix, _, experts, (length, kept), hidden, _ = self._shard
        count, columns = len(experts.kept), ShardRange(2 * length, range(2 * kept.start, 2 * kept.stop))
        self.gate_up_bias = self._ctx.empty(count, 2 * len(kept))
        gate_up = self.gate_up.view(count, 2, len(kept), hidden.length).permute(0, 3, 2, 1)
        tensors = {
            "gate_up_proj": (gate_up, (experts, hidden, columns)),
            "gate_up_proj_bias": (self.gate_up_bias.view(count, 2, len(kept)).mT, (experts, columns)),
            "down_proj": (self.down.mT, (experts, self._shard.intermediate, hidden)),
        }
        if kept.start == 0:  # the outputs of the ranks that split an expert are summed, so only one adds it
            self.down_bias = self._ctx.empty(count, hidden.length)
            tensors["down_proj_bias"] = self.down_bias, (experts, hidden)
        return {f"{prefix}.{name}": Parameter(*each, self.load) for name, each in tensors.items()}

    def load(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        stored = parameter.data.new_empty([len(shard.kept) for shard in parameter.shards])
        checkpoint.fill(name, stored, parameter.shards)
        parameter.data.copy_(stored.view(parameter.data.shape))
