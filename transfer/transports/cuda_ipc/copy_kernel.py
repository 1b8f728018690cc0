"""Copies many ranges within one GPU in a single launch.

There the driver's copy waits for whichever product has the processors, once for each range. Beside a prompt's
steps on an H200, 128 scattered pages took 25 to 30 ms that way, and as long with the driver's batched copy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

ALIGNMENT_BYTES = 16
_BLOCK_WORDS = 8192
_MOST_PARTS = 1024  # of one range

_kernel: Callable[..., Any] = triton.jit


@_kernel
def _copy(ranges_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    entry = ranges_ptr + 3 * tl.program_id(0)
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.int32)), 16)
    words = tl.load(entry + 2) // 16 * 4
    for block in range(tl.program_id(1), tl.cdiv(words, BLOCK), tl.num_programs(1)):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + offsets, tl.load(source + offsets, offsets < words), offsets < words)


def copy_ranges(ranges: NDArray[np.int64], device: torch.device) -> None:
    """Queues them on the current stream. A row is a source's address, a target's and a size, all aligned."""
    parts = min(_MOST_PARTS, int(ranges[:, 2].max()) // (4 * _BLOCK_WORDS) + 1)
    _copy[len(ranges), parts](torch.from_numpy(ranges).to(device), _BLOCK_WORDS, num_warps=8)
