"""Chooses the tiling of the GEMM in `hopper.py`, by a cost model.

The model estimates clock cycles, and its constants were fitted to whole layers on an H100. "Rows" are the
GEMM's M, which is the number of tokens.
"""

import functools
from itertools import product
from typing import NamedTuple

BLOCK_N = 64  # the outputs of a tile, which is the height of one WGMMA instruction
SWIZZLE_BYTES = 128  # a "line": the part of a row in units of which shared memory is laid out
STORE_BLOCK = 4096  # the most results that a warpgroup transposes and stores at once
FEW_ROWS = 256  # up to here the GEMM is bound by reading its weights
PADDED_ROWS = (8, 16, 32, 64, 80, *range(96, FEW_ROWS + 1, 32))  # above these, rows are padded to 32

_SHARED_BYTES, _REGISTERS = 232_000, 65_536  # of an SM
_OTHER_REGISTERS, _MIN_OTHER_REGISTERS = 56, 40  # of a thread, apart from its accumulators and scales
_MIN_SPLIT_LINES = 12  # shorter K splits would only take SMs from the next GEMM
_MIN_UTILISATION = 0.85  # of the tensor cores, for a tiling to match cuBLAS on many rows
_PAUSED_SHARE = 0.8  # the pause, as a share of the time that the memory bus takes to deliver a stage
_BUS_BYTES = 1650  # HBM bandwidth, in bytes a cycle
_L2_BYTES = 16_000  # bytes a cycle at which each further block of rows reads the weights again
_CACHED_BYTES = 2**24  # this much of the weights has arrived by the time that it is needed again
_LINE_CYCLES = 2.5  # to move one line into an SM
_SUMS_PER_CYCLE = 125  # the split-K partial sums that the following norm adds up in a cycle


class Matrix(NamedTuple):
    """The shape and format of a weight matrix, [n, k]."""

    n: int
    k: int
    item_bytes: int
    has_blocks: bool  # whether it is FP8 with block scales


class Tiling(NamedTuple):
    """The launch parameters of the GEMM."""

    block_m: int  # the rows of a job: a power of two, or the sum of two
    tiles: int  # the tiles of a job, which share its inputs
    splits: int  # the split-K factor; each split has its own jobs and its own result
    block_k: int  # the columns of a stage
    stages: int
    jobs: int
    programs: int
    registers: int  # of a thread; with fewer, the next kernel can start on the SM sooner
    after_norm: bool = False
    pause: int = 0  # the cycles between the first loads of weights


def tiling_for(rows: int, matrix: Matrix, split_k: bool, num_sms: int) -> Tiling | None:
    """Returns the cheapest tiling, or None if the kernel cannot run this GEMM.

    Rows are padded to a few sizes, so that the warm-up can compile every tiling. Only the last GEMM of an
    attention or MLP block may use `split_k`. Every other GEMM is assumed to follow a norm.
    """
    padded = next((each for each in PADDED_ROWS if each >= rows), -(-rows // 32) * 32)
    return _cheapest(padded, matrix, split_k, num_sms) if rows else None


def large_m_tiling(rows: int, matrix: Matrix, num_sms: int) -> Tiling | None:
    """Returns the one tiling that matches cuBLAS on many rows, or None if its padding wastes too much."""
    if not (_is_regular(matrix) and (tiling := _fit(rows, matrix, FEW_ROWS, 3, 1, num_sms))):
        return None
    padded = -(-tiling.jobs // num_sms) * num_sms * tiling.block_m * tiling.tiles * BLOCK_N
    return tiling._replace(after_norm=True) if rows * matrix.n >= _MIN_UTILISATION * padded else None


def _is_regular(matrix: Matrix) -> bool:
    return matrix.n % BLOCK_N == matrix.k * matrix.item_bytes % SWIZZLE_BYTES == 0


@functools.cache
def _cheapest(rows: int, matrix: Matrix, split_k: bool, num_sms: int) -> Tiling | None:
    n, k, item_bytes, _ = matrix
    lines, size_bytes, is_few = k * item_bytes // SWIZZLE_BYTES, n * k * item_bytes, rows <= FEW_ROWS
    if not _is_regular(matrix) or (item_bytes == 1 and not is_few):
        return None

    def cycles(tiling: Tiling) -> float:
        """Estimates the time. When loads and WGMMA overlap, the shorter one still costs a little."""
        loading = _LINE_CYCLES * (tiling.tiles * BLOCK_N + tiling.block_m)
        step = max(2 * tiling.block_m * tiling.tiles, loading) + 0.3 * loading
        own = -(-tiling.jobs // num_sms) * lines / tiling.splits * step
        again = (-(-rows // tiling.block_m) - 1) * max(0, size_bytes - _CACHED_BYTES) / _L2_BYTES
        summing = tiling.splits * rows * n / _SUMS_PER_CYCLE
        return max(own, size_bytes / _BUS_BYTES) + 0.2 * own + again * is_few + summing

    blocks: tuple[int, ...] = (192, 256)
    if rows <= 64:
        blocks = rows, max(8, rows // 2)
    elif is_few:
        blocks = (64, 128) if size_bytes <= _CACHED_BYTES else (64, min(rows, 96), 128, 160, 192, 256)
    splits = [each for each in (1, 2, 4) if each == 1 or (split_k and lines >= each * _MIN_SPLIT_LINES)]
    choices = product(blocks, (1, 2, 3) if is_few else (2, 3), splits)
    best = min((each for choice in choices if (each := _fit(rows, matrix, *choice, num_sms))), key=cycles)
    stage_bytes = best.programs * best.tiles * BLOCK_N * best.block_k * item_bytes / -(-rows // best.block_m)
    pause = int(_PAUSED_SHARE * stage_bytes / _BUS_BYTES) if rows <= 128 else 0
    return best if split_k else best._replace(after_norm=True, pause=pause)


def _fit(rows: int, matrix: Matrix, block_m: int, tiles: int, splits: int, num_sms: int) -> Tiling | None:
    """Completes a tiling with the widest `block_k` that leaves three stages, or returns None if it cannot
    fit.

    With FP8, a block's rows must be a single power of two, and their scales need registers too.
    """
    n, k, item_bytes, has_blocks = matrix
    line, is_fp8 = SWIZZLE_BYTES // item_bytes, item_bytes == 1
    needed = block_m // 2 * (2 if has_blocks else 1) + (block_m // 4 if is_fp8 else 0)
    registers = min(-(-(needed + _OTHER_REGISTERS) // 8), _REGISTERS // (128 * tiles) // 8) * 8
    if (
        k % (splits * line)
        or needed + _MIN_OTHER_REGISTERS > registers
        or (is_fp8 and block_m not in (8, 16, 32, 64, 128))
    ):
        return None
    free_bytes = _SHARED_BYTES - tiles * min(BLOCK_N * block_m, STORE_BLOCK) * 2
    for block_k in (line,) if has_blocks else (4 * line, 2 * line, line):
        stages = free_bytes // ((tiles * BLOCK_N + block_m) * block_k * item_bytes)
        if k % (splits * block_k) == 0 and stages >= 3:
            break
    jobs = -(-n // (BLOCK_N * tiles)) * -(-rows // block_m) * splits
    stages = min(stages, k // splits // block_k, 12)
    return Tiling(block_m, tiles, splits, block_k, stages, jobs, min(jobs, num_sms), registers)
