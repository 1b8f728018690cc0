"""A Triton kernel that copies many byte ranges within one GPU in a single launch.

The cuda-ipc transport uses it when both workers share a GPU. There, the driver's copy of each range waits for
the GEMM that occupies the SMs. During prefill on an H200, 128 scattered pages took 25 to 30 ms that way, and
as long with the driver's batched copy.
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
_MAX_PROGRAMS_PER_RANGE = 1024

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
    """Launches the copy on the current stream.

    `ranges` is [num_ranges, 3]. Each row holds a source address, a target address and a size in bytes, all
    multiples of `ALIGNMENT_BYTES`.
    """
    num_programs = min(_MAX_PROGRAMS_PER_RANGE, int(ranges[:, 2].max()) // (4 * _BLOCK_WORDS) + 1)
    _copy[len(ranges), num_programs](torch.from_numpy(ranges).to(device), _BLOCK_WORDS, num_warps=8)
