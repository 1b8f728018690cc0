"""The `Kernels` of a GPU: our Triton kernels, with cuBLAS and cuDNN wherever those measured faster."""

from functools import partial

import torch
from torch import Tensor

from . import activation, lora, norm, sampling
from .attention import cudnn
from .attention.backend import TritonMhaBackend
from .attention.interface import AttentionBackends
from .delta_net.backend import TritonDeltaNetBackend
from .delta_net.interface import DeltaNetBackend, DeltaNetShape
from .gemm.dispatch import HopperLinear
from .gemm.hopper_tiling import FEW_ROWS, PADDED_ROWS, Matrix, large_m_tiling
from .gemm.scaled import ScaledLinear
from .interface import (
    ExpertWeights,
    GemmWeights,
    LinearKernel,
    MoeKernel,
    MoeSpec,
    PackedMatrix,
    ScaledMatrix,
    TorchLinear,
)
from .mla.backend import TritonMlaBackend
from .mla.interface import MlaBackend, MlaHeadShape, SparseMlaBackend
from .mla.sparse import TritonSparseMlaBackend
from .moe.layer import TritonMoe
from .packed.dispatch import PackedLinear
from .selection import has_tuned_kernels


class TritonKernels:
    """Implements `Kernels`. 16-bit models on Hopper get the tuned kernels; see `selection.py`."""

    add_norm = staticmethod(norm.add_norm)
    silu_mul = staticmethod(activation.act_and_mul)
    gelu_mul = staticmethod(partial(activation.act_and_mul, gelu=True))
    sigmoid_mul = staticmethod(activation.sigmoid_mul)
    sample = staticmethod(sampling.sample)
    group_by_adapter = staticmethod(lora.group_by_adapter)
    add_adapters = staticmethod(lora.add_adapters)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.num_sms = 4  # for Triton's interpreter, which runs on the CPU
        if device.type == "cuda":
            self.num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._tuned = has_tuned_kernels(device, dtype)
        self._matrices: set[Matrix] = set()  # the shapes of the 16-bit GEMMs on Hopper
        self.attention = AttentionBackends(partial(TritonMhaBackend, self, self._tuned))

    def warmup_spans(self, max_tokens: int, context_length: int) -> list[tuple[int, int]]:
        """Returns the start and length of prefill spans that together reach every kernel and cuDNN plan."""
        lengths = []
        if self._tuned:  # a warm-up step also has one decode token, so a span is one shorter than the GEMM
            lengths = [*(rows - 1 for rows in (*PADDED_ROWS[1:], FEW_ROWS + 32)), *cudnn.LEADING_LENGTHS[1:]]
            for matrix in sorted(self._matrices):
                blocks = range(2 * FEW_ROWS, max_tokens + 2, FEW_ROWS)
                lengths += [rows - 1 for rows in blocks if large_m_tiling(rows, matrix, self.num_sms)][:1]
        spans = [(0, n) for n in (2, *sorted({n for n in lengths if n < max_tokens}), max_tokens)]
        for backend in self.attention.in_use.values():
            spans += backend.warmup_spans(max_tokens, context_length)
        return spans

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        fallback = TorchLinear(self, weight, bias)
        if not self._tuned:
            return fallback
        linear = HopperLinear(self, fallback, GemmWeights(weight, bias), weight.dtype)
        self._matrices |= {linear.matrix}
        return linear

    def scaled_linear(self, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        fallback = ScaledLinear(self, matrix, bias, dtype, self._tuned)
        is_fp8_w8a8 = matrix.quantizes_inputs and matrix.values.dtype != torch.int8
        if not (self._tuned and is_fp8_w8a8 and (len(matrix.scales) == 1 or matrix.group == 128)):
            return fallback
        weights = GemmWeights(matrix.values, bias, matrix.scales, matrix.input_scale)
        return HopperLinear(self, fallback, weights, dtype)

    def packed_linear(self, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        return PackedLinear(self, matrix, bias, dtype, self._tuned)

    def mla(self, shape: MlaHeadShape) -> MlaBackend:
        return self.attention.get(shape, partial(TritonMlaBackend, self, self._tuned))

    def sparse_mla(self, shape: MlaHeadShape) -> SparseMlaBackend:
        return self.attention.get(shape, partial(TritonSparseMlaBackend, self, self._tuned))

    def moe(self, spec: MoeSpec, experts: ExpertWeights) -> MoeKernel:
        return TritonMoe(self, spec, experts, self._tuned)

    def delta_net(self, shape: DeltaNetShape) -> DeltaNetBackend:
        return self.attention.get(shape, partial(TritonDeltaNetBackend, self._tuned))
