"""The `Kernels` of a GPU: our Triton kernels, with cuBLAS wherever it measured faster."""

from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from . import activation, lora, norm, sampling, speculation
from .attention import widened_cache
from .attention.backend import TritonMhaBackend
from .attention.interface import AttentionBackends, MhaBackend, MhaHeadShape
from .delta_net.backend import TritonDeltaNetBackend
from .delta_net.interface import DeltaNetBackend, DeltaNetShape
from .gemm.dispatch import HopperLinear, hopper_supports, warmup_rows
from .gemm.scaled import ScaledLinear
from .interface import (
    AdapterWork,
    ExpertWeights,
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
from .packed import tiling as packed_tiling
from .packed.dispatch import PackedLinear
from .reference.arithmetic import TORCH_ARITHMETIC
from .selection import has_tuned_kernels, triton_is_tested
from .vision.attention import encoder_attention
from .vision.rope import rotate_halves

if triton_is_tested():
    from .attention import hopper_backend


class TritonKernels:
    """Implements `Kernels`. 16-bit models on Hopper get the tuned kernels; see `selection.py`."""

    is_batch_invariant = False
    add_norm = staticmethod(norm.add_norm)
    act_and_mul = staticmethod(activation.act_and_mul)
    sigmoid_mul = staticmethod(activation.sigmoid_mul)
    soft_cap = staticmethod(TORCH_ARITHMETIC.soft_cap)
    encoder_attention = staticmethod(encoder_attention)
    rotate_halves = staticmethod(rotate_halves)
    resolve_spans = staticmethod(speculation.resolve_spans)
    find_ngram = staticmethod(speculation.find_ngram)
    add_adapters = staticmethod(lora.add_adapters)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.num_sms = 4  # for Triton's interpreter, which runs on the CPU
        if device.type == "cuda":
            self.num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._tuned = has_tuned_kernels(device, dtype)
        self._hopper_linears: WeakSet[HopperLinear] = WeakSet()
        self._has_moe = self._has_packed_linears = False
        self.attention = AttentionBackends(self._create_mha)

    def _create_mha(self, spec: MhaHeadShape) -> MhaBackend:
        if self._tuned and triton_is_tested() and hopper_backend.supports(spec):
            return hopper_backend.HopperMhaBackend(self, spec)
        return TritonMhaBackend(self.num_sms, self._tuned, spec)

    def warmup_lengths(self, max_tokens: int) -> list[int]:
        """Returns prompt lengths of up to `max_tokens` that together reach every kernel."""
        # A warm-up step also has one decode token, so its prompt is one shorter than the GEMM.
        lengths = [rows - 1 for rows in warmup_rows(self._hopper_linears, max_tokens + 1)]
        if self._has_packed_linears:
            lengths += [rows - 1 for rows in packed_tiling.WARMUP_ROWS]
        if any(isinstance(spec, MhaHeadShape) and spec.has_fp8_cache for spec in self.attention.in_use):
            lengths.append(widened_cache.MIN_CHUNK_TOKENS)  # the longest prompt may outgrow that cache
        if self._has_moe:  # each tiling of an MoE kernel covers at least a doubling of the tokens
            lengths += [2**power - 1 for power in range(2, max_tokens.bit_length() + 1)]
        return [2, *sorted({n for n in lengths if n < max_tokens}), max_tokens]

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        fallback = TorchLinear(self, weight, bias)
        return self._hopper_linear(fallback, weight.dtype) if self._tuned else fallback

    def scaled_linear(self, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        fallback = ScaledLinear(self, matrix, bias, dtype, self._tuned)
        return self._hopper_linear(fallback, dtype) if self._tuned and hopper_supports(matrix) else fallback

    def _hopper_linear(self, fallback: TorchLinear | ScaledLinear, dtype: torch.dtype) -> LinearKernel:
        linear = HopperLinear(self, fallback, dtype)
        self._hopper_linears.add(linear)
        return linear

    def packed_linear(self, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        self._has_packed_linears = True
        return PackedLinear(self, matrix, bias, dtype, self._tuned)

    def small_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return TORCH_ARITHMETIC.linear(x, weight)

    def group_by_adapter(self, ids: Tensor, adapters: int) -> AdapterWork:
        return lora.group_by_adapter(ids, adapters)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return TORCH_ARITHMETIC.log_softmax(logits)

    def sample(
        self,
        logits: Tensor,
        draws: Tensor,
        last_sampled: Tensor,
        filtered: bool,
        raw: bool,
        is_draft: bool = False,
    ) -> Tensor:
        return sampling.sample(logits, draws, last_sampled, filtered, raw, self.is_batch_invariant, is_draft)

    def mla(self, shape: MlaHeadShape) -> MlaBackend:
        return self.attention.get(shape, partial(TritonMlaBackend, self, self._tuned))

    def sparse_mla(self, shape: MlaHeadShape) -> SparseMlaBackend:
        return self.attention.get(shape, partial(TritonSparseMlaBackend, self, self._tuned))

    def moe(self, spec: MoeSpec, experts: ExpertWeights) -> MoeKernel:
        self._has_moe = True
        return TritonMoe(self, spec, experts, self._tuned)

    def delta_net(self, shape: DeltaNetShape) -> DeltaNetBackend:
        create = partial(
            TritonDeltaNetBackend, self.num_sms, self._tuned, is_invariant=self.is_batch_invariant
        )
        return self.attention.get(shape, create)
