"""The GPU path: our Triton kernels, with cuBLAS and cuDNN where they measured faster."""

import torch
from torch import Tensor

from . import activation, lora, norm, rope, sampling
from .attention import cudnn, mla
from .attention.backend import GpuAttention
from .fused_moe import mix
from .gemm.dispatch import HopperLinear
from .gemm.fp8 import Fp8Linear
from .gemm.hopper_tiling import FEW_ROWS, PADDED_ROWS, Matrix, widest_tiling
from .interface import ExpertWeights, Fp8Matrix, GemmWeights, LinearKernel, TorchLinear


class TritonKernels(GpuAttention):
    add_norm = staticmethod(norm.add_norm)
    silu_mul = staticmethod(activation.silu_mul)
    gelu_mul = staticmethod(activation.gelu_mul)
    rope_store = staticmethod(rope.rope_store)
    store_latent = staticmethod(mla.store_latent)
    sample = staticmethod(sampling.sample)
    divide_adapters = staticmethod(lora.divide_adapters)
    add_adapters = staticmethod(lora.add_adapters)
    _matrices: frozenset[Matrix] = frozenset()  # in 16 bits on Hopper

    def spans_to_warm_up(self, longest: int, context_length: int) -> list[tuple[int, int]]:
        """The starts and lengths of prompts that between them reach every kernel and every cuDNN plan."""
        lengths = []
        if self._tuned:  # a step of the warm-up has one stream too
            lengths = [*(rows - 1 for rows in (*PADDED_ROWS[1:], FEW_ROWS + 32)), *cudnn.OPENINGS[1:]]
            for matrix in sorted(self._matrices):
                blocks = range(2 * FEW_ROWS, longest + 2, FEW_ROWS)
                lengths += [rows - 1 for rows in blocks if widest_tiling(rows, matrix, self.num_sms)][:1]
        spans = [
            (0, length) for length in (2, *sorted({each for each in lengths if each < longest}), longest)
        ]
        for start in (2 * cudnn.PAST_BLOCK, cudnn.PAST_BLOCK):
            if self._for_cudnn(start, length := min(longest, context_length - start))[1]:
                return [*spans, (start, length)]
        return spans

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        general = TorchLinear(self, weight, bias)
        if not self._tuned:
            return general
        linear = HopperLinear(self, general, GemmWeights(weight, bias), weight.dtype)
        self._matrices |= {linear.matrix}
        return linear

    def fp8_linear(self, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        general = Fp8Linear(self, matrix, bias, dtype, self._tuned)
        if not (self._tuned and matrix.rounds_inputs and (len(matrix.scales) == 1 or matrix.group == 128)):
            return general
        weights = GemmWeights(matrix.values, bias, matrix.scales, matrix.input_scale)
        return HopperLinear(self, general, weights, dtype)

    def fused_moe(self, x: Tensor, logits: Tensor, experts: ExpertWeights, shared: Tensor | None) -> Tensor:
        return mix(x, logits, experts, shared, self._tuned)
