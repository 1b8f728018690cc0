"""The Gluon functions that bring a block of repacked weights through shared memory into registers.

The kernels in `hopper.py` and `hopper_unpack.py` call them. A `matrix` is the tuple of pointers to the codes,
the scales and any zero points, and `sizes` is (outputs, inputs, log2 of the group size). `buffers` has the
same members as `matrix`, each with several stages. One input of eight outputs takes `WORDS` int32s of codes.
"""

from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl

from ..gluon_names import async_load, constexpr_function, function
from . import repack
from .dequantise import dequantise, group_constants

_FRAGMENT_K = gl.constexpr(repack.FRAGMENT_K)


@constexpr_function
def copy_layout(columns: int, each: int, warps: int) -> Any:
    """Returns the layout in which each thread copies `each` consecutive columns of a 2-D tile."""
    across = min(32, columns // each)
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@constexpr_function
def _output_layout(block_n: int, warps: int) -> Any:
    """Returns the layout of [1, block_n] that gives each thread its own rows of the MMA's A operand."""

    def bases(start: int, stop: int) -> list[list[int]]:
        return [[0, 1 << bit] for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]

    registers, lanes = bases(8, 16) + bases(16 * warps, block_n), [[0, 0], [0, 0], *bases(1, 8)]
    return gl.DistributedLinearLayout(registers, lanes, bases(16, 16 * warps), [], [1, block_n])


@function
def weight_rows(
    index: gl.tensor, block: gl.tensor, n: gl.tensor, BLOCK_N: gl.constexpr, GATED: gl.constexpr
) -> gl.tensor:
    """Maps positions in a block of `BLOCK_N` to rows of the matrix. Past the last row, earlier rows repeat.

    If `GATED`, eight gate rows alternate with eight up rows, which puts both values of a pair in one thread.
    """
    if GATED:
        eights = gl.minimum(block * (BLOCK_N // 16) + index // 16, n // 16 - 1) + index // 8 % 2 * (n // 16)
    else:
        eights = gl.minimum(block * (BLOCK_N // 8) + index // 8, n // 8 - 1)
    return eights * 8 + index % 8


@function
def allocate_buffers(
    matrix: "tl.tuple",
    STAGES: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    GROUP: gl.constexpr,
    WORDS: gl.constexpr,
) -> "tl.tuple":
    """Returns the `buffers`. `GROUP` is the group size, or `BLOCK_K` if that is smaller."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    shape: gl.constexpr = [STAGES, BLOCK_K // GROUP, BLOCK_N]
    buffers: tl.tuple = (
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_N // 8, BLOCK_K * WORDS], layout),
    )
    for table in gl.static_range(1, len(matrix)):
        buffers += (gl.allocate_shared_memory(matrix[table].dtype.element_ty, shape, layout),)
    return buffers


@function
def weight_pointers(
    matrix: "tl.tuple",
    buffers: "tl.tuple",
    sizes: "tl.tuple",
    first_output: gl.tensor,
    block: gl.tensor,
    GATED: gl.constexpr,
    WORDS: gl.constexpr,
) -> "tl.tuple":
    """Returns the pointers to a block's first stage. In a stack, `first_output` is the expert's first row."""
    n, k, group_shift = sizes
    BLOCK_N: gl.constexpr = buffers[1].shape[2]
    code_layout: gl.constexpr = copy_layout(buffers[0].shape[2], 4, gl.num_warps())
    eights = gl.arange(0, BLOCK_N // 8, gl.SliceLayout(1, code_layout))
    eights = first_output // 8 + (weight_rows(eights * 8, block, n, BLOCK_N, GATED) // 8).to(gl.int64)
    words = gl.arange(0, buffers[0].shape[2], gl.SliceLayout(0, code_layout))
    row_words = gl.cdiv(k, _FRAGMENT_K) * _FRAGMENT_K * WORDS
    pointers: tl.tuple = (matrix[0] + eights[:, None] * row_words + words[None, :],)
    layout: gl.constexpr = copy_layout(BLOCK_N, 8, gl.num_warps())
    groups = gl.arange(0, buffers[1].shape[1], gl.SliceLayout(1, layout))
    outputs = weight_rows(gl.arange(0, BLOCK_N, gl.SliceLayout(0, layout)), block, n, BLOCK_N, GATED)
    outputs = gl.max_contiguous(gl.multiple_of(outputs, 8), 8)
    offsets = first_output * (((k - 1) >> group_shift) + 1) + groups[:, None] * n + outputs[None, :]
    for table in gl.static_range(1, len(matrix)):
        pointers += (matrix[table] + offsets,)
    return pointers


@function
def load_weights(
    pointers: "tl.tuple",
    buffers: "tl.tuple",
    sizes: "tl.tuple",
    stage: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    WORDS: gl.constexpr,
) -> None:
    """Starts to copy the weights from input `start` on into a stage. Past input `end`, it writes zeros."""
    n, _, group_shift = sizes
    GROUPS: gl.constexpr = pointers[1].shape[0]
    GROUP: gl.constexpr = pointers[0].shape[1] // WORDS // GROUPS
    words = gl.arange(0, pointers[0].shape[1], gl.SliceLayout(0, pointers[0].type.layout))[None, :]
    is_inside = words // (_FRAGMENT_K * WORDS) * _FRAGMENT_K < end - start
    async_load(buffers[0].index(stage), pointers[0] + start * WORDS, is_inside)
    has_group = (
        gl.arange(0, GROUPS, gl.SliceLayout(1, pointers[1].type.layout))[:, None] * GROUP < end - start
    )
    for table in gl.static_range(1, len(pointers)):
        async_load(buffers[table].index(stage), pointers[table] + (start >> group_shift) * n, has_group)


@function
def _read_group(
    buffers: "tl.tuple", stage: gl.tensor, INDEX: gl.constexpr, KIND: gl.constexpr, DTYPE: gl.constexpr
) -> "tl.tuple":
    """Returns the `group_constants` of one of a stage's groups."""
    BLOCK_N: gl.constexpr = buffers[1].shape[2]
    layout: gl.constexpr = _output_layout(BLOCK_N, gl.num_warps())
    tables: tl.tuple = ()
    for table in gl.static_range(1, len(buffers)):
        tables += (gl.reshape(buffers[table].index(stage).slice(INDEX, 1).load(layout), [BLOCK_N]),)
    return group_constants(tables, KIND, DTYPE)


@function
def _read_fragments(
    codes: gl.shared_memory_descriptor, INDEX: gl.constexpr, KIND: gl.constexpr
) -> "tl.tuple":
    """Returns the `words` for `dequantise` of the first 32 inputs of a fragment, and those of the last 32."""
    EACH: gl.constexpr = 4 if KIND == "int8" else 2
    BLOCK_N: gl.constexpr = codes.shape[0] * 8
    layout: gl.constexpr = gl.BlockedLayout([2, EACH], [1, 32], [gl.num_warps(), 1], [1, 0])
    words = codes.slice(INDEX * 32 * EACH, 32 * EACH, 1).load(layout)
    if KIND == "int8":
        first, second = gl.split(gl.permute(gl.reshape(words, [BLOCK_N, 4, 2, 2]), (0, 1, 3, 2)))
        runs = gl.split(first), gl.split(second)
    else:
        first, second = gl.split(gl.reshape(words, [BLOCK_N, 4, 2]))
        runs = (first,), (second,)
    return runs


@function
def read_weights(
    buffers: "tl.tuple",
    stage: gl.tensor,
    held: "tl.tuple",
    START: gl.constexpr,
    WIDTH: gl.constexpr,
    KIND: gl.constexpr,
    DTYPE: gl.constexpr,
) -> "tl.tuple":
    """Dequantises `WIDTH` inputs of a stage, which is 32 or 64, and returns [BLOCK_N, WIDTH] and `held`.

    Calls must go through a stage in order. `held` passes the current fragment and group from one call to the
    next, and is empty at first.
    """
    GROUP: gl.constexpr = buffers[0].shape[2] // (2 if KIND == "int8" else 1) // buffers[1].shape[1]
    if WIDTH == 64:
        left, between = read_weights(buffers, stage, held, START, 32, KIND, DTYPE)
        right, after = read_weights(buffers, stage, between, START + 32, 32, KIND, DTYPE)
        result = gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), [left.shape[0], 64]), after
    else:
        runs = held[0] if START % 64 else _read_fragments(buffers[0].index(stage), START // 64, KIND)
        first = held[1] if START % GROUP else _read_group(buffers, stage, START // GROUP, KIND, DTYPE)
        last = _read_group(buffers, stage, START // GROUP + 1, KIND, DTYPE) if GROUP == 16 else first
        weights = dequantise(runs[START // 32 % 2], (first, last), len(buffers) > 2, KIND, DTYPE)
        result = weights, (runs, first)
    return result
