"""What all Triton kernels here have in common."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The kernels were tuned and tested with fused multiply-adds. Triton 3.9 warns unless that choice is explicit.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
# `without_wgmma` then only changes a value. Adding a variable is not safe while other threads read theirs.
os.environ["DISABLE_MMA_V3"] = "0"

# Kernels are launched as `name[grid](...)` and take any tensor as a pointer, which no type can express.
kernel: Callable[..., Any] = triton.jit
# Triton would otherwise compile anew when the argument `rows` is 1, or a multiple of 16.
kernel_for_any_rows: Callable[..., Any] = triton.jit(do_not_specialize=["rows"])
MOST_SPARE_ROWS = 256


@kernel
def let_next_start(OVERLAP: tl.constexpr) -> None:
    """From Hopper on, a kernel may start while those before it run.

    Until it has waited, it may read only weights and a step's tables, which none of them writes.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@kernel
def await_earlier(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@kernel
def await_if_first(OVERLAP: tl.constexpr) -> None:
    """For a program with nothing to do. One must wait, since the next kernel waits only for this one."""
    if tl.program_id(0) == 0:
        await_earlier(OVERLAP)


@kernel
def await_inputs(OVERLAP: tl.constexpr) -> None:
    let_next_start(OVERLAP)
    await_earlier(OVERLAP)


@functools.cache
def overlap(device: torch.device) -> dict[str, bool]:
    """The launch arguments that go with `await_inputs`."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@contextlib.contextmanager
def without_wgmma() -> Iterator[None]:
    """A kernel that is compiled in this block uses `mma.sync` for `tl.dot`. Triton has no option for that."""
    os.environ["DISABLE_MMA_V3"] = "1"
    try:
        yield
    finally:
        os.environ["DISABLE_MMA_V3"] = "0"


def new_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """For a product's input. Hopper's tiled copies slow down past a tensor's end, so spare rows follow."""
    return like.new_empty(rows + min(rows + 8, MOST_SPARE_ROWS), width, dtype=dtype)[:rows]


def with_spare_rows(x: Tensor) -> Tensor:
    """All of its memory from `x` on, whatever that holds."""
    items, width = x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset()), x.shape[1]
    return x.as_strided((items // width, width), (width, 1))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
