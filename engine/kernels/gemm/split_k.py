"""Adds up a GEMM's split-K partial sums, where no `add_norm` follows that would do it.

`dispatch.py` and `packed/dispatch.py` call it.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..activation import gated
from ..interface import Activation
from ..launch import pdl_launch_and_wait, pdl_options

MAX_SPLITS = 8
_MAX_SPLITS, _BLOCK = tl.constexpr(MAX_SPLITS), 1024
_kernel: Callable[..., Any] = triton.jit(do_not_specialize=["rows", "splits"])


@_kernel
def _sum_splits(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    splits: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums `partials`, [splits, rows, n], into `out`, [rows, WIDTH]. An `ACTIVATION` halves n."""
    n: tl.constexpr = WIDTH if ACTIVATION is None else 2 * WIDTH
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    pdl_launch_and_wait(PDL)
    for split in tl.static_range(_MAX_SPLITS):
        partials = partials_ptr + (split * rows + token) * n + columns
        mask = columns < tl.where(split < splits, WIDTH, 0)
        total += tl.load(partials, mask, other=0.0)
        if ACTIVATION is not None:
            up += tl.load(partials + WIDTH, mask, other=0.0)
    if ACTIVATION is not None:
        total = gated(total, up, ACTIVATION)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)


def sum_splits(partials: Tensor, activation: Activation | None = None) -> Tensor:
    """Maps [splits, rows, n] to [rows, n], or with a gated `activation` to [rows, n / 2].

    There may be up to `MAX_SPLITS` splits.
    """
    splits, rows, n = partials.shape
    if splits == 1 and not activation:
        return partials[0]
    width = n // 2 if activation else n
    out = partials.new_empty(rows, width)
    _sum_splits[(rows, -(-width // _BLOCK))](
        partials, out, rows, splits, width, activation, _BLOCK, **pdl_options(out.device)
    )
    return out
