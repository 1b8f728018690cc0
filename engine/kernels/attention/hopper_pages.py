"""Gluon helpers that find keys in the paged KV cache, for `hopper_decode.py` and `hopper_prefill.py`.

Both kernels read a block of keys as [runs, 16, features]. A run is 16 consecutive keys, so with pages of 16
tokens or more it needs one look-up in the page table.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from ..gluon_names import function

RUN = gl.constexpr(16)


@function
def indices(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns the numbers below `SIZE` along one axis of a three-dimensional tensor."""
    if AXIS == 0:
        numbers = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        numbers = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        numbers = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return numbers


@function
def page_numbers(
    pages_ptr: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    RUNS: gl.constexpr,
    SHAPE: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """Looks up the pages of the block that starts at position `first`. It reads no entry from `end` on."""
    positions = first + indices(RUNS, 0, LAYOUT) * RUN
    if SHAPE.page_size < RUN:
        positions += indices(RUN, 1, LAYOUT)
    return gl.load(pages_ptr + positions // SHAPE.page_size, positions < end, other=0)


@function
def block_pointers(
    head_ptr: gl.tensor,
    pages: gl.tensor,
    first: gl.tensor,
    oldest: gl.tensor,
    end: gl.tensor,
    SHAPE: gl.constexpr,
) -> "tl.tuple":
    """Returns pointers to a block's keys, pointers to its values, and their mask.

    The mask leaves out the positions before `oldest` and from `end` on. Those may hold NaN, which a weight of
    zero would not cancel.
    """
    layout: gl.constexpr = pages.type.layout
    firsts, within = first + indices(pages.shape[0], 0, layout) * RUN, indices(RUN, 1, layout)
    features = indices(SHAPE.padded_size, 2, layout)
    mask = within < end - firsts
    if SHAPE.window is not None:
        mask &= within >= oldest - firsts
    if SHAPE.head_size < SHAPE.padded_size:
        mask &= features < SHAPE.head_size
    keys = head_ptr + pages.to(gl.int64) * SHAPE.page_stride
    if SHAPE.page_size > RUN:
        keys += firsts % SHAPE.page_size * SHAPE.head_size
    keys += within % SHAPE.page_size * SHAPE.head_size + features
    return keys, keys + SHAPE.page_size * SHAPE.head_size, mask
