"""The linear layers of deterministic mode on a GPU. `gpu.py` binds them.

They launch the same GEMM kernels as the default mode does, but restrict the tilings. A tensor core adds 16
products (32 in 8 bits) to an accumulator at a time, in the same way in every tile shape. So if one program
walks all of K from its start, a result does not depend on the tiling, and the tiling may still follow the
number of tokens. That rules out split-K, the GEMV and cuBLAS.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..activation_quant import InputQuantiser
from ..gemm import scaled
from ..gemm.dispatch import HAS_GLUON_GEMM
from ..gemm.hopper_tiling import Matrix, Tiling, padded_rows, tiling_for
from ..gemm.scaled import ScaledLinear
from ..interface import Activation, GemmWeights, Kernels, LinearKernel, Norm, ScaledMatrix
from ..launch import Tiling as GeneralTiling
from ..packed import tiling as packed_tiling
from ..packed.dispatch import PackedLinear
from ..packed.repack import RepackedMatrix

if HAS_GLUON_GEMM:
    from ..gemm import hopper

# The general 8-bit GEMM moves its FP8 accumulator to float32 after each block of K, so all of its tilings
# must have one size of block. None of them has a smaller one than this on Hopper.
_SCALED_BLOCK_K = 128


class InvariantHopperLinear(LinearKernel):
    """Runs a 16-bit or 8-bit GEMM in the Gluon kernel, for any number of tokens."""

    def __init__(
        self, kernels: Kernels, weights: GemmWeights, inputs: InputQuantiser, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels)
        self._weights, self._inputs, self._dtype = weights, inputs, dtype
        (n, k), is_w8a16 = weights.values.shape, weights.scales is not None and not inputs.dtype
        self.matrix = Matrix(n, k, weights.values.itemsize, is_w8a16, inputs.dtype == torch.int8)

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(*self._inputs.plain(x.contiguous()))

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self._multiply(*self._inputs.after_norm(x, residual, norm), after_norm=True)

    def act_forward(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        return self._multiply(*self._inputs.after_activation(gate_up, activation))

    def fused_mlp(
        self,
        down: LinearKernel,
        x: Tensor | None,
        residual: Tensor,
        norm: Norm,
        add_residual: bool,
        activation: Activation = "silu",
    ) -> Tensor | None:
        inputs = self._inputs.after_norm(x, residual, norm)
        return down.forward(self._multiply(*inputs, after_norm=True, activation=activation))

    def tiling(self, rows: int, after_norm: bool = False) -> Tiling | None:
        """Returns the cheapest tiling that does not split K, or None if the kernel cannot run the matrix."""
        # A GEMM whose epilogue is the activation cannot split K, so this asks for such a GEMM's tiling.
        tiling = tiling_for(rows, self.matrix, "activation", after_norm, self._kernels.num_sms)
        if tiling is None or not (self._weights.has_blocks and self.matrix.lines % tiling.variant.lines):
            return tiling
        # A stage that passes the end of K adds a block of zeros after the last block's scale was applied. An
        # FP8 WGMMA would then truncate the accumulator once more, so these stages hold one block each.
        variant = tiling.variant
        slots, stages = variant.tile_slots * variant.lines, variant.max_stages * variant.lines
        narrow = variant._replace(lines=1, tile_slots=slots, max_stages=stages)
        return tiling._replace(variant=narrow, stages=min(tiling.stages * variant.lines, self.matrix.lines))

    def _multiply(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        after_norm: bool = False,
        activation: Activation | None = None,
    ) -> Tensor:
        tiling = self.tiling(len(x), after_norm)
        assert tiling and tiling.splits == 1
        return hopper.multiply(x, x_scales, self._weights, tiling, self._dtype, activation)[0]


def warmup_rows(linears: Iterable[InvariantHopperLinear], max_rows: int) -> set[int]:
    """Returns numbers of tokens that together compile every variant of the Gluon GEMM for these layers."""
    distinct = {linear.matrix: linear for linear in linears}
    sizes = sorted({min(padded_rows(rows), max_rows) for rows in range(1, max_rows + 1)}, reverse=True)
    fewest_rows = {
        (matrix, tiling.variant): rows
        for rows in sizes
        for matrix, linear in distinct.items()
        if (tiling := linear.tiling(rows))
    }
    return set(fewest_rows.values())


class InvariantGeneralLinear(LinearKernel):
    """Runs an unquantised GEMM in plain Triton: on other GPUs, in float32, and for irregular matrices."""

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(kernels)
        self._weights = GemmWeights(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        if len(x) <= 128 or x.dtype == torch.float32:
            tiling = GeneralTiling(16 if len(x) <= 16 else 64, 64, 64, 4, 3)
        else:
            tiling = GeneralTiling(128, 128, 64, 8, 3)
        return scaled.multiply(x.contiguous(), None, self._weights, x.shape[1], tiling, x.dtype)


class InvariantScaledLinear(ScaledLinear):
    """Runs an 8-bit GEMM in plain Triton, for any number of tokens."""

    def __init__(
        self, kernels: Kernels, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype, tuned: bool
    ) -> None:
        super().__init__(kernels, matrix, bias, dtype, tuned)
        self.fits_cublas, self._max_block_k = False, min(self._max_block_k, _SCALED_BLOCK_K)


class InvariantPackedLinear(PackedLinear):
    """Runs a weight-only quantised GEMM in the fused kernel, for any number of tokens."""

    def tiling(self, rows: int) -> packed_tiling.Tiling:
        if isinstance(matrix := self._gemm.matrix, RepackedMatrix):
            return packed_tiling.linear_tiling(rows, matrix.weight_bytes)
        return packed_tiling.general_tiling(rows)
