"""How `ring.py` divides a product among Hopper's processors.

Times are estimates in clock cycles. Their constants were fitted to whole layers on an H100.
"""

import functools
from itertools import product
from typing import NamedTuple

OUTPUTS = 64  # of a tile: one instruction of the tensor cores
LINE_BYTES = 128  # of a row, the unit in which shared memory is laid out
STORED_AT_ONCE = 4096  # results of a tile
FEW_ROWS = 256  # up to here reading the weights takes as long as multiplying them, or longer
PADDED_ROWS = (8, 16, 32, 64, 80, *range(96, FEW_ROWS + 1, 32))  # and then further multiples of 32

_SHARED_BYTES, _REGISTERS = 232_000, 65_536  # of a processor
_OTHER_REGISTERS, _LEAST_OTHER_REGISTERS = 56, 40  # of a thread, beside those for sums and scales
_LEAST_LINES = 12  # of a part; shorter ones only take processors from the next product
_LEAST_BUSY = 0.85
_PAUSED_SHARE = 0.8  # of the time in which the bus brings a stage
_BUS_BYTES = 1650  # a cycle
_CACHE_BYTES = 16_000  # a cycle, for weights that each further block of rows reads again
_CACHED_BYTES = 2**24  # of them, which have come by the time that they are needed
_LINE_CYCLES = 2.5  # on its way into a processor
_SUMMED_A_CYCLE = 125  # values of the parts, by the norm that follows


class Matrix(NamedTuple):
    n: int
    k: int
    item_bytes: int
    has_blocks: bool


class Tiling(NamedTuple):
    rows: int  # of a block: a power of two, or the sum of two
    tiles: int  # of a job, which share its inputs
    parts: int  # of the inputs, each with jobs and a result of its own
    inputs: int  # of a stage
    stages: int
    jobs: int
    programs: int
    registers: int  # of a thread; the fewer, the sooner the next kernel finds room
    after_norm: bool = False
    pause: int = 0  # between its first requests


def tiling_for(rows: int, matrix: Matrix, in_parts: bool, num_sms: int) -> Tiling | None:
    """Few numbers of rows get a tiling of their own, so that a warm-up compiles all.

    A block's last product may be `in_parts`. The others are taken to follow a norm.
    """
    padded = next((each for each in PADDED_ROWS if each >= rows), -(-rows // 32) * 32)
    return _best(padded, matrix, in_parts, num_sms) if rows else None


def widest_tiling(rows: int, matrix: Matrix, num_sms: int) -> Tiling | None:
    """The only one that matches cuBLAS on many rows, and only if little of the tensor cores' time is lost."""
    if not (_is_regular(matrix) and (tiling := _fitted(rows, matrix, FEW_ROWS, 3, 1, num_sms))):
        return None
    padded = -(-tiling.jobs // num_sms) * num_sms * tiling.rows * tiling.tiles * OUTPUTS
    return tiling._replace(after_norm=True) if rows * matrix.n >= _LEAST_BUSY * padded else None


def _is_regular(matrix: Matrix) -> bool:
    return matrix.n % OUTPUTS == matrix.k * matrix.item_bytes % LINE_BYTES == 0


@functools.cache
def _best(rows: int, matrix: Matrix, in_parts: bool, num_sms: int) -> Tiling | None:
    n, k, item_bytes, _ = matrix
    lines, size_bytes, is_few = k * item_bytes // LINE_BYTES, n * k * item_bytes, rows <= FEW_ROWS
    if not _is_regular(matrix) or (item_bytes == 1 and not is_few):
        return None

    def cycles(tiling: Tiling) -> float:
        """Of two things that overlap, the shorter still costs a little."""
        loading = _LINE_CYCLES * (tiling.tiles * OUTPUTS + tiling.rows)
        step = max(2 * tiling.rows * tiling.tiles, loading) + 0.3 * loading
        own = -(-tiling.jobs // num_sms) * lines / tiling.parts * step
        again = (-(-rows // tiling.rows) - 1) * max(0, size_bytes - _CACHED_BYTES) / _CACHE_BYTES
        summing = tiling.parts * rows * n / _SUMMED_A_CYCLE
        return max(own, size_bytes / _BUS_BYTES) + 0.2 * own + again * is_few + summing

    blocks: tuple[int, ...] = (192, 256)
    if rows <= 64:
        blocks = rows, max(8, rows // 2)
    elif is_few:
        blocks = (64, 128) if size_bytes <= _CACHED_BYTES else (64, min(rows, 96), 128, 160, 192, 256)
    parts = [each for each in (1, 2, 4) if each == 1 or (in_parts and lines >= each * _LEAST_LINES)]
    choices = product(blocks, (1, 2, 3) if is_few else (2, 3), parts)
    best = min((each for choice in choices if (each := _fitted(rows, matrix, *choice, num_sms))), key=cycles)
    stage_bytes = best.programs * best.tiles * OUTPUTS * best.inputs * item_bytes / -(-rows // best.rows)
    pause = int(_PAUSED_SHARE * stage_bytes / _BUS_BYTES) if rows <= 128 else 0
    return best if in_parts else best._replace(after_norm=True, pause=pause)


def _fitted(rows: int, matrix: Matrix, block: int, tiles: int, parts: int, num_sms: int) -> Tiling | None:
    """With the widest stages of which three fit. FP8 has a single piece of rows, and their scales."""
    n, k, item_bytes, has_blocks = matrix
    line, is_fp8 = LINE_BYTES // item_bytes, item_bytes == 1
    needed = block // 2 * (2 if has_blocks else 1) + (block // 4 if is_fp8 else 0)
    registers = min(-(-(needed + _OTHER_REGISTERS) // 8), _REGISTERS // (128 * tiles) // 8) * 8
    if (
        k % (parts * line)
        or needed + _LEAST_OTHER_REGISTERS > registers
        or (is_fp8 and block not in (8, 16, 32, 64, 128))
    ):
        return None
    room_bytes = _SHARED_BYTES - tiles * min(OUTPUTS * block, STORED_AT_ONCE) * 2
    for inputs in (line,) if has_blocks else (4 * line, 2 * line, line):
        stages = room_bytes // ((tiles * OUTPUTS + block) * inputs * item_bytes)
        if k % (parts * inputs) == 0 and stages >= 3:
            break
    jobs = -(-n // (OUTPUTS * tiles)) * -(-rows // block) * parts
    stages = min(stages, k // parts // inputs, 12)
    return Tiling(block, tiles, parts, inputs, stages, jobs, min(jobs, num_sms), registers)
