"""The GPU path: our Triton kernels, with cuBLAS and cuDNN where they measured faster."""

from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...common.errors import SetupError
from . import activation, attention, latent, lora, norm, rope, sampling
from .attention_work import Blocks, Tuning, cut_pieces, cut_tiles
from .experts import mix
from .few_rows import FewRowsProjection
from .fp8_product import Fp8Projection
from .interface import AttentionWork, Batch, Experts, Fp8Matrix, Ints, Linear, Projection, Sequences, Weights
from .launch import power_of_two

# cuDNN takes no pages, and spends 50 ms on each new length. So it gets only the opening of a long prompt,
# whose keys are all in this step, cut to one of these lengths. Our kernel does the rest.
_CUDNN_LENGTHS = np.array([0, *range(2048, 16_385, 1024)], np.int32)
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


class TritonKernels:
    """Tuned on Hopper in 16 bits. Everything else gets small blocks, which fit any shared memory."""

    add_norm = staticmethod(norm.add_norm)
    silu_mul = staticmethod(activation.silu_mul)
    gelu_mul = staticmethod(activation.gelu_mul)
    rope_store = staticmethod(rope.rope_store)
    store_latent = staticmethod(latent.store_latent)
    sample = staticmethod(sampling.sample)
    divide_adapters = staticmethod(lora.divide_adapters)
    add_adapters = staticmethod(lora.add_adapters)

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        heads: int,
        kv_heads: int,
        head: int,
        window: int | None = None,
    ) -> None:
        """`window` is the narrowest that `attend` will be given."""
        if head != power_of_two(head) or not 16 <= head <= 256:
            raise SetupError(
                f"on a GPU a head's size must be 16, 32, 64, 128 or 256, not {head}; use --device cpu"
            )
        self.processors = 4
        self._tuned = False
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.processors = properties.multi_processor_count
            self._tuned = properties.major == 9 and dtype.itemsize == 2
        group, target = heads // kv_heads, max(1, 4 * self.processors // kv_heads)
        if self._tuned and head == 256:  # the largest tile that fits the registers; not measured
            self.tuning = Tuning(Blocks(32, 4, 3), target, Blocks(32, 8, 3), max(128, power_of_two(group)))
        elif self._tuned:
            self.tuning = Tuning(
                Blocks(64, 4, 2, 128), target, Blocks(128, 8, 3), max(128, power_of_two(group))
            )
        else:
            self.tuning = Tuning(Blocks(32, 4, 2), target, Blocks(32, 4, 2), max(32, power_of_two(group)))
        self.tile_tokens = self.tuning.tile_rows // group
        self._heads, self._kv_heads, self._uses_cudnn = heads, kv_heads, self._tuned and head <= 128
        self._most_unpaged = window or int(_CUDNN_LENGTHS[-1])  # cuDNN is given no window

    @classmethod
    def for_latents(
        cls, device: torch.device, dtype: torch.dtype, heads: int, rank: int, rotary: int
    ) -> Self:
        """A group of heads that shares a program divides the work as a KV head does."""
        if any(
            size != power_of_two(size) or not 16 <= size <= most for size, most in ((rank, 512), (rotary, 64))
        ):
            raise SetupError(
                "on a GPU kv_lora_rank and qk_rope_head_dim must be powers of two from 16 up to 512 and 64, "
                f"not {rank} and {rotary}; use --device cpu"
            )
        group = min(heads, latent.HEADS_A_PROGRAM)
        groups = -(-heads // group)
        self = cls(device, dtype, groups * group, groups, rotary)
        blocks, rows = (
            ((Blocks(32, 4, 3), Blocks(32, 8, 2)), 64) if self._tuned else ((Blocks(16, 4, 2),) * 2, 16)
        )
        self.tuning = Tuning(blocks[0], max(1, 2 * self.processors // groups), blocks[1], rows)
        self.tile_tokens, self._uses_cudnn = rows // group, False
        return self

    def lengths_to_warm_up(self, longest: int) -> list[int]:
        """Prompt lengths that between them reach every kernel and every cuDNN plan."""
        lengths = [15, 31, 63, 127, *map(int, _CUDNN_LENGTHS[1:])] if self._tuned else []
        return [2, *(length for length in lengths if length < longest), longest]

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Linear:
        return partial(functional.linear, weight=weight, bias=bias)

    def projection(self, weight: Tensor, bias: Tensor | None) -> Projection:
        general = Projection(self, self.linear(weight, bias))
        if not self._tuned:
            return general
        return FewRowsProjection(self, general, Weights(weight, bias), weight.dtype)

    def fp8_projection(self, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Projection:
        general = Fp8Projection(self, matrix, bias, dtype, self._tuned)
        if not (self._tuned and matrix.rounds_inputs and (len(matrix.scales) == 1 or matrix.group == 128)):
            return general
        weights = Weights(matrix.values, bias, matrix.scales, matrix.input_scale)
        return FewRowsProjection(self, general, weights, dtype)

    def divide_attention(self, sequences: Sequences) -> AttentionWork:
        single = sequences.counts == 1
        if single.all():
            return AttentionWork(*cut_pieces(sequences, self.tuning), np.zeros((0, 4), np.int32))
        first_tokens, rows, starts, counts = spans = Sequences(*(column[~single] for column in sequences))
        opening = self._cudnn_tokens(spans)
        tiles = cut_tiles(
            Sequences(first_tokens + opening, rows, starts + opening, counts - opening), self.tile_tokens
        )
        return AttentionWork(
            *cut_pieces(Sequences(*(column[single] for column in sequences)), self.tuning), tiles
        )

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: Batch,
        kv_scales: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        out = qkv.new_empty(len(qkv), self._heads * qkv.shape[2])
        if len(qkv) >= _CUDNN_LENGTHS[1]:
            for first, count in zip(
                batch.sequences.first_tokens, self._cudnn_tokens(batch.sequences), strict=True
            ):
                if count == len(qkv):
                    return self._attend_unpaged(qkv)
                if count:
                    out[first : first + count] = self._attend_unpaged(qkv[first : first + count])
        attention.attend(qkv, kv, kv_scales, out, batch, self.tuning, window)
        return out

    def attend_latent(self, queries: Tensor, cache: Tensor, batch: Batch, rank: int, scale: float) -> Tensor:
        return latent.attend(queries, cache, batch, rank, scale, self.tuning)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        return mix(x, logits, experts, shared, self._tuned)

    def _cudnn_tokens(self, spans: Sequences) -> Ints:
        counts = np.minimum(spans.counts, self._most_unpaged)
        fitting = _CUDNN_LENGTHS[np.searchsorted(_CUDNN_LENGTHS, counts, "right") - 1]
        return np.where((spans.starts == 0) & self._uses_cudnn, fitting, 0)

    def _attend_unpaged(self, qkv: Tensor) -> Tensor:
        q, k, v = torch.split(qkv.transpose(0, 1)[None], [self._heads, self._kv_heads, self._kv_heads], 1)
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1).reshape(len(qkv), -1)
