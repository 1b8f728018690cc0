"""The Gated DeltaNet and Kimi Delta Attention blocks, which replace attention in most layers of a hybrid.

They keep a recurrent state of a fixed size instead of KV. `kernels/delta_net/interface.py` defines what they
compute. Tensor parallelism divides a block by state head, as the pool divides the state.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..kernels.delta_net.interface import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from .base import Layer, LayerContext
from .linear import Linear, RowParallelLinear
from .norm import RmsNorm
from .parameter import MatrixShard, Parameter, Parameters, ScatteredRange, ShardRange

_ROW_MULTIPLE = 64  # the Hopper GEMM leaves any other matrix to cuBLAS
_Rows = dict[str, ShardRange]  # by module


class InputProjection(Linear):
    """The fused input projection of a recurrent block, which has more parts than the LoRA kernels take."""

    takes_adapters = False


class DeltaNet(Layer, ABC):
    """A pre-norm Gated DeltaNet or KDA block. `shape` is that of the whole model.

    The small projections that feed the decay and the write strength stay unquantised, as in published FP8
    checkpoints. If the large projections are unquantised too, all of them are one GEMM.
    """

    output_module: ClassVar[str]

    def __init__(self, ctx: LayerContext, module: str, norm: RmsNorm, shape: DeltaNetShape) -> None:
        self.ctx, self.norm, self._module, self._shape = ctx, norm, module, shape
        self._heads = ctx.sharding.split(shape.num_heads).kept
        self._local = replace(shape, num_heads=len(self._heads))
        self._backend = ctx.kernels.delta_net(self._local)
        self.kept_inputs: Tensor | None = None  # see `allocate_draft_inputs`
        self.kept_width = self._local.kept_width
        large, small = (MatrixShard(rows, ctx.sharding.hidden) for rows in self._projection_rows())
        self._widths = large.shape[0], small.shape[0]
        self._small = small if ctx.quant.name else None
        self.in_proj = InputProjection(ctx, large if self._small else _fuse(large, small))
        value_features = shape.value_heads * shape.value_size
        self.o_proj = RowParallelLinear(ctx, f"{module}.{self.output_module}", value_features)

    def create(self) -> Parameters:
        ctx, local = self.ctx, self._local
        conv = ctx.empty(local.conv_width, local.num_heads * local.channels, dtype=torch.float32)
        rate, dt_bias, norm = map(conv.new_empty, (local.value_heads, local.num_decays, local.value_size))
        self._weights = DeltaNetWeights(conv, rate, dt_bias, norm, ctx.sharding.config.eps)
        parameters = self._own_parameters(self._weights)
        parameters[f"{self._module}.dt_bias"] = Parameter(
            dt_bias, (ctx.sharding.split(self._shape.num_decays),)
        )
        if self._small:
            self._small_weight = ctx.empty(*self._small.shape)
            parameters |= self._small.weight_parameters(self._small_weight, ctx.quant.load_dequantized)
        return parameters

    def size_bytes(self) -> int:
        return self._small.numel * self.ctx.dtype.itemsize if self._small else 0

    def forward(self, update: Tensor | None, residual: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
        if self._small:
            x = self.norm.forward(update, residual)
            large, small = self.in_proj.forward(x), self.ctx.kernels.small_linear(x, self._small_weight)
        else:
            projected, (first, second) = self.in_proj.norm_forward(update, residual, self.norm), self._widths
            large, small = projected[:, :first], projected[:, first : first + second]
        return self._backend.attend(self._inputs(large, small), self._weights, state, batch, self.kept_inputs)

    @abstractmethod
    def _projection_rows(self) -> tuple[_Rows, _Rows]:
        """Returns this rank's rows of the large input projections, and of the small ones."""

    @abstractmethod
    def _own_parameters(self, weights: DeltaNetWeights) -> Parameters:
        """Returns the parameters that fill `weights`, apart from `dt_bias`."""

    @abstractmethod
    def _inputs(self, large: Tensor, small: Tensor) -> DeltaNetInputs:
        """Turns the outputs of the two sets of projections into the kernels' inputs."""


class GatedDeltaNet(DeltaNet):
    """Gated DeltaNet with Qwen3.5's tensors. Their rows are reordered by state head while they load."""

    output_module = "out_proj"

    def _projection_rows(self) -> tuple[_Rows, _Rows]:
        split, heads, prefix = self.ctx.sharding.split, self._shape.value_heads, f"{self._module}.in_proj"
        large = {f"{prefix}_qkv": self._channel_rows(), f"{prefix}_z": split(heads * self._shape.value_size)}
        return large, {f"{prefix}_b": split(heads), f"{prefix}_a": split(heads)}

    def _own_parameters(self, weights: DeltaNetWeights) -> Parameters:
        module, shape, whole = self._module, self._shape, ShardRange.whole
        conv_shards = self._channel_rows(), whole(1), whole(shape.conv_width)
        value_heads = self.ctx.sharding.split(shape.value_heads)
        return {
            f"{module}.conv1d.weight": Parameter(weights.conv.T[:, None], conv_shards),
            f"{module}.A_log": Parameter(weights.rate, (value_heads,), transform=Tensor.exp_),
            f"{module}.norm.weight": Parameter(weights.norm, (whole(shape.value_size),)),
        }

    def _inputs(self, large: Tensor, small: Tensor) -> DeltaNetInputs:
        channels = self._local.num_heads * self._local.channels
        return DeltaNetInputs(large[:, :channels], large[:, channels:], *small.chunk(2, 1))

    def _channel_rows(self) -> ShardRange:
        """Selects this rank's channels, head by head, from all queries, then all keys, then all values."""
        shape, heads, key = self._shape, self._shape.num_heads, self._shape.key_size
        parts = (0, key), (heads * key, key), (2 * heads * key, shape.group_size * shape.value_size)
        ranges = [_span(start + head * size, size) for head in self._heads for start, size in parts]
        return ScatteredRange.of(heads * shape.channels, ranges)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Gated DeltaNet with Qwen3-Next's tensors, whose two input projections are ordered by state head."""

    def _projection_rows(self) -> tuple[_Rows, _Rows]:
        def separated(first: int, second: int) -> ShardRange:
            """Selects the `first` rows of each of this rank's heads, and then the `second` rows of each."""
            step, parts = first + second, ((0, first), (first, second))
            ranges = [_span(head * step + start, size) for start, size in parts for head in self._heads]
            return ScatteredRange.of(self._shape.num_heads * step, ranges)

        shape, prefix = self._shape, f"{self._module}.in_proj"
        large = {f"{prefix}_qkvz": separated(shape.channels, shape.group_size * shape.value_size)}
        return large, {f"{prefix}_ba": separated(shape.group_size, shape.group_size)}


