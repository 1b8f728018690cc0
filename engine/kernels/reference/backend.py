"""The `Kernels` of the CPU, in plain PyTorch. The Triton kernels are tested against them.

Sampling follows the definition in `sampling/seeding.py`. Attention, FP8 and MoE have their own modules.
"""

from itertools import pairwise

import torch
from torch import Tensor

from ...sampling import seeding as columns
from ..attention.interface import AttentionBackends
from ..delta_net.interface import DeltaNetBackend, DeltaNetShape
from ..gemm.cpu import cpu_linear
from ..interface import (
    Activation,
    AdapterStack,
    AdapterWork,
    ExpertWeights,
    LinearKernel,
    MoeKernel,
    MoeSpec,
    Norm,
    PackedMatrix,
    ScaledMatrix,
)
from ..mla.interface import MlaBackend, MlaHeadShape, SparseMlaBackend
from .arithmetic import TORCH_ARITHMETIC, Arithmetic
from .attention import ReferenceMhaBackend, rms_norm
from .delta_net import ReferenceDeltaNetBackend
from .mla import ReferenceMlaBackend
from .moe import ReferenceMoe
from .packed import unpacked
from .scaled import EmulatedScaledLinear
from .sparse_mla import ReferenceSparseMlaBackend
from .speculation import find_ngram, resolve_spans
from .vision import encoder_attention, rotate_halves

_ROWS_PER_CHUNK = 16  # bounds sampling's scratch memory, which is several times the size of the logits
_LOW_32 = 0xFFFFFFFF


def sample(
    logits: Tensor,
    draws: Tensor,
    last_sampled: Tensor,
    filtered: bool,
    raw: bool,
    math: Arithmetic = TORCH_ARITHMETIC,
) -> Tensor:
    """Implements `Kernels.sample` with the Gumbel-max trick."""
    highest = logits.amax(-1)  # torch's maximum is NaN if any value is, and is quicker to find
    is_finite = highest.isfinite() & logits.amin(-1).isfinite()
    if highest.isnan().any():
        logits = logits.masked_fill(logits.isnan(), -torch.inf)
    logits_rows = draws[:, columns.LOGITS_ROW]
    tokens, is_finite = logits.argmax(-1)[logits_rows], is_finite[logits_rows]
    temperatures = draws.view(torch.float32)[:, columns.TEMPERATURE]
    if temperatures.any():
        for rows in torch.split(temperatures.nonzero()[:, 0], _ROWS_PER_CHUNK):
            scores = logits[logits_rows[rows]].float()
            scores = (scores - scores.amax(-1, keepdim=True)) / temperatures[rows, None]
            if filtered:
                scores.masked_fill_(scores < _filter_threshold(scores, draws[rows], math), -torch.inf)
            tokens[rows] = (scores + _gumbel(draws[rows], scores.shape[1], math)).argmax(-1)
    last_sampled[draws[:, columns.ROW]] = tokens.int()
    return (tokens.masked_fill(~is_finite, columns.NO_TOKEN) if raw else tokens).int()


def _filter_threshold(scores: Tensor, draws: Tensor, math: Arithmetic) -> Tensor:
    """Returns each row's lowest score that passes top-k, top-p and min-p. A row's best score must be 0."""
    vocab_size = scores.shape[1]
    top_k = draws[:, columns.TOP_K, None].long()
    top_p, min_p = (draws.view(torch.float32)[:, column, None] for column in (columns.TOP_P, columns.MIN_P))
    ranked = scores.sort(descending=True).values
    threshold = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size) - 1)
    mass = (math.exp(ranked) * (ranked >= threshold)).double().cumsum(-1)
    edge = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=vocab_size - 1)
    threshold = torch.where(top_p < 1, ranked.gather(1, edge), threshold)
    return torch.maximum(threshold, math.log(min_p))


def _hash(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * columns.MIX_A) & _LOW_32
    x = ((x ^ (x >> 15)) * columns.MIX_B) & _LOW_32
    return x ^ (x >> 15)


