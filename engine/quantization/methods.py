"""The quantisation methods, which own the matrices of a linear layer or of an MoE layer in any format.

A layer calls `size_bytes` to learn beforehand how much memory its matrices take, `create` to allocate them,
and `finish` to bind a kernel once they are loaded.
"""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ..kernels.interface import (
    FP8,
    AllReduceMax,
    ExpertWeights,
    Kernels,
    LinearKernel,
    MoeKernel,
    MoeSpec,
    Norm,
    ScaledMatrix,
)
from ..layers.parameter import (
    ExpertShard,
    MatrixShard,
    Parameter,
    Parameters,
    ShardRange,
    TensorSource,
    WeightSource,
)
from .base import WeightContext
from .formats.base import UNQUANTIZED_FORMAT, AnyFormat, ModuleShard
from .fp8 import read_input_scale
from .matrices import Matrix, select_rows, size_bytes, weights_of
from .stacked_experts import expert_tensors

log = logging.getLogger(__name__)


class _FusedMatrix:
    """The matrix of one GEMM: the rows of several modules, or a stack of such matrices for the experts.

    `formats` has the format of each module. For a stack it also covers the experts of other ranks, so that
    all ranks make the same choices. If the modules cannot share one quantised GEMM, they are dequantised.
    """

    matrix: Matrix  # set by `create`

    def __init__(
        self,
        ctx: WeightContext,
        shards: Sequence[MatrixShard],
        formats: dict[str, AnyFormat],
        experts: ExpertShard | None = None,
    ) -> None:
        self._ctx, self._shards, self._formats, self._experts = ctx, shards, formats, experts
        source, (first, *others) = self._tensors_of(ctx.checkpoint), formats.values()
        self._is_mixed = any(each is not first and each != first for each in others) or any(
            len({first.column_order(source, module) for module in shard.rows}) > 1 for shard in shards
        )
        self.format = UNQUANTIZED_FORMAT if self._is_mixed else first
        self.num_rows = shards[0].shape[0]

    def size_bytes(self) -> int:
        return size_bytes(self._allocate(torch.device("meta")))

    def create(self) -> Parameters:
        """Allocates the matrix. The table has one entry for each module, which loads all of its tensors."""
        if self._is_mixed and self._experts:
            log.warning(
                "the experts of %s differ in their formats, so they are dequantised", self._experts.prefix
            )
        self.matrix, parameters = self._allocate(self._ctx.device), {}
        for index, shard in enumerate(self._shards):
            start = 0
            for module, rows in shard.rows.items():
                kept = slice(start, start := start + len(rows.kept))
                view = select_rows(self.matrix, kept, index if self._experts else None)
                loader = partial(self._load, ModuleShard(module, rows, shard.columns, self._ctx.dtype), view)
                name = f"{module}.{self._formats[module].weight_name}"
                parameters[name] = Parameter(weights_of(view), (rows, shard.columns), loader)
        self._input_scale = 0.0
        return parameters

    def loaded(self) -> Matrix:
        """Returns the matrix with its static activation scale, if it has one."""
        if isinstance(self.matrix, ScaledMatrix) and self._input_scale:
            return self.matrix._replace(input_scale=self._input_scale)
        return self.matrix

    def _allocate(self, device: torch.device) -> Matrix:
        stack = (len(self._shards),) if self._experts else ()

        def empty(shape: tuple[int, ...], dtype: torch.dtype = self._ctx.dtype) -> Tensor:
            return torch.empty(stack + shape, dtype=dtype, device=device)

        matrix: Matrix = self.format.allocate(empty, self.num_rows, self._shards[0].columns)
        return matrix

    def _tensors_of(self, checkpoint: WeightSource) -> TensorSource:
        return expert_tensors(checkpoint, self._experts) if self._experts else checkpoint

    def _load(self, shard: ModuleShard, view: Matrix, checkpoint: WeightSource, *_: object) -> None:
        source, stored = self._tensors_of(checkpoint), self._formats[shard.module]
        if isinstance(view, Tensor):
            stored.load_dequantized(source, shard, view)
            return
        stored.load(source, shard, view)
        if stored.has_static_input_scale and shard.module == next(iter(self._shards[0].rows)):
            # The GEMM has one input scale, and the largest of its modules' scales saturates the least.
            is_expert = self._experts is not None
            self._input_scale = max(read_input_scale(source, module, is_expert) for module in self._formats)


