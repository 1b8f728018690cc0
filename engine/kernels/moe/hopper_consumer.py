"""The consumer warpgroups of the Hopper grouped GEMM, which the kernel in `hopper.py` starts.

They multiply the pipeline's stages with WGMMA, apply the scales, the bias and the activation, and store the
result. An accumulator is [weight rows, pairs], so the epilogue transposes it in shared memory.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..gluon_names import barrier, function
from .hopper_tiling import HALF, M_MULTIPLE, STAGES
from .interface import activate

_STORE_M = gl.constexpr(64)  # the pairs whose results fit in the shared memory that the stages leave free


@function
def _piece(
    buffers: "tl.tuple", index: gl.tensor, M: gl.constexpr, PIECE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Returns a piece of a tile of `M` pairs from entry `index` of `buffers`, which `hopper.py` allocates.

    Gluon's shapes are powers of two, so 96 pairs come in pieces of 64 and 32, and 160 in 128 and 32.
    """
    FIRST: gl.constexpr = M - M_MULTIPLE if M & (M - 1) else M
    if PIECE == 0:
        piece = buffers[0].index(index).slice(0, FIRST)
    elif buffers[0].shape[1] == FIRST:
        piece = buffers[1].index(index)
    else:
        piece = buffers[0].index(index).slice(FIRST, M_MULTIPLE)
    return piece


