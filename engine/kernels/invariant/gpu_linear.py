"""The linear layers of deterministic mode on a GPU. `gpu.py` binds them.

They launch the same GEMM kernels as the default mode does, but restrict the tilings. A tensor core adds 16
products (32 in 8 bits) to an accumulator at a time, in the same way in every tile shape. So a result depends
only on the points at which K is split, and the tiles may still follow the number of tokens. Here those points
follow from the matrix's shape alone. The GEMV and cuBLAS sum in other orders, so they never run.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..activation_quant import InputQuantiser
from ..gemm import scaled
from ..gemm.dispatch import HAS_GLUON_GEMM
from ..gemm.hopper_tiling import BLOCK_N, Matrix, Tiling, padded_rows, tiling_for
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
_MAX_SPLITS, _MIN_SPLIT_INPUTS = 4, 2048
_NOMINAL_SMS = 132  # of an H100 or H200. The true number must not decide a bit, since MPS can lower it.
_PACKED_PROGRAMS_PER_SM = 4  # at a small batch; see `packed/tiling.py`
# A split ends with a pipeline stage, so its inputs must be a multiple of those of every tiling's stage.
_WIDEST_STAGE = 256


def residual_splits(n: int, k: int, programs_per_sm: int = 1) -> int:
    """Returns the K splits of a GEMM whose partial sums the next norm adds to the residual.

    Such a matrix has few outputs, so at a small batch it would leave SMs idle. It gets as many splits as let
    all of its tiles run at once. A large batch pays for them with memory traffic, so each split must have at
    least `_MIN_SPLIT_INPUTS`.
    """
    most = min(programs_per_sm * _NOMINAL_SMS // -(-n // BLOCK_N), k // _MIN_SPLIT_INPUTS, _MAX_SPLITS)
    return next((splits for splits in range(most, 1, -1) if k % (splits * _WIDEST_STAGE) == 0), 1)


class InvariantHopperLinear(LinearKernel):
    """Runs a 16-bit or 8-bit GEMM in the Gluon kernel, for any number of tokens."""

    def __init__(
        self, kernels: Kernels, weights: GemmWeights, inputs: InputQuantiser, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels)
        self._weights, self._inputs, self._dtype = weights, inputs, dtype
        (n, k), is_w8a16 = weights.values.shape, weights.scales is not None and not inputs.dtype
        self.matrix = Matrix(n, k, weights.values.itemsize, is_w8a16, inputs.dtype == torch.int8)
        self.residual_splits = residual_splits(n, k)

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(self._inputs.plain(x.contiguous()))[0]

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._multiply(self._inputs.plain(x.contiguous()), self.residual_splits)

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        return self._multiply(self._inputs.after_norm(x, residual, norm), after_norm=True)[0]

    def act_forward(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        return self._multiply(self._inputs.after_activation(gate_up, activation))[0]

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
        hidden = self._multiply(inputs, after_norm=True, activation=activation)[0]
        return down.forward_add_residual(hidden, residual) if add_residual else down.forward(hidden)

    def tiling(self, rows: int, splits: int = 1, after_norm: bool = False) -> Tiling | None:
        """Returns the cheapest tiling with this many K splits, or None if the kernel cannot run the matrix.

        Each split is tiled as a GEMM of its own, on its share of the SMs. Asking for a GEMM with a fused
        activation keeps `tiling_for` from splitting it further.
        """
        part = self.matrix._replace(k=self.matrix.k // splits)
        tiling = tiling_for(rows, part, "activation", after_norm, max(1, self._kernels.num_sms // splits))
        if tiling is None:
            return None
        tiling, variant = tiling._replace(splits=splits, programs=tiling.programs * splits), tiling.variant
        if not (self._weights.has_blocks and part.lines % variant.lines):
            return tiling
        # A stage that passes the end of K adds a block of zeros after the last block's scale was applied. An
        # FP8 WGMMA would then truncate the accumulator once more, so these stages hold one block each.
        slots, stages = variant.tile_slots * variant.lines, variant.max_stages * variant.lines
        narrow = variant._replace(lines=1, tile_slots=slots, max_stages=stages)
        return tiling._replace(variant=narrow, stages=min(tiling.stages * variant.lines, part.lines))

    def _multiply(
        self,
        inputs: tuple[Tensor, Tensor | None],
        splits: int = 1,
        after_norm: bool = False,
        activation: Activation | None = None,
    ) -> Tensor:
        """Multiplies `inputs`, which are the rows and any scales. It returns [splits, tokens, outputs]."""
        tiling = self.tiling(len(inputs[0]), splits, after_norm)
        assert tiling
        return hopper.multiply(*inputs, self._weights, tiling, self._dtype, activation)


def warmup_rows(linears: Iterable[InvariantHopperLinear], max_rows: int) -> set[int]:
    """Returns numbers of tokens that together compile every variant of the Gluon GEMM for these layers."""
    distinct = {linear.matrix: linear for linear in linears}
    sizes = sorted({min(padded_rows(rows), max_rows) for rows in range(1, max_rows + 1)}, reverse=True)
    fewest_rows = {
        (matrix, splits, tiling.variant): rows
        for rows in sizes
        for matrix, linear in distinct.items()
        for splits in {1, linear.residual_splits}
        if (tiling := linear.tiling(rows, splits))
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

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        splits = residual_splits(self._gemm.n, self._gemm.k, _PACKED_PROGRAMS_PER_SM)
        return self._partial_sums(x, self.tiling(len(x))._replace(splits=splits))

    def tiling(self, rows: int) -> packed_tiling.Tiling:
        if isinstance(matrix := self._gemm.matrix, RepackedMatrix):
            return packed_tiling.linear_tiling(rows, matrix.weight_bytes)
        return packed_tiling.INVARIANT_GENERAL_TILING