class LinearMethod:
    """Owns the matrix of one linear layer. Fused modules that differ in their format get a GEMM each."""

    kernel: LinearKernel  # set by `finish`; it also has the variants of `apply` that fuse other operations

    def __init__(self, ctx: WeightContext, shard: MatrixShard, is_lm_head: bool = False) -> None:
        formats = {module: ctx.quant.format_of(ctx.checkpoint, module, is_lm_head) for module in shard.rows}

        def gemm_key(module: str) -> tuple[AnyFormat, bytes]:
            return formats[module], formats[module].column_order(ctx.checkpoint, module)

        self._ctx, self._parts = ctx, []
        for _, run in groupby(shard.rows, gemm_key):
            rows = {module: shard.rows[module] for module in run}
            own_formats = {module: formats[module] for module in rows}
            self._parts.append(_FusedMatrix(ctx, [MatrixShard(rows, shard.columns)], own_formats))

    @property
    def is_quantized(self) -> bool:
        return any(part.format != UNQUANTIZED_FORMAT for part in self._parts)

    @property
    def unquantized_weight(self) -> Tensor | None:
        """The loaded matrix, if it is one unquantised tensor that the kernel has not repacked."""
        return None if self.is_quantized or self.kernel.is_repacked else weights_of(self._parts[0].matrix)

    def size_bytes(self) -> int:
        return sum(part.size_bytes() for part in self._parts)

    def create(self) -> Parameters:
        return {name: parameter for part in self._parts for name, parameter in part.create().items()}

    def finish(self, bias: Tensor | None, all_reduce_max: AllReduceMax | None) -> None:
        """Sets `kernel`, and frees the loaded matrices if the kernel has repacked them.

        A layer whose inputs are split among the ranks gives `all_reduce_max`, which `ScaledMatrix` describes.
        """
        heights = [part.num_rows for part in self._parts]
        biases = [None] * len(heights) if bias is None else torch.split(bias, heights)
        parts = zip(self._parts, biases, strict=True)
        gemms = [self._bind(part.loaded(), own_bias, all_reduce_max) for part, own_bias in parts]
        self.kernel = gemms[0] if len(gemms) == 1 else _ConcatenatedLinear(self._ctx.kernels, gemms)
        if self.kernel.is_repacked:
            for part in self._parts:
                del part.matrix

    def apply(self, x: Tensor) -> Tensor:
        return self.kernel.forward(x)

    def _bind(self, matrix: Matrix, bias: Tensor | None, all_reduce_max: AllReduceMax | None) -> LinearKernel:
        kernels, dtype = self._ctx.kernels, self._ctx.dtype
        if isinstance(matrix, Tensor):
            return kernels.linear(matrix, bias)
        if not isinstance(matrix, ScaledMatrix):
            return kernels.packed_linear(matrix, bias, dtype)
        if matrix.values.dtype != FP8:
            has_dynamic_scales = matrix.quantizes_inputs and matrix.input_scale is None
            matrix = matrix._replace(all_reduce_max=all_reduce_max if has_dynamic_scales else None)
        elif any(part.format == UNQUANTIZED_FORMAT for part in self._parts):
            # The checkpoint leaves this layer's input unquantised for one module, so all modules get it so.
            matrix = matrix._replace(quantizes_inputs=False, input_scale=None)
        return kernels.scaled_linear(matrix, bias, dtype)