@function
def _own_rows(
    buffers: gl.shared_memory_descriptor, index: gl.tensor, CONSUMER: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Returns the consumer's share of one half of a stage's weights or block scales."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    return buffers.index(index).slice(CONSUMER * ROWS, ROWS)


@function
def _zeros(inputs: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns a zeroed accumulator, [weight rows, pairs], in WGMMA's layout."""
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, inputs.shape[0], 256 // inputs.dtype.primitive_bitwidth]
    )
    return gl.full([16 * gl.num_warps(), inputs.shape[0]], 0, gl.float32, layout)


@function
def _multiply(
    pipe: "tl.tuple",
    first_step: gl.tensor,
    accs: "tl.tuple",
    M: gl.constexpr,
    CONSUMER: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> "tl.tuple":
    """Runs the main loop without block scales. It starts a stage's WGMMAs before the previous ones end.

    `accs` has an accumulator for each half of the weights, for each piece of the tile in turn.
    """
    weight_buffers, x_buffers, _, full, empty = pipe
    for step in range(first_step, first_step + PROBLEM.steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        hopper.fence_async_shared()  # WGMMA reads what `cp.async` wrote
        running: tl.tuple = ()
        for i in gl.static_range(len(accs)):
            weights = _own_rows(weight_buffers, 2 * stage + i % 2, CONSUMER)
            inputs = _piece(x_buffers, stage, M, i // 2).permute((1, 0))
            running += (hopper.warpgroup_mma(weights, inputs, accs[i], is_async=True),)
        accs = hopper.warpgroup_mma_wait(len(accs), running)
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > first_step)
    accs = hopper.warpgroup_mma_wait(0, accs)
    mbarrier.arrive(empty.index((first_step + PROBLEM.steps - 1) % STAGES))
    return accs


@function
def _multiply_blocks(
    pipe: "tl.tuple",
    first_step: gl.tensor,
    zeros: "tl.tuple",
    M: gl.constexpr,
    CONSUMER: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> "tl.tuple":
    """Runs the main loop with block scales, which scales each stage's product and adds it in float32."""
    weight_buffers, x_buffers, scale_buffers, full, empty = pipe
    accs = zeros
    for step in range(first_step, first_step + PROBLEM.steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        hopper.fence_async_shared()
        sums: tl.tuple = ()
        for i in gl.static_range(len(zeros)):
            weights = _own_rows(weight_buffers, 2 * stage + i % 2, CONSUMER)
            inputs = _piece(x_buffers, stage, M, i // 2).permute((1, 0))
            running = hopper.warpgroup_mma(weights, inputs, zeros[i], use_acc=False, is_async=True)
            scales = _own_rows(scale_buffers[0], 2 * stage + i % 2, CONSUMER)
            scales = scales.load(gl.SliceLayout(1, zeros[i].type.layout))
            product = hopper.warpgroup_mma_wait(0, (running,))
            if i == len(zeros) - 1:
                mbarrier.arrive(empty.index(stage))
            sums += (accs[i] + product * scales[:, None],)
        accs = sums
    return accs


@function
def _load_per_output(
    ptr: gl.tensor, expert: gl.tensor, column: gl.tensor, accs: "tl.tuple", PROBLEM: gl.constexpr
) -> "tl.tuple":
    """Loads from [experts, weight rows] a float32 column, [rows, 1], for each of the accumulators."""
    columns: tl.tuple = ()
    for i in gl.static_range(len(accs)):
        own = gl.arange(0, accs[i].shape[0], gl.SliceLayout(1, accs[i].type.layout))
        own += column + i % 2 * PROBLEM.second_half
        values = gl.load(ptr + expert * PROBLEM.weight_rows + own, own < PROBLEM.weight_rows, other=0.0)
        columns += (values.to(gl.float32)[:, None],)
    return columns


@function
def _store(
    values: gl.tensor,
    pairs: gl.shared_memory_descriptor | None,
    out_ptr: gl.tensor,
    row: gl.tensor,
    size: gl.tensor,
    column: gl.tensor,
    N: gl.constexpr,
) -> None:
    """Stores the first `size` columns of `values`, [outputs, pairs], as rows of `out`, [pairs, N].

    They go to the rows that `pairs` lists, or without it to consecutive rows that start at `row`.
    """
    OUTPUTS: gl.constexpr = values.shape[0]
    M: gl.constexpr = values.shape[1]
    if M > _STORE_M:
        halves = gl.split(gl.permute(gl.reshape(values, [OUTPUTS, 2, M // 2]), (0, 2, 1)))
        for start in gl.static_range(0, M, M // 2):
            own = None if pairs is None else pairs.slice(start, M // 2)
            _store(halves[2 * start // M], own, out_ptr, row + start, size - start, column, N)
    else:
        layout: gl.constexpr = gl.BlockedLayout(
            [8, 1], [OUTPUTS // 8, 256 // OUTPUTS], [1, gl.num_warps()], [0, 1]
        )
        slots = gl.arange(0, M, gl.SliceLayout(0, layout))
        rows = row + slots if pairs is None else pairs.load(gl.SliceLayout(0, layout))
        # The rounding changes nothing, but shows the compiler that it may store 16 bytes at a time.
        outputs = column // OUTPUTS * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(1, layout))[:, None]
        transposed = gl.permute(values.to(out_ptr.dtype.element_ty), (1, 0))
        buffer = gl.allocate_shared_memory(
            transposed.dtype, [M, OUTPUTS], gl.NVMMASharedLayout(128, 16), transposed
        )
        mask = (slots < size)[None, :] & (outputs < N)
        gl.store(
            out_ptr + rows.to(gl.int64)[None, :] * N + outputs, buffer.permute((1, 0)).load(layout), mask
        )


@function
def _run_job(
    pipe: "tl.tuple",
    queue: "tl.tuple",
    jobs_before: gl.tensor,
    header: "tl.tuple",
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    M: gl.constexpr,
    CONSUMER: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> None:
    """Runs the main loop and the epilogue of a job whose tile is padded to `M` pairs."""
    PIECES: gl.constexpr = 2 if M & (M - 1) else 1
    KIND: gl.constexpr = PROBLEM.activation.kind
    ALPHA: gl.constexpr = PROBLEM.activation.alpha
    LIMIT: gl.constexpr = PROBLEM.activation.limit
    _, pair_buffers, x_scale_buffers, _, _ = queue
    size, expert, column, row = header
    column += CONSUMER * 16 * gl.num_warps()
    accs: tl.tuple = ()
    for i in gl.static_range(2 * PIECES):
        accs += (_zeros(_piece(pipe[1], 0, M, i // 2)),)
    if bias_ptr is not None:
        biases = _load_per_output(bias_ptr, expert, column, accs, PROBLEM)
    if PROBLEM.has_blocks:
        accs = _multiply_blocks(pipe, jobs_before * PROBLEM.steps, accs, M, CONSUMER, PROBLEM)
    else:
        if scales_ptr is not None:
            scales = _load_per_output(scales_ptr, expert, column, accs, PROBLEM)
        accs = _multiply(pipe, jobs_before * PROBLEM.steps, accs, M, CONSUMER, PROBLEM)
    results: tl.tuple = ()
    for i in gl.static_range(2 * PIECES):
        acc, start = accs[i], i // 2 * accs[0].shape[1]
        if scales_ptr is not None:
            acc *= _piece(x_scale_buffers, jobs_before % 2, M, i // 2).load(
                gl.SliceLayout(0, acc.type.layout)
            )[None, :]
            if not PROBLEM.has_blocks:
                acc *= scales[i]
        if bias_ptr is not None:
            acc += biases[i]
        results += (acc,)
        if not PROBLEM.is_gated:
            pairs = _piece(pair_buffers, jobs_before % 2, M, i // 2)
            _store(acc, pairs, out_ptr, row, size - start, column + i % 2 * HALF, PROBLEM.n)
        elif i % 2:
            acc = activate(results[i - 1], acc, KIND, ALPHA, LIMIT)
            _store(acc, None, out_ptr, row + start, size - start, column, PROBLEM.n)


@function
def _receive(queue: "tl.tuple", jobs_before: gl.tensor) -> "tl.tuple":
    """Waits for this program's next job, and returns its header, which the producer's `_locate` defines."""
    headers, _, _, posted, _ = queue
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    mbarrier.wait(posted.index(jobs_before % 2), jobs_before // 2 & 1)
    values = headers.index(jobs_before % 2).load(layout)
    header: tl.tuple = ()
    for field in gl.static_range(4):
        header += (gl.sum(gl.where(gl.arange(0, 4, layout) == field, values, 0), 0),)
    return header


@function
def consume(
    pipe: "tl.tuple",
    queue: "tl.tuple",
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    CONSUMER: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> None:
    """Runs a consumer's loop, which computes each job with the code for its tile's size."""
    finished, jobs_before = queue[4], gl.to_tensor(0)
    header = _receive(queue, jobs_before)
    while header[0] > 0:
        for M in gl.static_range(M_MULTIPLE, PROBLEM.max_m + M_MULTIPLE, M_MULTIPLE):
            if gl.cdiv(header[0], M_MULTIPLE) == M // M_MULTIPLE:
                _run_job(
                    pipe, queue, jobs_before, header, scales_ptr, bias_ptr, out_ptr, M, CONSUMER, PROBLEM
                )
        barrier()
        mbarrier.arrive(finished.index(jobs_before % 2))
        jobs_before += 1
        header = _receive(queue, jobs_before)
