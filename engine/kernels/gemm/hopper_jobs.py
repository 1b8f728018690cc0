"""The jobs and the pipeline that the warpgroups of the Hopper GEMM share. `hopper.py` describes the kernel.

Gluon takes these named tuples as arguments, and their members are scalars or shared memory in the kernel.
"""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from ..gluon_names import function
from . import hopper_tiling

BLOCK_N = gl.constexpr(hopper_tiling.BLOCK_N)
MAX_TILES = gl.constexpr(hopper_tiling.MAX_TILES)
_GROUP_M = gl.constexpr(8)  # row blocks that use the same weights in turn, while those are in L2


class Sizes(NamedTuple):
    """The GEMM's shape, and its division into jobs."""

    rows: gl.tensor
    width: gl.tensor  # of the output
    gated: gl.tensor  # 1 if the weights have a gate row and an up row for each output, and otherwise 0
    tiles: gl.tensor  # which are divided evenly among the `tile_groups`
    tile_groups: gl.tensor
    steps: gl.tensor  # which are divided evenly among the `splits`
    splits: gl.tensor


class Job(NamedTuple):
    """Some adjacent tiles, for one block of rows and one split of K."""

    begin: gl.tensor  # the first step
    end: gl.tensor
    row: gl.tensor  # the block's first
    first_tile: gl.tensor
    tiles: gl.tensor  # 0 past the last job
    split: gl.tensor


class Pipeline(NamedTuple):
    """The ring of stages in shared memory."""

    weights: gl.shared_memory_descriptor  # has `stage_tiles` buffers for each stage
    inputs: Any  # for each piece of the block of rows, [stages, rows, columns of a step]
    full: gl.shared_memory_descriptor  # each stage's barrier for the end of its loads
    empty: gl.shared_memory_descriptor  # and its barrier for the end of its WGMMAs
    stages: gl.tensor
    stage_tiles: gl.tensor


class Sources(NamedTuple):
    """The TMA descriptors from which the pipeline is filled."""

    weights: Any
    inputs: Any  # one for each piece of the block of rows


@function
def job_at(index: gl.tensor, sizes: Sizes, BLOCK_M: gl.constexpr) -> Job:
    """Returns the job with this number. A program runs every `num_programs`-th job, from its own ID on."""
    groups, row_blocks = sizes.tile_groups, gl.cdiv(sizes.rows, BLOCK_M)
    split, index = index // (row_blocks * groups), index % (row_blocks * groups)
    band = index // (_GROUP_M * groups) * _GROUP_M
    within, size = index - band * groups, gl.minimum(row_blocks - band, _GROUP_M)
    group, each, spare = within // size, sizes.tiles // groups, sizes.tiles % groups
    first_tile, tiles = group * each + gl.minimum(group, spare), each + (group < spare).to(gl.int32)
    row = (band + within % size) * BLOCK_M
    begin, end = split * sizes.steps // sizes.splits, (split + 1) * sizes.steps // sizes.splits
    return Job(begin, end, row, first_tile, gl.where(split < sizes.splits, tiles, 0), split)


@function
def count_jobs(sizes: Sizes, BLOCK_M: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes.rows, BLOCK_M) * sizes.tile_groups * sizes.splits


@function
def first_output(tile: gl.tensor, sizes: Sizes) -> gl.tensor:
    """Returns the first output column of a tile. A ragged last tile overlaps the one before it."""
    tile_width = gl.where(sizes.gated != 0, BLOCK_N // 2, BLOCK_N)
    return gl.minimum(tile * tile_width, sizes.width - tile_width)


@function
def next_stage(pipe: Pipeline, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the following stage, and the phase of its barriers."""
    wraps = stage + 1 == pipe.stages
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
