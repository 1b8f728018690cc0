"""A matrix product for a few rows, which is bound by reading the weights.

cuBLAS reads them as fast. What it cannot do is start early: this kernel pulls its first weights into the
L2 cache while the small kernels before it still run, so the memory bus does not idle between products.
"""

import functools
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .launch import kernel, kernel_for_any_rows, overlap, power_of_two

PREFETCH_BYTES = 8 * 2**20  # of one product; more evicts what it fetched before it is used


class Tiling(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetch_bytes: int  # for each program


@functools.cache
def tiling_for(rows: int, n: int, k: int) -> Tiling | None:
    """What measured best in whole decode steps on an H100, or None where cuBLAS did."""
    if rows <= 16:
        blocks = (16, 256, 2, 6) if n <= 4096 else (16, 512, 2, 3) if n < 16_384 else (64, 256, 4, 3)
    elif rows <= 64 and n >= 4096:
        blocks = (64, 128, 4, 6)
    else:
        return None
    outputs, inputs, _, _ = blocks
    if n % outputs or k % inputs or n > 65_536:  # an output head has no small kernels before it
        return None
    return Tiling(*blocks, prefetch_bytes=power_of_two(PREFETCH_BYTES * outputs // n))


@kernel
def prefetch(first_row_ptr: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """The first columns of some rows, in one request for each of 128 threads."""
    parts: tl.constexpr = 128 // ROWS
    threads = tl.arange(0, 128)
    pointers = first_row_ptr + threads // parts * K + threads % parts * (COLUMNS // parts)
    item_bytes: tl.constexpr = first_row_ptr.dtype.element_ty.primitive_bitwidth // 8
    sizes = tl.full((128,), item_bytes * COLUMNS // parts, tl.int32)
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [pointers, sizes], tl.int32, is_pure=False, pack=1)


@kernel_for_any_rows
def _product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * OUTPUTS
    if OVERLAP:
        if PREFETCH > 0:
            prefetch(weight_ptr + first * K, K, OUTPUTS, PREFETCH)
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()  # not sooner, or the next product's weights would evict ours
    tokens, outputs, inputs = tl.arange(0, ROWS), tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
    real = (tokens < rows)[None, :]
    weights = weight_ptr + first * K + outputs[:, None] * K + inputs[None, :]
    xs = x_ptr + tokens[None, :] * K + inputs[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, K, INPUTS):
        x = tl.load(xs + start, real, other=0.0)
        total = tl.dot(tl.load(weights + start), x, total, input_precision="ieee")
    if bias_ptr is not None:
        total += tl.load(bias_ptr + first + outputs)[:, None]
    tl.store(out_ptr + tokens[None, :] * N + first + outputs[:, None], total, real)


def few_rows_linear(x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """Contiguous [rows, k] by [n, k] to [rows, n]. The tiling must divide n and k."""
    (rows, k), n = x.shape, weight.shape[0]
    out = x.new_empty(rows, n)
    columns = min(k, tiling.prefetch_bytes // (2 * tiling.outputs))
    _product[(n // tiling.outputs,)](
        *(
            x,
            weight,
            bias,
            out,
            rows,
            n,
            k,
            max(16, power_of_two(rows)),
            tiling.outputs,
            tiling.inputs,
            columns,
        ),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlap(x.device),
    )
    return out
