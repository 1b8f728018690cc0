"""The producer warpgroup of the Hopper grouped GEMM, which the kernel in `hopper.py` starts.

It takes jobs from a counter in global memory, because jobs differ in length, and posts each to the consumers.
It then fills the pipeline, with TMA for the weights and with `cp.async` for the inputs, which it gathers.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ..gluon_names import async_load, function, tma_load
from .hopper_tiling import HALF, M_MULTIPLE, STAGES


@function
def _add(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first + second


@function
def _locate(job: gl.tensor, table: "tl.tuple", PROBLEM: gl.constexpr) -> "tl.tuple":
    """Returns a job's header and its tile's position in the expert's list.

    The header is the tile's number of pairs, the expert, the first output, and the tile's first row of the
    sorted activations. An expert's tiles take turns on each block of weights, so that they share it in L2.
    """
    experts, counts, jobs, ends = table
    is_earlier = ends <= job
    expert = gl.sum(is_earlier.to(gl.int32), 0)
    count = gl.sum(gl.where(experts == expert, counts, 0), 0)
    within = job - gl.sum(gl.where(is_earlier, jobs, 0), 0)
    tiles, multiples = gl.cdiv(count, PROBLEM.max_m), gl.cdiv(count, M_MULTIPLE)
    position = within % tiles * multiples // tiles * M_MULTIPLE
    end = gl.minimum((within % tiles + 1) * multiples // tiles * M_MULTIPLE, count)
    row = gl.sum(gl.where(is_earlier, counts, 0), 0) + position
    return (end - position, expert, within // tiles * PROBLEM.block_n, row), position


@function
def _slots(buffers: "tl.tuple", INDEX: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Returns the numbers of the tile's pairs that `buffers[INDEX]` holds. See `hopper.py`."""
    return INDEX * buffers[0].shape[1] + gl.arange(0, buffers[INDEX].shape[1], layout)


@function
def _input_rows(
    pairs_ptr: gl.tensor, header: "tl.tuple", slots: gl.tensor, PROBLEM: gl.constexpr
) -> gl.tensor:
    """Returns the rows of the input that a tile's `slots` read."""
    size, _, _, row = header
    if PROBLEM.is_gated:
        rows = gl.load(pairs_ptr + slots, slots < size, other=0) // PROBLEM.top_k
    else:
        rows = row + slots
    return rows


@function
def _post(queue: "tl.tuple", jobs_before: gl.tensor, header: "tl.tuple") -> None:
    """Hands a job to the consumers, once the `cp.async` copies that were started before it have arrived."""
    headers, _, _, posted, _ = queue
    fields = gl.arange(0, 4, gl.BlockedLayout([1], [32], [4], [0]))
    values = gl.zeros_like(fields)
    for field in gl.static_range(len(header)):
        values = gl.where(fields == field, header[field], values)
    headers.index(jobs_before % 2).store(values)
    async_copy.mbarrier_arrive(posted.index(jobs_before % 2), False)
    mbarrier.arrive(posted.index(jobs_before % 2))


