"""The GPU path: our Triton kernels, with cuBLAS for the products."""

import torch
from torch import Tensor
from torch.nn import functional

from ...common.errors import SetupError
from . import activation, attention, norm, rope, sampling
from .attention_work import Blocks, Tuning, cut_pieces, cut_tiles
from .interface import AttentionWork, Batch, Linear, Sequences
from .launch import power_of_two


def tuning_for(device: torch.device, dtype: torch.dtype, group: int, kv_heads: int, head: int) -> Tuning:
    """Measured on Hopper in 16 bits. Everything else gets small blocks, which fit any shared memory."""
    processors, hopper = 8, False
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        processors, hopper = properties.multi_processor_count, properties.major == 9
    target = max(1, 2 * processors // kv_heads)
    if hopper and dtype.itemsize == 2 and head <= 128:
        return Tuning(Blocks(64, 4, 3), target, Blocks(64, 8, 3), max(128, power_of_two(group)))
    return Tuning(Blocks(32, 4, 2), target, Blocks(32, 4, 2), max(32, power_of_two(group)))


class TritonKernels:
    add_norm = staticmethod(norm.add_norm)
    silu_mul = staticmethod(activation.silu_mul)
    rope_store = staticmethod(rope.rope_store)
    sample = staticmethod(sampling.sample)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head: int
    ) -> None:
        if head != power_of_two(head) or not 16 <= head <= 256:
            raise SetupError(
                f"on a GPU a head's size must be 16, 32, 64, 128 or 256, not {head}; use --device cpu"
            )
        self._group = heads // kv_heads
        self._width = heads * head
        self.tuning = tuning_for(device, dtype, self._group, kv_heads, head)

    @property
    def tile_tokens(self) -> int:
        return self.tuning.tile_rows // self._group

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Linear:
        return lambda x: functional.linear(x, weight, bias)

    def divide_attention(self, sequences: Sequences) -> AttentionWork:
        single = sequences.counts == 1
        decoding = Sequences(*(column[single] for column in sequences))
        spans = Sequences(*(column[~single] for column in sequences))
        return AttentionWork(*cut_pieces(decoding, self.tuning), cut_tiles(spans, self.tile_tokens))

    def attend(self, qkv: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        out = qkv.new_empty(len(qkv), self._width)
        attention.attend(qkv, kv, out, batch, self.tuning)
        return out
