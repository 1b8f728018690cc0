"""The reference back end for MLA, in plain PyTorch. `TorchKernels` creates it."""

import torch
from torch import Tensor

from ..attention.interface import ForwardBatch
from ..mla.interface import MlaBackend, MlaHeadShape, MlaRope
from .attention import attend_pages, rms_norm, rotate


class ReferenceMlaBackend(MlaBackend):
    """The `MlaBackend` of the CPU.

    It treats the latent cache as one KV head whose keys are also its values.
    """

    def __init__(self, spec: MlaHeadShape) -> None:
        self._rank, self._scale = spec.kv_lora_rank, spec.scale

    def rope_and_store(
        self, latent: Tensor, queries: Tensor, cache: Tensor, batch: ForwardBatch, rope: MlaRope
    ) -> None:
        rank, page_size, positions = self._rank, cache.shape[1], batch.positions
        stored = torch.cat((rms_norm(latent[:, :rank], rope.norm, rope.eps), latent[:, rank:]), 1)
        for rotary in (queries, stored[:, None, rank:]):
            rotate(rotary, rope.cos_sin, positions, rope.interleaved)
        cache[batch.page_table[batch.rows, positions // page_size], positions % page_size] = stored

    def attend(self, queries: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
        return attend_pages(queries, cache[:, None, None], batch, None, self._scale)[:, :, : self._rank]
