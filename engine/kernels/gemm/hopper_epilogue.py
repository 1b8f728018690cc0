"""The epilogue of the Hopper GEMM: the token scales, the bias, the activation and the store.

`hopper_consumer.py` calls it. An accumulator is [64 outputs, rows], so the store transposes it.
"""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from ..gluon_names import function
from .hopper_jobs import BLOCK_N, Sizes
from .hopper_tiling import STORE_BLOCK

_STORE_BLOCK = gl.constexpr(STORE_BLOCK)


class Epilogue(NamedTuple):
    """The kernel's arguments that only the epilogue needs."""

    out_ptr: gl.tensor
    bias_ptr: gl.tensor
    has_bias: gl.tensor
    linear: gl.tensor  # the coefficients of `_act_and_mul`
    cubic: gl.tensor


@function
def per_output(values: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Shapes one value for each output, [64], so that it broadcasts over `acc`."""
    return gl.convert_layout(values, gl.SliceLayout(1, acc.type.layout))[:, None]


@function
def _act_and_mul(acc: gl.tensor, linear: gl.tensor, cubic: gl.tensor) -> gl.tensor:
    """Maps a gated tile, [64, rows], to gate * up / (1 + 2 ** (linear * gate + cubic * gate ** 3))."""
    BLOCK_M: gl.constexpr = acc.shape[1]
    gate, up = gl.split(gl.permute(gl.reshape(acc, [BLOCK_N // 16, 2, 8, BLOCK_M]), (0, 2, 3, 1)))
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    exponent = gate * (cubic * gate * gate + linear)
    sigmoid = gl.inline_asm_elementwise(code, "=f,f", [exponent], gl.float32, True, 1)
    return gl.reshape(gate * sigmoid * up, [BLOCK_N // 2, BLOCK_M])


@function
def _store(acc: gl.tensor, out_ptr: gl.tensor, rows: gl.tensor, width: gl.tensor) -> None:
    """Stores [outputs, rows] transposed. It halves a large block, so that it needs little shared memory."""
    written: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[1]
    if written * BLOCK_M > _STORE_BLOCK:
        first, second = gl.split(gl.permute(gl.reshape(acc, [written, 2, BLOCK_M // 2]), (0, 2, 1)))
        _store(first, out_ptr, rows, width)
        _store(second, out_ptr + BLOCK_M // 2 * width, rows - BLOCK_M // 2, width)
    else:
        each: gl.constexpr = min(8, written * BLOCK_M // 128)
        across: gl.constexpr = written // each
        layout: gl.constexpr = gl.BlockedLayout([each, 1], [across, 32 // across], [1, 4], [0, 1])
        tokens = gl.arange(0, BLOCK_M, gl.SliceLayout(0, layout))[None, :]
        target = out_ptr + (tokens * width + gl.arange(0, written, gl.SliceLayout(1, layout))[:, None])
        gl.store(target, gl.convert_layout(acc, layout), tokens < rows)


@function
def write_piece(
    acc: gl.tensor,
    x_scales: gl.tensor | None,
    bias: gl.tensor,
    epilogue: Epilogue,
    sizes: Sizes,
    split: gl.tensor,
    row: gl.tensor,
    output: gl.tensor,
) -> None:
    """Finishes and stores the accumulator of one piece of rows, which starts at `row` and `output`."""
    dtype: gl.constexpr = epilogue.out_ptr.dtype.element_ty
    if x_scales is not None:
        acc *= gl.convert_layout(x_scales, gl.SliceLayout(0, acc.type.layout))[None, :]
    acc += per_output(bias.to(gl.float32), acc)
    target = epilogue.out_ptr + (split * sizes.rows + row).to(gl.int64) * sizes.width + output
    if sizes.gated != 0:
        activated = _act_and_mul(acc, epilogue.linear, epilogue.cubic)
        _store(activated.to(dtype), target, sizes.rows - row, sizes.width)
    else:
        _store(acc.to(dtype), target, sizes.rows - row, sizes.width)
