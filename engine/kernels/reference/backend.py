"""Every kernel in plain torch. This is the CPU path, and what the Triton kernels are tested against."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..gemm.cpu import cpu_linear
from ..interface import AttentionWork, Batch, Fp8Matrix, LatentRope, Linear, Norm, Projection, Rope, Sequences
from .attention import GatherAttention
from .fp8 import EmulatedProjection, to_fp8
from .twin_experts import mix
from .twin_lora import add_adapters, divide_adapters
from .twin_sampling import sample


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _rotate(x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False) -> None:
    """[tokens, heads, features], in place."""
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


class TorchKernels:
    mix_experts = staticmethod(mix)
    divide_adapters = staticmethod(divide_adapters)
    add_adapters = staticmethod(add_adapters)

    def __init__(self) -> None:
        self.processors = 1
        self._attention = GatherAttention()

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Linear:
        return cpu_linear(weight, bias, shared)

    def projection(self, weight: Tensor, bias: Tensor | None) -> Projection:
        return Projection(self, self.linear(weight, bias))

    def fp8_projection(self, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Projection:
        return EmulatedProjection(self, matrix, bias, dtype)

    def add_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        if x is not None:
            residual += x if x.dim() == 2 else x.sum(0)
        return _rms_norm(residual, *norm)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.gelu(gate, approximate="tanh").mul_(up)

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rope: Rope, kv_scales: Tensor | None = None
    ) -> None:
        _, kv_heads, _, page_size, _ = kv.shape
        queries_keys = qkv[:, :-kv_heads]
        if rope.query_norm is not None and rope.key_norm is not None:
            queries, keys = queries_keys[:, :-kv_heads], queries_keys[:, -kv_heads:]
            queries.copy_(_rms_norm(queries, rope.query_norm, rope.eps))
            keys.copy_(_rms_norm(keys, rope.key_norm, rope.eps))
        _rotate(queries_keys, rope.cos_sin, batch.positions)
        pages = batch.page_table[batch.rows, batch.positions // page_size]
        keys_values = torch.unflatten(qkv[:, -2 * kv_heads :], 1, (2, kv_heads)).transpose(1, 2)
        if kv_scales is not None:
            rounded = to_fp8(keys_values, scales := kv_scales.T[:, :, None])
            keys_values.copy_(rounded.float() * scales)
            kv, keys_values = kv.view(torch.uint8), rounded.view(torch.uint8)
        kv[pages, :, :, batch.positions % page_size] = keys_values

    def divide_attention(self, sequences: Sequences) -> AttentionWork:
        """The twin reads the sequences themselves."""
        return AttentionWork(*(np.zeros((0, columns), np.int32) for columns in (5, 3, 5)))

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: Batch,
        kv_scales: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        return self._attention.attend(
            qkv[:, : -2 * kv.shape[1]], kv, batch, kv_scales, window=window
        ).flatten(1)

    def store_latent(
        self, latent: Tensor, queries: Tensor, cache: Tensor, batch: Batch, rope: LatentRope
    ) -> None:
        rank, page_size = len(rope.norm), cache.shape[1]
        stored = torch.cat((_rms_norm(latent[:, :rank], rope.norm, rope.eps), latent[:, rank:]), 1)
        for rotary in (queries, stored[:, None, rank:]):
            _rotate(rotary, rope.cos_sin, batch.positions, rope.interleaved)
        cache[batch.page_table[batch.rows, batch.positions // page_size], batch.positions % page_size] = (
            stored
        )

    def attend_latent(self, queries: Tensor, cache: Tensor, batch: Batch, rank: int, scale: float) -> Tensor:
        return self._attention.attend(queries, cache[:, None, None], batch, None, scale)[:, :, :rank]

    def sample(
        self, logits: Tensor, draws: Tensor, last_sampled: Tensor, filtered: bool, raw: bool
    ) -> Tensor:
        return sample(logits, draws, last_sampled, filtered, raw)
