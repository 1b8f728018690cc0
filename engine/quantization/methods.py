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
from .activation_scales import read_input_scale
from .base import WeightContext
from .formats.base import UNQUANTIZED_FORMAT, AnyFormat, ModuleShard
from .matrices import Matrix, select_rows, size_bytes, weights_of
from .stacked_experts import expert_tensors

log = logging.getLogger(__name__)

# A matrix with this many times more inputs than outputs, such as that of a sparse attention indexer's keys,
# is too small to be worth two GEMMs. If its modules differ in their format, they are dequantised instead.
_THIN_MATRIX = 16


class _FusedMatrix:
    """The matrix of one GEMM, which holds the rows of several modules, or a stack of one for each expert.

    For a stack, the keys of `shard.rows` are the names of projections, such as `up_proj`. Modules that cannot
    share one quantised GEMM are dequantised. The experts of all ranks count for that, so all ranks agree.
    """

    matrix: Matrix  # set by `create`

    def __init__(
        self,
        ctx: WeightContext,
        shard: MatrixShard,
        experts: ExpertShard | None = None,
        is_lm_head: bool = False,
    ) -> None:
        self._ctx, self._shard, self._experts = ctx, shard, experts
        self.num_rows, source = shard.shape[0], self._tensors_of(ctx.checkpoint)
        self._format_of = partial(ctx.quant.format_of, source, is_lm_head=is_lm_head)
        # Only stored tensors can tell experts apart. Without them, the first expert speaks for all.
        self._all_experts = range(experts.experts.length if experts else 1)
        compared = self._all_experts if source.has_stored_tensors and ctx.quant.name else range(1)
        # The modules can share a GEMM if all have one format, and each expert's have one activation order.
        first, *others = {self._format_of(module) for expert in compared for module in self._rows_of(expert)}
        orders = ({first.column_order(source, module) for module in self._rows_of(each)} for each in compared)
        self._is_mixed = bool(others) or any(len(of_one_gemm) > 1 for of_one_gemm in orders)
        self.format = UNQUANTIZED_FORMAT if self._is_mixed else first
        self._input_scale: Tensor | None = None  # a static scale; it stays 0 if the checkpoint has none

    def size_bytes(self) -> int:
        return size_bytes(self._allocate(torch.device("meta")))

    def create(self) -> Parameters:
        """Allocates the matrix. The table has one entry for each module, which loads all of its tensors."""
        experts, columns = self._experts, self._shard.columns
        if self._is_mixed and experts:
            log.warning("the experts of %s differ in their formats, so they are dequantised", experts.prefix)
        self.matrix, parameters = self._allocate(self._ctx.device), {}
        for local, expert in enumerate(experts.experts.kept if experts else range(1)):
            end = 0
            for module, rows in self._rows_of(expert).items():
                start, end = end, end + len(rows.kept)
                view = select_rows(self.matrix, slice(start, end), local if experts else None)
                stored = self._format_of(module) if self._is_mixed else self.format
                loader = partial(
                    self._load, stored, ModuleShard(module, rows, columns, self._ctx.dtype), view
                )
                parameters[f"{module}.{stored.weight_name}"] = Parameter(
                    weights_of(view), (rows, columns), loader
                )
        if self.format.has_static_input_scale:
            name = f"{next(iter(parameters)).rpartition('.')[0]}.input_scale"
            self._input_scale = torch.zeros(())
            parameters[name] = Parameter(self._input_scale, (), self._load_input_scale)
        return parameters

    def loaded(self, all_reduce_max: AllReduceMax) -> Matrix:
        """Returns the matrix with its static activation scale, or with the collective for dynamic ones."""
        matrix, columns = self.matrix, self._shard.columns
        if not isinstance(matrix, ScaledMatrix):
            return matrix
        if self._input_scale is not None:
            matrix = matrix._replace(input_scale=float(self._input_scale) or None)
        has_dynamic_scales = matrix.quantizes_inputs and matrix.input_scale is None
        if has_dynamic_scales and matrix.values.dtype == torch.int8 and len(columns.kept) < columns.length:
            return matrix._replace(all_reduce_max=all_reduce_max)
        return matrix

    def _rows_of(self, expert: int) -> dict[str, ShardRange]:
        """Returns this rank's rows of each module of one expert, or of a linear layer."""
        prefix = f"{self._experts.prefix}.{expert}." if self._experts else ""
        return {prefix + name: rows for name, rows in self._shard.rows.items()}

    def _tensors_of(self, checkpoint: WeightSource) -> TensorSource:
        return expert_tensors(checkpoint, self._experts) if self._experts else checkpoint

    def _allocate(self, device: torch.device) -> Matrix:
        stack = (len(self._experts.experts.kept),) if self._experts else ()

        def empty(shape: tuple[int, ...], dtype: torch.dtype = self._ctx.dtype) -> Tensor:
            return torch.empty(stack + shape, dtype=dtype, device=device)

        matrix: Matrix = self.format.allocate(empty, self.num_rows, self._shard.columns)
        return matrix

    def _load(
        self, stored: AnyFormat, shard: ModuleShard, view: Matrix, checkpoint: WeightSource, *_: object
    ) -> None:
        if isinstance(view, Tensor):
            stored.load_dequantized(self._tensors_of(checkpoint), shard, view)
        else:
            stored.load(self._tensors_of(checkpoint), shard, view)

    def _load_input_scale(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """A GEMM has one input scale, and the largest of its modules' scales saturates the least."""
        modules = (module for expert in self._all_experts for module in self._rows_of(expert))
        parameter.data.fill_(max(read_input_scale(checkpoint, each, bool(self._experts)) for each in modules))


class LinearMethod:
    """Owns the matrix of one linear layer. Fused modules that differ in their format get a GEMM each."""

    kernel: LinearKernel  # set by `finish`; it also has the variants of `apply` that fuse other operations

    def __init__(self, ctx: WeightContext, shard: MatrixShard, is_lm_head: bool = False) -> None:
        def gemm_key(module: str) -> tuple[AnyFormat, bytes]:
            stored = ctx.quant.format_of(ctx.checkpoint, module, is_lm_head)
            return stored, stored.column_order(ctx.checkpoint, module)

        runs = [{module: shard.rows[module] for module in run} for _, run in groupby(shard.rows, gemm_key)]
        if sum(rows.length for rows in shard.rows.values()) * _THIN_MATRIX <= shard.columns.length:
            runs = [shard.rows]
        self._ctx = ctx
        self._parts = [_FusedMatrix(ctx, MatrixShard(rows, shard.columns), None, is_lm_head) for rows in runs]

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

    def finish(self, bias: Tensor | None, all_reduce_max: AllReduceMax) -> None:
        """Sets `kernel`, and frees the loaded matrices if the kernel has repacked them."""
        heights = [part.num_rows for part in self._parts]
        biases = [None] * len(heights) if bias is None else torch.split(bias, heights)
        parts = zip(self._parts, biases, strict=True)
        gemms = [self._bind(part.loaded(all_reduce_max), own_bias) for part, own_bias in parts]
        self.kernel = gemms[0] if len(gemms) == 1 else _ConcatenatedLinear(self._ctx.kernels, gemms)
        if self.kernel.is_repacked:
            for part in self._parts:
                del part.matrix

    def apply(self, x: Tensor) -> Tensor:
        return self.kernel.forward(x)

    def _bind(self, matrix: Matrix, bias: Tensor | None) -> LinearKernel:
        kernels, dtype = self._ctx.kernels, self._ctx.dtype
        if isinstance(matrix, Tensor):
            return kernels.linear(matrix, bias)
        if not isinstance(matrix, ScaledMatrix):
            return kernels.packed_linear(matrix, bias, dtype)
        if matrix.values.dtype == FP8 and any(part.format == UNQUANTIZED_FORMAT for part in self._parts):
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
        self._gate_up = _FusedMatrix(ctx, MatrixShard({gate: intermediate, up: intermediate}, hidden), shard)
        self._down = _FusedMatrix(ctx, MatrixShard({down: hidden}, intermediate), shard)
        self._gate_up_bias: Tensor | None = None
        self._down_bias: Tensor | None = None

    def size_bytes(self) -> int:
        return self._gate_up.size_bytes() + self._down.size_bytes()

    def create(self) -> Parameters:
        parameters = self._gate_up.create() | self._down.create()
        return parameters | self._create_biases() if self._shard.is_interleaved else parameters

    def finish(self, spec: MoeSpec, all_reduce_max: AllReduceMax) -> None:
        """Sets `kernel`, and frees the loaded matrices if the kernel has repacked them."""
        stacks = self._gate_up.loaded(all_reduce_max), self._down.loaded(all_reduce_max)
        experts = ExpertWeights(self._shard.experts.kept.start, *stacks, self._gate_up_bias, self._down_bias)
        self.kernel = self._ctx.kernels.moe(spec, experts)
        if self.kernel.is_repacked:
            del self._gate_up.matrix, self._down.matrix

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
