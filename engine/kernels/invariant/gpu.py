"""The `Kernels` of a GPU in deterministic mode. The loader creates them in place of `TritonKernels`.

The norms, the activations and the quantisation of activations are inherited. Each of their programs handles
one token, or one block of a token's features, and is compiled without knowing the number of tokens.
"""

from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from .. import lora
from ..activation_quant import InputQuantiser
from ..attention.interface import MhaBackend, MhaHeadShape
from ..gemm.dispatch import HAS_GLUON_GEMM, hopper_supports
from ..interface import (
    AdapterWork,
    ExpertWeights,
    GemmWeights,
    LinearKernel,
    MoeKernel,
    MoeSpec,
    PackedMatrix,
    ScaledMatrix,
)
from ..invariant_attention.backend import InvariantMhaBackend
from ..invariant_attention.mla_backend import InvariantMlaBackend, InvariantSparseMlaBackend
from ..mla.interface import MlaBackend, MlaHeadShape, SparseMlaBackend
from ..triton_backend import TritonKernels
from .gpu_linear import (
    InvariantGeneralLinear,
    InvariantHopperLinear,
    InvariantPackedLinear,
    InvariantScaledLinear,
    warmup_rows,
)
from .gpu_log_softmax import log_softmax
from .gpu_moe import InvariantMoe

_GENERAL_ROWS = (16, 32, 64, 128, 129)  # these reach every tiling of the plain Triton and the packed GEMMs


class InvariantTritonKernels(TritonKernels):
    """Replaces every kernel of `TritonKernels` whose order of summation follows the step's size."""

    is_batch_invariant = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._gluon_linears: WeakSet[InvariantHopperLinear] = WeakSet()

    def warmup_lengths(self, max_tokens: int) -> list[int]:
        sizes = (*warmup_rows(self._gluon_linears, max_tokens + 1), *_GENERAL_ROWS)
        lengths = {rows - 1 for rows in sizes if 2 < rows <= max_tokens}  # a step has a decode token too
        return sorted(lengths.union(super().warmup_lengths(max_tokens)))

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        tuned = self._on_hopper(GemmWeights(weight, bias), InputQuantiser(self), weight.dtype)
        return tuned or InvariantGeneralLinear(self, weight, bias)

    def scaled_linear(self, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        general = InvariantScaledLinear(self, matrix, bias, dtype, self._tuned)
        tuned = self._on_hopper(general.weights, general.inputs, dtype) if hopper_supports(matrix) else None
        return tuned or general

    def packed_linear(self, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        return InvariantPackedLinear(self, matrix, bias, dtype, self._tuned)

    def small_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return InvariantGeneralLinear(self, weight, None).forward(x)

    def group_by_adapter(self, ids: Tensor, adapters: int) -> AdapterWork:
        """Always makes small tiles, because their size also decides how the LoRA GEMM splits K."""
        return lora.group_by_adapter(ids, adapters, lora.SMALL_TILE)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return log_softmax(logits)

    def moe(self, spec: MoeSpec, experts: ExpertWeights) -> MoeKernel:
        self._has_moe = True
        return InvariantMoe(self, spec, experts, self._tuned)

    def _on_hopper(
        self, weights: GemmWeights, inputs: InputQuantiser, dtype: torch.dtype
    ) -> InvariantHopperLinear | None:
        """Binds a matrix to the Gluon GEMM, or returns None if the device or the matrix does not suit it."""
        linear = InvariantHopperLinear(self, weights, inputs, dtype)
        if not (self._tuned and HAS_GLUON_GEMM and linear.tiling(1)):
            return None
        self._gluon_linears.add(linear)
        return linear

    def _create_mha(self, spec: MhaHeadShape) -> MhaBackend:
        return InvariantMhaBackend(self, self._tuned, spec)

    def mla(self, shape: MlaHeadShape) -> MlaBackend:
        return self.attention.get(shape, partial(InvariantMlaBackend, self, self._tuned))

    def sparse_mla(self, shape: MlaHeadShape) -> SparseMlaBackend:
        return self.attention.get(shape, partial(InvariantSparseMlaBackend, self, self._tuned))
