"""What all the Triton kernels share: decorators, programmatic dependent launch (PDL) and output buffers.

From Hopper on, PDL lets a kernel start while the kernels before it still run. Until it has called `pdl_wait`,
it may read only weights, the step's input tables, and the KV or state that earlier steps have written. On
older GPUs the `PDL` argument is false, and the helpers do nothing.

The name of every launched kernel starts with an underscore and a lower-case letter. `make sanitize` tells our
kernels from the libraries' by that.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# The kernels were tuned and tested with fused multiply-adds. Triton 3.9 warns unless that choice is explicit.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
# Set now, so that `without_wgmma` only changes a value: adding a variable is unsafe while other threads run.
os.environ["DISABLE_MMA_V3"] = "0"

# Kernels are launched as `name[grid](...)` and take any tensor as a pointer, which no type can express.
kernel: Callable[..., Any] = triton.jit
# Triton would otherwise compile anew when the argument `rows` is 1, or a multiple of 16.
kernel_for_any_rows: Callable[..., Any] = triton.jit(do_not_specialize=["rows"])
MAX_SPARE_ROWS = 256  # see `new_rows`
MIN_BLOCK_K = 32  # the K of one 8-bit tensor-core instruction


class Tiling(NamedTuple):
    """The launch parameters of a plain Triton GEMM, [M, K] by [N, K]."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


@kernel
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Allows the next kernel in the stream to start."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@kernel
def pdl_wait(PDL: tl.constexpr) -> None:
    """Waits until the previous kernel has finished and its writes are visible."""
    if PDL:
        tl.extra.cuda.gdc_wait()


@kernel
def pdl_wait_if_first(PDL: tl.constexpr) -> None:
    """Makes only the first program wait for the previous kernel. Programs that have no work call it.

    At least one program must wait, because the next kernel waits only for this kernel and not for earlier
    ones.
    """
    if tl.program_id(0) == 0:
        pdl_wait(PDL)


@kernel
def pdl_launch_and_wait(PDL: tl.constexpr) -> None:
    """Allows the next kernel to start, and then waits for the previous one."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)


@functools.cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """Returns the launch arguments that turn PDL on if the device supports it."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


@contextlib.contextmanager
def without_wgmma() -> Iterator[None]:
    """Makes kernels that are compiled inside the `with` statement use `mma.sync` for `tl.dot`.

    It sets an environment variable, because Triton has no launch option for that.
    """
    os.environ["DISABLE_MMA_V3"] = "1"
    try:
        yield
    finally:
        os.environ["DISABLE_MMA_V3"] = "0"


def new_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a GEMM's input, [rows, width], with uninitialised spare rows after it.

    A TMA load that passes the end of its tensor is slow, so the GEMM's last block of rows reads the spare
    rows instead (see `with_spare_rows`). It stores no results for them.
    """
    return like.new_empty(rows + min(rows + 16, MAX_SPARE_ROWS), width, dtype=dtype)[:rows]


def with_spare_rows(x: Tensor) -> Tensor:
    """Returns a view of `x` that extends to the end of its storage, whatever the extra rows hold."""
    items, width = x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset()), x.shape[1]
    return x.as_strided((items // width, width), (width, 1))


def power_of_two(at_least: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (at_least - 1).bit_length()
