"""Linear layers, and the ways in which tensor parallelism splits them.

A linear layer knows its modules' names and shapes. Its quantisation method owns the matrix and the GEMM.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.interface import Activation, LinearKernel
from ..quantization.methods import LinearMethod
from .base import Layer, LayerContext
from .norm import RmsNorm
from .parameter import MatrixShard, Parameter, Parameters, ShardRange


class Linear(Layer):
    """One GEMM on this rank's slice of a matrix. `LinearKernel` documents the fused variants of `forward`."""

    is_lm_head = False
    takes_adapters = True  # whether a LoRA adapter may target it

    def __init__(self, ctx: LayerContext, matrix: MatrixShard, has_bias: bool = False) -> None:
        self.ctx, self.matrix = ctx, matrix
        self.method = LinearMethod(ctx, matrix, self.is_lm_head)
        self.bias: Tensor | None = None
        self.lora: LinearKernel | None = None  # set by `AdapterBank` if an adapter targets this layer
        # Where ranks split the inputs, their outputs are summed, so only the first of them adds the bias.
        self._has_bias = has_bias and matrix.columns.kept.start == 0

    def create(self) -> Parameters:
        parameters = self.method.create()
        if self._has_bias:
            self.bias = self.ctx.empty(self.matrix.shape[0])
            for module, view in self.matrix.split(self.bias).items():
                parameters[f"{module}.bias"] = Parameter(view, (self.matrix.rows[module],))
        return parameters

    def finish(self) -> None:
        self.method.finish(self.bias, self.ctx.collectives.all_reduce_max)
        if self.method.kernel.is_repacked:  # `parameters` has views that keep the original matrix alive
            self.parameters = None

    def size_bytes(self) -> int:
        return self.method.size_bytes()

    @property
    def kernel(self) -> LinearKernel:
        return self.lora or self.method.kernel

    def forward(self, x: Tensor) -> Tensor:
        return self.lora.forward(x) if self.lora else self.method.apply(x)

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: RmsNorm) -> Tensor:
        return self.kernel.norm_forward(x, residual, norm.kernel_args)

    def act_forward(self, gate_up: Tensor) -> Tensor:
        return self.kernel.act_forward(gate_up)

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor | None:
        return self.kernel.forward_add_residual(x, residual)

    def fused_mlp(
        self,
        down: "Linear",
        x: Tensor | None,
        residual: Tensor,
        norm: RmsNorm,
        add_residual: bool,
        activation: Activation,
    ) -> Tensor | None:
        return self.kernel.fused_mlp(down.kernel, x, residual, norm.kernel_args, add_residual, activation)


class ColumnParallelLinear(Linear):
    """Fuses modules that each map the hidden state to some outputs, of which this rank computes `outputs`."""

    def __init__(
        self, ctx: LayerContext, modules: Sequence[str], outputs: ShardRange, has_bias: bool = False
    ) -> None:
        super().__init__(ctx, MatrixShard(dict.fromkeys(modules, outputs), ctx.sharding.hidden), has_bias)


class RowParallelLinear(Linear):
    """Maps inputs that the ranks split to the hidden state. The caller all-reduces the output.

    `inputs` is this rank's slice, or else the number of all inputs, which are then split evenly.
    """

    def __init__(
        self, ctx: LayerContext, module: str, inputs: ShardRange | int, has_bias: bool = False
    ) -> None:
        columns = ctx.sharding.split(inputs) if isinstance(inputs, int) else inputs
        super().__init__(ctx, MatrixShard({module: ctx.sharding.hidden}, columns), has_bias)


class QkvParallelLinear(Linear):
    """Fuses the query, key and value projections. With more ranks than KV heads, KV heads are replicated.

    If `value` names the same module as `key`, its matrix is kept once and `norm_forward` repeats its output.
    """

    def __init__(
        self, ctx: LayerContext, index: int, query: str, key: str, value: str, has_bias: bool = False
    ) -> None:
        sharding, (kv_heads, size) = ctx.sharding, ctx.sharding.config.kv_shape_at(index)
        local = sharding.split_heads(kv_heads).kept
        self._repeated_columns = len(local) * size if value == key else 0
        kv_rows = ShardRange(kv_heads * size, range(local.start * size, local.stop * size))
        per_query = 2 * size if sharding.config.arch.attention_gate else size
        rows = {query: sharding.split(sharding.config.heads * per_query), key: kv_rows, value: kv_rows}
        super().__init__(ctx, MatrixShard(rows, sharding.hidden), has_bias)

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: RmsNorm) -> Tensor:
        out = self.kernel.norm_forward(x, residual, norm.kernel_args)
        return torch.cat((out, out[:, -self._repeated_columns :]), 1) if self._repeated_columns else out
