"""The reference back end for MLA, in plain PyTorch. `TorchKernels` creates it."""

from functools import partial

import torch
from torch import Tensor

from ..attention.interface import ForwardBatch
from ..interface import FP8
from ..mla.interface import MlaBackend, MlaHeadShape, MlaRope, MlaWeights
from .arithmetic import TORCH_ARITHMETIC
from .attention import attend_pages, rms_norm, rotate
from .scaled import to_fp8


class ReferenceMlaBackend(MlaBackend):
    """The `MlaBackend` of the CPU, which always attends on the latent.

    The key up-projection is applied to the queries, and the value up-projection to the result. In between,
    the cache is one KV head whose keys are also its values.
    """

    _math = TORCH_ARITHMETIC
    _attend_pages = staticmethod(attend_pages)

    def __init__(self, shape: MlaHeadShape) -> None:
        self._shape = shape

    def attend(
        self,
        queries: Tensor,
        latent: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        rope: MlaRope,
        weights: MlaWeights,
    ) -> Tensor:
        shape, heads, rank = self._shape, self._shape.num_heads, self._shape.kv_lora_rank
        self._store(latent, cache, batch, rope, weights.kv_scale)
        halves = torch.split(weights.kv_up, [heads * shape.nope_size, heads * shape.value_size])
        key_up, value_up = (half.view(heads, -1, rank) for half in halves)
        by_head = torch.unflatten(queries, 1, (heads, -1))
        q_nope, q_rope = torch.split(by_head, [shape.nope_size, shape.rope_size], 2)
        absorbed = torch.cat((self._linear_by_head(q_nope, key_up.mT), q_rope), 2)
        rotate(absorbed[:, :, rank:], rope.cos_sin, batch.cos_sin_rows, rope.interleaved)
        attended = self._attend_on_latent(absorbed, cache, batch, weights.kv_scale)
        return self._linear_by_head(attended[:, :, :rank], value_up).flatten(1)

    def _store(
        self, latent: Tensor, cache: Tensor, batch: ForwardBatch, rope: MlaRope, kv_scale: float
    ) -> None:
        rank, page_size, positions = self._shape.kv_lora_rank, cache.shape[1], batch.positions
        normed, key = rms_norm(latent[:, :rank], rope.norm, rope.eps, self._math), latent[:, rank:].clone()
        rotate(key[:, None], rope.cos_sin, batch.cos_sin_rows, rope.interleaved)
        if cache.dtype == FP8:
            normed = to_fp8(normed, torch.tensor(kv_scale))
            cache, normed, key = (tensor.view(torch.uint8) for tensor in (cache, normed, key))
        pages = batch.page_table[batch.rows, positions // page_size]
        cache[pages, positions % page_size] = torch.cat((normed, key), 1)

    def _attend_on_latent(
        self, queries: Tensor, cache: Tensor, batch: ForwardBatch, kv_scale: float
    ) -> Tensor:
        """Attends [tokens, heads, kv_lora_rank + rope size], and returns the same shape."""
        dequantise = partial(self._dequantised, kv_scale, queries.dtype) if cache.dtype == FP8 else None
        return self._attend_pages(queries, cache[:, None, None], batch, dequantise, self._shape.scale)

    def _dequantised(self, kv_scale: float, dtype: torch.dtype, entries: Tensor) -> Tensor:
        """Converts an FP8 cache's entries to [..., kv_lora_rank + rope size] in the model's `dtype`."""
        rank = self._shape.kv_lora_rank
        latents = (entries[..., :rank].view(FP8).float() * kv_scale).to(dtype)
        return torch.cat((latents, entries[..., rank:].view(dtype)), -1)

    def _linear_by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [tokens, heads, k] by [heads, n, k], which gives [tokens, heads, n]."""
        return self._math.linear(x.transpose(0, 1), matrices).transpose(0, 1)