class _ConcatenatedLinear(LinearKernel):
    """Runs several GEMMs on one input, and concatenates their outputs."""

    def __init__(self, kernels: Kernels, gemms: Sequence[LinearKernel]) -> None:
        super().__init__(kernels)
        self._gemms, self.is_repacked = gemms, any(gemm.is_repacked for gemm in gemms)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([gemm.forward(x) for gemm in self._gemms], 1)

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        updates = [x] + [None] * (len(self._gemms) - 1)  # only the first GEMM adds `x` to the residual
        pairs = zip(self._gemms, updates, strict=True)
        return torch.cat([gemm.norm_forward(update, residual, norm) for gemm, update in pairs], 1)


class MoeMethod:
    """Owns this rank's routed experts of one MoE layer, as one gate-up stack and one down stack."""

    kernel: MoeKernel  # set by `finish`

    def __init__(self, ctx: WeightContext, shard: ExpertShard) -> None:
        self._ctx, self._shard = ctx, shard
        (gate, up, down), intermediate, hidden = shard.names, shard.intermediate, shard.hidden
        self._gate_up = self._stack((gate, up), intermediate, hidden)
        self._down = self._stack((down,), hidden, intermediate)
        self._gate_up_bias: Tensor | None = None
        self._down_bias: Tensor | None = None

    def size_bytes(self) -> int:
        return self._gate_up.size_bytes() + self._down.size_bytes()

    def create(self) -> Parameters:
        parameters = self._gate_up.create() | self._down.create()
        return parameters | self._create_biases() if self._shard.is_interleaved else parameters

    def finish(self, spec: MoeSpec) -> None:
        """Sets `kernel`, and frees the loaded matrices if the kernel has repacked them."""
        stacks, biases = (self._gate_up.loaded(), self._down.loaded()), (self._gate_up_bias, self._down_bias)
        experts = ExpertWeights(self._shard.experts.kept.start, *stacks, *biases)
        self.kernel = self._ctx.kernels.moe(spec, experts)
        if self.kernel.is_repacked:
            del self._gate_up.matrix, self._down.matrix

    def _stack(self, projections: Sequence[str], rows: ShardRange, columns: ShardRange) -> _FusedMatrix:
        """Describes the stack in which each expert's matrix fuses these projections."""
        ctx, shard = self._ctx, self._shard
        source = expert_tensors(ctx.checkpoint, shard)
        matrices = [
            MatrixShard({f"{shard.prefix}.{expert}.{name}": rows for name in projections}, columns)
            for expert in range(shard.experts.length)
        ]
        modules = [module for matrix in matrices for module in matrix.rows]
        if source.has_stored_tensors:
            formats = {module: ctx.quant.format_of(source, module) for module in modules}
        else:  # matching every expert against a long ignore list would take seconds, so the first one decides
            formats = dict.fromkeys(modules, ctx.quant.format_of(source, modules[0]))
        return _FusedMatrix(ctx, matrices[shard.experts.slice], formats, shard)

    def _create_biases(self) -> Parameters:
        prefix, (gate, up, down), experts, intermediate, hidden, _ = self._shard
        self._gate_up_bias = self._ctx.empty(len(experts.kept), 2 * len(intermediate.kept))
        gate_bias, up_bias = self._gate_up_bias.chunk(2, 1)
        biases = {gate: (gate_bias, intermediate), up: (up_bias, intermediate)}
        # The outputs of the ranks that split an expert are summed, so only one of them adds this bias.
        if intermediate.kept.start == 0:
            self._down_bias = self._ctx.empty(len(experts.kept), hidden.length)
            biases[down] = self._down_bias, hidden
        return {
            f"{prefix}.{expert}.{projection}.bias": Parameter(stack[local], (rows,), self._load_bias)
            for projection, (stack, rows) in biases.items()
            for local, expert in enumerate(experts.kept)
        }

    def _load_bias(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        expert_tensors(checkpoint, self._shard).fill(name, parameter.data, parameter.shards)