def _gumbel(draws: Tensor, vocab_size: int, math: Arithmetic) -> Tensor:
    """Returns Gumbel noise, [rows, vocabulary], from a hash of each row's key and each token's id."""
    low, high = (draws[:, column, None].long() & _LOW_32 for column in (columns.KEY_LOW, columns.KEY_HIGH))
    bits = _hash(_hash(torch.arange(vocab_size, device=draws.device) ^ low) ^ high)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -math.log(-math.log1p(-uniform))


def group_by_adapter(ids: Tensor, adapters: int) -> AdapterWork:
    """Makes one tile, as wide as the step, for each adapter that is in use."""
    used, tokens = torch.unique(ids[ids >= 0]), torch.arange(len(ids)).to(ids)
    return AdapterWork(used, torch.where(ids == used[:, None], tokens, -1))


def add_adapters(
    out: Tensor, x: Tensor, stack: AdapterStack, work: AdapterWork, math: Arithmetic = TORCH_ARITHMETIC
) -> Tensor:
    for adapter, tile in zip(work.adapters.tolist(), work.tokens, strict=True):
        tokens = tile[tile >= 0]
        shrunk = math.linear(x.index_select(0, tokens), stack.down[adapter])
        parts = zip(shrunk, pairwise(stack.bounds), strict=True)
        out.index_add_(
            0, tokens, torch.cat([math.linear(h, stack.up[adapter, a:b]) for h, (a, b) in parts], 1)
        )
    return out


class TorchKernels:
    """Implements `Kernels` in plain PyTorch."""

    is_batch_invariant = False
    math = TORCH_ARITHMETIC
    encoder_attention = staticmethod(encoder_attention)
    rotate_halves = staticmethod(rotate_halves)
    resolve_spans = staticmethod(resolve_spans)
    find_ngram = staticmethod(find_ngram)
    group_by_adapter = staticmethod(group_by_adapter)

    def __init__(self) -> None:
        self.num_sms = 1
        self.attention = AttentionBackends(
            lambda spec: ReferenceMhaBackend(spec.softcap, spec.is_gated, spec.is_bidirectional)
        )

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        return cpu_linear(self, weight, bias, shared)

    def scaled_linear(self, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        return EmulatedScaledLinear(self, matrix, bias, dtype)

    def packed_linear(self, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        kernel = self.linear(unpacked(matrix).to(dtype), bias)
        kernel.is_repacked = True
        return kernel

    def small_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.math.linear(x, weight)

    def mla(self, shape: MlaHeadShape) -> MlaBackend:
        return self.attention.get(shape, ReferenceMlaBackend)

    def sparse_mla(self, shape: MlaHeadShape) -> SparseMlaBackend:
        return self.attention.get(shape, ReferenceSparseMlaBackend)

    def moe(self, spec: MoeSpec, experts: ExpertWeights) -> MoeKernel:
        return ReferenceMoe(self, spec, experts, self.math)

    def delta_net(self, shape: DeltaNetShape) -> DeltaNetBackend:
        return self.attention.get(shape, lambda shape: ReferenceDeltaNetBackend(shape, self.math))

    def add_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        if x is not None:
            residual += x if x.dim() == 2 else x.sum(0)
        return rms_norm(residual, *norm, self.math)

    def act_and_mul(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return (self.math.gelu(gate) if activation == "gelu" else self.math.silu(gate)).mul_(up)

    def sigmoid_mul(self, x: Tensor, gate: Tensor) -> Tensor:
        return x.mul_(self.math.sigmoid(gate).flatten(1))

    def add_adapters(self, out: Tensor, x: Tensor, stack: AdapterStack, work: AdapterWork) -> Tensor:
        return add_adapters(out, x, stack, work, self.math)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return self.math.soft_cap(logits, cap)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return self.math.log_softmax(logits)

    def sample(
        self,
        logits: Tensor,
        draws: Tensor,
        last_sampled: Tensor,
        filtered: bool,
        raw: bool,
        is_draft: bool = False,
    ) -> Tensor:
        return sample(logits, draws, last_sampled, filtered, raw, self.math)