class KimiDeltaAttention(DeltaNet):
    """KDA with Kimi Linear's tensors. `a` and `z` each come from two projections of low rank."""

    output_module = "o_proj"

    def size_bytes(self) -> int:
        low_rank = 2 * self._local.num_decays * self._shape.key_size
        return super().size_bytes() + low_rank * self.ctx.dtype.itemsize

    def finish(self) -> None:
        """Orders the three convolutions' channels by head."""
        by_head = torch.unflatten(self._convs[:, :, 0], 1, (self._local.num_heads, -1))
        self._weights.conv.copy_(by_head.permute(3, 1, 0, 2).flatten(1))

    def _projection_rows(self) -> tuple[_Rows, _Rows]:
        split, module, shape = self.ctx.sharding.split, self._module, self._shape
        small = {f"{module}.{name}_a_proj": ShardRange.whole(shape.key_size) for name in "fg"}
        small[f"{module}.b_proj"] = split(shape.num_heads)
        return {f"{module}.{name}_proj": split(shape.num_decays) for name in "qkv"}, small

    def _own_parameters(self, weights: DeltaNetWeights) -> Parameters:
        ctx, module, shape, whole = self.ctx, self._module, self._shape, ShardRange.whole
        one, features, heads = (
            whole(1),
            ctx.sharding.split(shape.num_decays),
            ctx.sharding.split(shape.num_heads),
        )
        self._convs = ctx.empty(3, len(features.kept), 1, shape.conv_width, dtype=torch.float32)
        parameters = {
            f"{module}.{name}_conv1d.weight": Parameter(conv, (features, one, whole(shape.conv_width)))
            for name, conv in zip("qkv", self._convs, strict=True)
        }
        rate = Parameter(weights.rate.view(1, 1, -1, 1), (one, one, heads, one), transform=Tensor.exp_)
        parameters[f"{module}.A_log"] = rate
        parameters[f"{module}.o_norm.weight"] = Parameter(weights.norm, (whole(shape.value_size),))
        low_rank = MatrixShard({f"{module}.{name}_b_proj": features for name in "fg"}, whole(shape.key_size))
        self._low_rank = ctx.empty(*low_rank.shape)
        return parameters | low_rank.weight_parameters(self._low_rank, ctx.quant.load_dequantized)

    def _inputs(self, large: Tensor, small: Tensor) -> DeltaNetInputs:
        rank, (f_b_proj, g_b_proj) = self._shape.key_size, self._low_rank.chunk(2)
        qkv = torch.unflatten(large, 1, (3, -1, rank)).transpose(1, 2).flatten(1)
        a, z = (
            self.ctx.kernels.small_linear(small[:, :rank], f_b_proj),
            self.ctx.kernels.small_linear(small[:, rank : 2 * rank], g_b_proj),
        )
        return DeltaNetInputs(qkv, z, small[:, 2 * rank :], a)


def allocate_draft_inputs(model: Layer, rows: int, max_drafts: int) -> None:
    """Gives each recurrent block the buffer in which speculative spans keep their tokens' inputs."""
    for layer in model.walk():
        if isinstance(layer, DeltaNet):
            layer.kept_inputs = layer.ctx.empty(rows, max_drafts + 1, layer.kept_width).zero_()


def draft_input_bytes(model: Layer, rows: int, max_drafts: int) -> int:
    """Returns the memory that `allocate_draft_inputs` takes, with the float32 scratch of a replay."""
    blocks = [layer for layer in model.walk() if isinstance(layer, DeltaNet)]
    kept = sum(block.kept_width * block.ctx.dtype.itemsize for block in blocks)
    return rows * (max_drafts + 1) * (kept + (4 * blocks[0].kept_width if blocks else 0))


def _fuse(large: MatrixShard, small: MatrixShard) -> MatrixShard:
    """Stacks two matrices, and pads the result to a multiple of `_ROW_MULTIPLE` with copies of a row."""
    rows, (module, last) = large.rows | small.rows, list(small.rows.items())[-1]
    padding = [0] * (-(large.shape[0] + small.shape[0]) % _ROW_MULTIPLE)
    rows[module] = ScatteredRange.of(last.length, [last.indices, padding])
    return MatrixShard(rows, large.columns)


def _span(start: int, size: int) -> range:
    return range(start, start + size)
