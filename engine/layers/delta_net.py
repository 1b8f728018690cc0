"""The Gated DeltaNet block, which takes the place of attention in most layers of a hybrid model.

It keeps a recurrent state of a fixed size instead of KV. `kernels/delta_net/interface.py` defines what it
computes. Tensor parallelism divides the block by state head, as the pool divides the state.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.attention.interface import ForwardBatch
from ..kernels.delta_net.interface import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from .base import Layer, LayerContext
from .linear import Linear, RowParallelLinear
from .norm import RmsNorm
from .parameter import MatrixShard, Parameter, Parameters, ScatteredRange, ShardRange


class InputProjection(Linear):
    """The fused input projection of a recurrent block, whose rows are reordered by state head."""

    takes_adapters = False


class GatedDeltaNet(Layer):
    """A pre-norm Gated DeltaNet block with Qwen3.5's tensors. `shape` is that of the whole model."""

    def __init__(self, ctx: LayerContext, module: str, norm: RmsNorm, shape: DeltaNetShape) -> None:
        self.ctx, self.norm, self._module, self._shape = ctx, norm, module, shape
        self._heads = ctx.sharding.split(shape.num_heads).kept
        self._local = local = replace(shape, num_heads=len(self._heads))
        self._backend = ctx.kernels.delta_net(local)
        self._widths = [local.num_heads * local.channels, local.value_heads * local.value_size]
        self._widths += [local.value_heads] * 2
        # The projections to `b` and `a` stay unquantised, as in published FP8 checkpoints. If the others are
        # unquantised too, all of them are one GEMM.
        rows, gate_rows = self._projection_rows()
        is_fused = ctx.quant.name is None
        self._gates = None if is_fused else MatrixShard(gate_rows, ctx.sharding.hidden)
        self.in_proj = InputProjection(
            ctx, MatrixShard(rows | gate_rows if is_fused else rows, ctx.sharding.hidden)
        )
        self.o_proj = RowParallelLinear(ctx, f"{module}.out_proj", shape.value_heads * shape.value_size)

    def create(self) -> Parameters:
        ctx, module, local, whole = self.ctx, self._module, self._local, ShardRange.whole
        conv, rate, dt_bias, norm = (
            ctx.empty(*size, dtype=torch.float32)
            for size in (
                (local.conv_width, local.num_heads * local.channels),
                (local.value_heads,),
                (local.value_heads,),
                (local.value_size,),
            )
        )
        self._weights = DeltaNetWeights(conv, rate, dt_bias, norm, ctx.sharding.config.eps)
        value_heads = ctx.sharding.split(self._shape.value_heads)
        conv_shards = self._channel_rows(), whole(1), whole(local.conv_width)
        parameters = {
            f"{module}.conv1d.weight": Parameter(conv.T[:, None], conv_shards),
            f"{module}.A_log": Parameter(rate, (value_heads,), transform=Tensor.exp_),
            f"{module}.dt_bias": Parameter(dt_bias, (value_heads,)),
            f"{module}.norm.weight": Parameter(norm, (whole(local.value_size),)),
        }
        if self._gates:
            self._gate_weight = ctx.empty(*self._gates.shape)
            parameters |= self._gates.weight_parameters(self._gate_weight, ctx.quant.load_dequantized)
        return parameters

    def size_bytes(self) -> int:
        return self._gates.numel * self.ctx.dtype.itemsize if self._gates else 0

    def forward(self, update: Tensor | None, residual: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
        if self._gates:
            x = self.norm.forward(update, residual)
            gates = functional.linear(x, self._gate_weight).chunk(2, 1)
            inputs = DeltaNetInputs(*torch.split(self.in_proj.forward(x), self._widths[:2], 1), *gates)
        else:
            projected = self.in_proj.norm_forward(update, residual, self.norm)
            inputs = DeltaNetInputs(*torch.split(projected, self._widths, 1))
        return self._backend.attend(inputs, self._weights, state, batch)

    def _channel_rows(self) -> ShardRange:
        """Selects this rank's channels, head by head, from all queries, then all keys, then all values."""
        heads, key, values = self._shape.num_heads, self._shape.key_size, self._values_per_head
        parts = (0, key), (heads * key, key), (2 * heads * key, values)
        ranges = [_span(start + head * size, size) for head in self._heads for start, size in parts]
        return ScatteredRange.of(heads * self._shape.channels, ranges)

    def _projection_rows(self) -> tuple[dict[str, ShardRange], dict[str, ShardRange]]:
        """Returns the rows of each module that give `qkv` and `z`, and those that give `b` and `a`."""
        split, heads, prefix = self.ctx.sharding.split, self._shape.value_heads, f"{self._module}.in_proj"
        rows = {f"{prefix}_qkv": self._channel_rows(), f"{prefix}_z": split(heads * self._shape.value_size)}
        return rows, {f"{prefix}_b": split(heads), f"{prefix}_a": split(heads)}

    @property
    def _values_per_head(self) -> int:
        return self._shape.group_size * self._shape.value_size


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """The same block with Qwen3-Next's tensors, whose two projections are ordered by state head."""

    def _projection_rows(self) -> tuple[dict[str, ShardRange], dict[str, ShardRange]]:
        def separated(first: int, second: int) -> ShardRange:
            """Selects the `first` rows of each of this rank's heads, and then the `second` rows of each."""
            step, parts = first + second, ((0, first), (first, second))
            ranges = [_span(head * step + start, size) for start, size in parts for head in self._heads]
            return ScatteredRange.of(self._shape.num_heads * step, ranges)

        shape, prefix = self._shape, f"{self._module}.in_proj"
        rows = {f"{prefix}_qkvz": separated(shape.channels, self._values_per_head)}
        return rows, {f"{prefix}_ba": separated(shape.group_size, shape.group_size)}


def _span(start: int, size: int) -> range:
    return range(start, start + size)
