"""Chooses the tiling of the GEMM in `hopper.py`, by a cost model. `dispatch.py` calls it.

The model estimates clock cycles, and was checked against CUDA graphs of whole layers on an H200. "Rows" are
the GEMM's M, which is the number of tokens. `hopper.py` defines jobs, lines, steps and pieces.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

BLOCK_N = 64  # the outputs of a tile, which is the height of one WGMMA instruction
SWIZZLE_BYTES = 128  # the bytes of a line, which is the width of shared memory's swizzle
STORE_BLOCK = 4096  # the most results that a warpgroup transposes and stores at once
MAX_TILES = 3  # of a job; each has a consumer warpgroup, and they share the job's inputs
FEW_ROWS = 512  # up to here the GEMM takes every batch, and may split K

# The rows of a job. Each size is a power of two or the sum of two, and is a compiled variant of the GEMM.
_BLOCK_ROWS = (16, 32, 64, 96, 128, 160, 192, 256)
_LARGEST_BLOCK = _BLOCK_ROWS[-1]
_SPLITS = (1, 2, 3, 4, 6, 8)  # each is a compiled variant of the norm that adds the partial sums
_MIN_SPLIT_LINES = 6  # shorter K splits would only take SMs from the next GEMM
_MAX_PARTIAL_ROWS = 1024  # the splits times the rows, which bounds the memory of the partial sums

_SHARED_BYTES = 219_700  # of an SM, apart from the barriers and the consumers' space for transposing results
# These count the registers of one thread.
_PRODUCER_REGISTERS = 32
_OTHER_REGISTERS = 48  # of a consumer, apart from WGMMA's operands
_WIDENED_REGISTERS = 32  # hold a line of W8A16 weights in 16 bits
_MAX_REGISTERS = 168  # of three warpgroups that have the SM to themselves

_BUS_BYTES = 2400  # HBM bandwidth, in bytes a cycle
_LINE_CYCLES = 2.5  # to move one line into an SM
_PIECE_CYCLES = 32  # what a line's WGMMAs take beyond their arithmetic, for each piece of a block of rows
_JOB_CYCLES = 500  # to start a job and to store its results
_SUMS_PER_CYCLE = 200  # the split-K partial sums that the following kernel adds up in a cycle
_LAUNCH_CYCLES = 3000  # of a kernel that only adds the partial sums
_SMALL_BLOCK_FACTOR = 1.1  # on many rows, all blocks but the largest take this much longer than estimated
_MIN_UTILISATION = 0.85  # of the tensor cores, for a tiling to match cuBLAS on many rows
_PAUSED_SHARE = 0.8  # the pause, as a share of the time that the memory bus takes to deliver a stage

# What the GEMM's caller needs: the gated activation, the plain result, or just its split-K partial sums.
Output = Literal["activation", "sum", "partial sums"]


class Matrix(NamedTuple):
    """The shape and format of a weight matrix, [n, k]."""

    n: int
    k: int
    item_bytes: int
    is_w8a16: bool  # if so, the kernel converts the weights to 16 bits
    has_int8_inputs: bool = False

    @property
    def tiles(self) -> int:
        return -(-self.n // BLOCK_N)

    @property
    def lines(self) -> int:
        return -(-self.k * self.item_bytes // SWIZZLE_BYTES)


class Variant(NamedTuple):
    """The compile-time parameters of the GEMM."""

    block_m: int  # the rows of a job
    has_producer: bool  # whether a fourth warpgroup issues the loads, instead of the first consumer
    lines: int  # the width of a stage
    tile_slots: int  # the pipeline's buffers for one tile of weights; a stage needs one for each tile
    max_stages: int  # its buffers for inputs
    registers: int  # of a consumer's thread; with fewer, the next kernel can start on the SM sooner

    @property
    def launch_registers(self) -> int:
        """The registers of each thread at launch, before a producer passes its spare ones on."""
        shared_out = -(-(MAX_TILES * self.registers + _PRODUCER_REGISTERS) // 32) * 8
        return shared_out if self.has_producer else self.registers


class Tiling(NamedTuple):
    """The launch parameters of the GEMM."""

    variant: Variant
    tile_groups: int  # the jobs among which the tiles are divided, for each row block and split
    splits: int  # the split-K factor; each split has its own jobs and its own result
    stages: int
    programs: int
    after_norm: bool = False
    pause: int = 0  # the cycles between the first loads of weights


def padded_rows(rows: int) -> int:
    """Rounds up to the next number of rows that has a tiling of its own."""
    return next((each for each in _BLOCK_ROWS if each >= rows), -(-rows // 64) * 64)


def tiling_for(rows: int, matrix: Matrix, output: Output, after_norm: bool, num_sms: int) -> Tiling | None:
    """Returns the cheapest tiling, or None if the kernel cannot run this GEMM."""
    is_aligned = matrix.k * matrix.item_bytes % 16 == 0  # as TMA requires
    if not (rows and is_aligned and matrix.n >= BLOCK_N):
        return None
    tiling = _cheapest(padded_rows(rows), matrix, output, after_norm, num_sms)
    # Padding may have added a block of rows, and every program must have a job.
    jobs = -(-rows // tiling.variant.block_m) * tiling.tile_groups * tiling.splits
    return tiling._replace(programs=jobs) if jobs < tiling.programs else tiling


def matches_cublas(rows: int, matrix: Matrix, tiling: Tiling, num_sms: int) -> bool:
    """Whether a tiling for many rows has the fastest block, and wastes little on padding and idle SMs."""
    _, tiles = _busiest_program(rows, matrix, tiling)
    utilisation = rows * matrix.tiles / (num_sms * tiling.variant.block_m * tiles)
    return tiling.variant.block_m == _LARGEST_BLOCK and utilisation >= _MIN_UTILISATION


@functools.cache
def _cheapest(rows: int, matrix: Matrix, output: Output, after_norm: bool, num_sms: int) -> Tiling:
    def cost(tiling: Tiling) -> float:
        estimate = _cycles(rows, matrix, tiling)
        if rows > FEW_ROWS and tiling.variant.block_m < _LARGEST_BLOCK:
            return estimate * _SMALL_BLOCK_FACTOR
        return estimate + (_LAUNCH_CYCLES if output == "sum" and tiling.splits > 1 else 0)

    max_splits = min(matrix.lines // _MIN_SPLIT_LINES, _MAX_PARTIAL_ROWS // rows)
    if output == "activation" or rows > FEW_ROWS:
        max_splits = 1
    variants = [variant_for(block_m, matrix.is_w8a16) for block_m in _blocks_for(rows, matrix)]
    tilings = (
        each for variant in variants for each in candidates(rows, matrix, variant, max_splits, num_sms)
    )
    best = _with_wide_stages(matrix, min(tilings, key=cost))
    return _with_pauses(rows, matrix, best) if after_norm else best


def _with_wide_stages(matrix: Matrix, tiling: Tiling) -> Tiling:
    """Gives a 16-bit GEMM stages of four lines, which suit DRAM better, if its jobs leave room for them."""
    variant = tiling.variant
    slots = _SHARED_BYTES // (4 * SWIZZLE_BYTES * (BLOCK_N + variant.block_m))
    has_small_jobs = tiling.tile_groups == matrix.tiles and variant.block_m <= 64
    if not has_small_jobs or matrix.item_bytes != 2 or -(-matrix.lines // 4) // tiling.splits < slots:
        return tiling
    return tiling._replace(
        variant=variant._replace(lines=4, tile_slots=slots, max_stages=slots), stages=slots
    )


def _blocks_for(rows: int, matrix: Matrix) -> list[int]:
    """Returns the sizes of row block that are worth trying. Several blocks give a small matrix more jobs."""
    smallest = rows if rows <= 32 else min(rows // 4, 128)
    blocks = [each for each in _BLOCK_ROWS if smallest <= each <= rows]
    if matrix.is_w8a16:  # the converted weights take registers, and have the layout of a single piece's WGMMA
        return [each for each in blocks if each <= 128 and each.bit_count() == 1]
    if matrix.has_int8_inputs:  # Triton 3.6 has no INT8 WGMMA for 256 rows
        return [each for each in blocks if each < _LARGEST_BLOCK]
    return blocks


@functools.cache
def variant_for(block_m: int, is_w8a16: bool) -> Variant:
    """Divides an SM's shared memory and registers for this block of rows."""
    inputs = block_m * (2 if is_w8a16 else 1)  # the lines of inputs for one line of weights
    lines = 2 if inputs <= 64 else 1  # longer runs of a row suit DRAM, if three stages still fit
    free = _SHARED_BYTES // (lines * SWIZZLE_BYTES)
    # The weights get room for as many stages as fit with full jobs, or with jobs of one tile less.
    slots = max(free // (each * BLOCK_N + inputs) * each for each in (MAX_TILES, MAX_TILES - 1))
    max_stages = min(slots, (free - slots * BLOCK_N) // inputs)
    # ptxas refuses a WGMMA for 256 rows in a kernel of four warpgroups, and two for 128 are a tenth slower.
    if block_m == _LARGEST_BLOCK:
        return Variant(block_m, False, lines, slots, max_stages, _MAX_REGISTERS)
    registers = block_m // 2 + _OTHER_REGISTERS + (_WIDENED_REGISTERS * lines if is_w8a16 else 0)
    return Variant(block_m, True, lines, slots, max_stages, registers)


def candidates(
    rows: int, matrix: Matrix, variant: Variant, max_splits: int, num_sms: int
) -> Iterator[Tiling]:
    """Yields, for each size of job, the tiling with the fewest jobs and the one that fills its last wave."""
    for splits in (each for each in _SPLITS if each == 1 or each <= max_splits):
        jobs_per_group = -(-rows // variant.block_m) * splits
        choices = set()
        for size in range(1, MAX_TILES + 1):
            fewest = -(-matrix.tiles // size)
            waves = -(-fewest * jobs_per_group // num_sms)
            if splits == 1 or waves == 1:
                choices |= {(fewest, waves), (min(matrix.tiles, waves * num_sms // jobs_per_group), waves)}
        shortest_job = -(-matrix.lines // variant.lines) // splits  # in steps; it must fill the pipeline
        for tile_groups, waves in sorted(choices):
            stages = min(
                variant.max_stages, variant.tile_slots // -(-matrix.tiles // tile_groups), shortest_job
            )
            yield Tiling(variant, tile_groups, splits, stages, -(-tile_groups * jobs_per_group // waves))


def _busiest_program(rows: int, matrix: Matrix, tiling: Tiling) -> tuple[int, int]:
    """Returns the number of jobs of the busiest program, and the number of tiles in them."""
    waves = -(-tiling.tile_groups * -(-rows // tiling.variant.block_m) * tiling.splits // tiling.programs)
    return waves, -(-matrix.tiles * waves // tiling.tile_groups)


def _cycles(rows: int, matrix: Matrix, tiling: Tiling) -> float:
    """Estimates the time. Where two kinds of work overlap, the shorter one still costs a little."""
    waves, most = _busiest_program(rows, matrix, tiling)
    # An SM that ends early starts on the next GEMM, so the mean number of tiles counts too.
    tiles = 0.8 * most + 0.2 * matrix.tiles * waves / tiling.tile_groups
    inputs = tiling.variant.block_m * (2 if matrix.is_w8a16 else 1)
    loading = _LINE_CYCLES * (tiles * BLOCK_N + waves * inputs)
    multiplying = (2 * inputs + _PIECE_CYCLES * inputs.bit_count()) * tiles
    in_sm = matrix.lines / tiling.splits * (max(multiplying, loading) + 0.3 * loading) + _JOB_CYCLES * waves
    on_bus = matrix.n * matrix.k * matrix.item_bytes / _BUS_BYTES
    return max(in_sm, on_bus) + 0.2 * in_sm + tiling.splits * rows * matrix.n / _SUMS_PER_CYCLE


def _with_pauses(rows: int, matrix: Matrix, tiling: Tiling) -> Tiling:
    """Spaces out the first loads of a GEMM that follows a norm. `_hopper_gemm` gives the reason."""
    readers = tiling.programs / -(-rows // tiling.variant.block_m)
    stage_bytes = readers * matrix.n / tiling.tile_groups * tiling.variant.lines * SWIZZLE_BYTES
    pause = int(_PAUSED_SHARE * stage_bytes / _BUS_BYTES) if rows <= 128 else 0
    return tiling._replace(after_norm=True, pause=pause)