@function
def _load_stages(
    pipe: "tl.tuple",
    first_step: gl.tensor,
    header: "tl.tuple",
    x_rows: "tl.tuple",
    weights: tma.tensor_descriptor,
    x_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    PROBLEM: gl.constexpr,
) -> None:
    """Loads one job's weights, inputs and block scales into the pipeline. Padding is filled with zeros."""
    weight_buffers, x_buffers, scale_buffers, full, empty = pipe
    size, expert, column, _ = header
    by_row: gl.constexpr = x_rows[0].type.layout
    for step in range(PROBLEM.steps):
        stage, start = (first_step + step) % STAGES, step * PROBLEM.block_k
        mbarrier.wait(empty.index(stage), (first_step + step) // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(stage), 2 * weights.block_type.nbytes)
        for half in gl.static_range(2):
            at = expert * PROBLEM.weight_rows + column + half * PROBLEM.second_half, start
            tma_load(weights, at, full.index(stage), weight_buffers.index(2 * stage + half))
        for index in gl.static_range(len(x_buffers)):
            inputs = start + gl.arange(0, PROBLEM.block_k, gl.SliceLayout(0, by_row.parent))[None, :]
            mask = (_slots(x_buffers, index, by_row) < size)[:, None]
            if PROBLEM.k % PROBLEM.block_k:
                mask &= inputs < PROBLEM.k
            sources = x_ptr + x_rows[index].to(gl.int64)[:, None] * PROBLEM.k + inputs
            async_load(x_buffers[index].index(stage), sources, mask)
        for half in gl.static_range(2 * len(scale_buffers)):
            own = (
                column
                + half * PROBLEM.second_half
                + gl.arange(0, HALF, gl.BlockedLayout([1], [32], [4], [0]))
            )
            scales = scales_ptr + (expert * PROBLEM.steps + step) * PROBLEM.weight_rows + own
            async_load(scale_buffers[0].index(2 * stage + half), scales, own < PROBLEM.weight_rows)
        async_copy.mbarrier_arrive(full.index(stage), False)


@function
def produce(
    pipe: "tl.tuple",
    queue: "tl.tuple",
    lists: "tl.tuple",
    weights: tma.tensor_descriptor,
    x_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    PROBLEM: gl.constexpr,
) -> None:
    """Runs the producer's loop. A program's ID is its first job, and the counter gives the others."""
    x_buffers = pipe[1]
    _, pair_buffers, x_scale_buffers, _, finished = queue
    counts_ptr, lists_ptr, next_job_ptr, tokens = lists
    flat: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    by_row: gl.constexpr = gl.SliceLayout(
        1, gl.BlockedLayout([1, PROBLEM.block_k // 8], [4, 8], [4, 1], [1, 0])
    )
    experts = gl.arange(0, PROBLEM.experts_block, flat)
    counts = gl.load(counts_ptr + experts, experts < PROBLEM.experts, other=0)
    jobs = gl.cdiv(counts, PROBLEM.max_m) * ((PROBLEM.n + PROBLEM.block_n - 1) // PROBLEM.block_n)
    table, total = (experts, counts, jobs, gl.associative_scan(jobs, 0, _add)), gl.sum(jobs, 0)
    job, jobs_before = gl.program_id(0), 0
    while job < total:
        header, position = _locate(job, table, PROBLEM)
        pairs_ptr = lists_ptr + header[1] * tokens + position
        x_rows: tl.tuple = ()
        for index in gl.static_range(len(x_buffers)):
            x_rows += (_input_rows(pairs_ptr, header, _slots(x_buffers, index, by_row), PROBLEM),)
        mbarrier.wait(finished.index(jobs_before % 2), jobs_before // 2 & 1 ^ 1)
        for index in gl.static_range(len(x_buffers)):
            if not PROBLEM.is_gated:
                slots = _slots(x_buffers, index, flat)
                async_load(pair_buffers[index].index(jobs_before % 2), pairs_ptr + slots, slots < header[0])
            if x_scales_ptr is not None:
                slots = _slots(x_buffers, index, flat)
                x_scales = x_scales_ptr + _input_rows(pairs_ptr, header, slots, PROBLEM)
                async_load(x_scale_buffers[index].index(jobs_before % 2), x_scales, slots < header[0])
        _post(queue, jobs_before, header)
        _load_stages(pipe, jobs_before * PROBLEM.steps, header, x_rows, weights, x_ptr, scales_ptr, PROBLEM)
        # Every job increments the counter once, so the last one can reset it for the next launch.
        earlier = gl.atomic_add(next_job_ptr, 1, sem="relaxed")
        gl.store(next_job_ptr, 0, earlier == total - 1)
        job, jobs_before = gl.num_programs(0) + earlier, jobs_before + 1
    mbarrier.wait(finished.index(jobs_before % 2), jobs_before // 2 & 1 ^ 1)
    _post(queue, jobs_before, ())  # a tile without pairs ends the consumers
    async_copy.commit_group()
    async_copy.wait_group(0)
