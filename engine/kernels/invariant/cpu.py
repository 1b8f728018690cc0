"""The `Kernels` of the CPU in deterministic mode. The loader creates them in place of `TorchKernels`.

They are the reference kernels with the arithmetic of `cpu_math.py`, and so are several times slower.
"""

import torch
from torch import Tensor

from ..attention.interface import AttentionBackends
from ..interface import Kernels, LinearKernel
from ..mla.interface import MlaBackend, MlaHeadShape, SparseMlaBackend
from ..reference.backend import TorchKernels
from . import cpu_math
from .cpu_attention import InvariantCpuMhaBackend, InvariantCpuMlaBackend, InvariantCpuSparseMlaBackend

_WEIGHTS_PER_CALL = 2**18  # their float64 copy stays in the cache


class ExactLinear(LinearKernel):
    """A linear layer whose sums are exact.

    It rounds each row of the weights once. Rounding only drops bits, so the copy keeps the weights' dtype.
    """

    is_repacked = True

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(kernels)
        self._bits, self._bias = cpu_math.significant_bits(weight.dtype), bias
        blocks = torch.split(weight, max(1, _WEIGHTS_PER_CALL // weight.shape[1]))
        self._blocks = [cpu_math.round_rows(block, self._bits).to(weight.dtype) for block in blocks]

    def forward(self, x: Tensor) -> Tensor:
        rows = cpu_math.SlicedRows(x, self._bits, self._bits, x.shape[1])
        out = torch.cat([rows.linear(block.double()).float() for block in self._blocks], 1)
        return (out if self._bias is None else out.add_(self._bias)).to(x.dtype)


class InvariantTorchKernels(TorchKernels):
    """Implements `Kernels` with results that depend neither on the batch, nor on the threads or the CPU."""

    is_batch_invariant = True
    math = cpu_math.EXACT_ARITHMETIC

    def __init__(self) -> None:
        super().__init__()
        self.attention = AttentionBackends(
            lambda spec: InvariantCpuMhaBackend(spec.softcap, spec.is_gated, spec.is_bidirectional)
        )

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        return ExactLinear(self, weight, bias)

    def mla(self, shape: MlaHeadShape) -> MlaBackend:
        return self.attention.get(shape, InvariantCpuMlaBackend)

    def sparse_mla(self, shape: MlaHeadShape) -> SparseMlaBackend:
        return self.attention.get(shape, InvariantCpuSparseMlaBackend)
