"""The MoE layer for a single token, as three GEMVs. `layer.py` calls it on Hopper.

The router's GEMV includes the RMSNorm. The gate-up GEMV picks the top-k experts, and runs them and the shared
experts. The down GEMV treats all their activations as one input row, so its dot product is also the weighted
sum, and it adds that to the residual. Each kernel loads the weights that it can locate before it waits for
the previous kernel: those of the router, those of the shared experts, and all the down weights.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..fp8_quant import as_storage_type, fp8_to_fp16, round_to_fp8
from ..interface import (
    FP8,
    ExpertMatrix,
    ExpertWeights,
    Kernels,
    MoeSpec,
    Norm,
    ScaledMatrix,
    SharedExperts,
    stack_shape,
)
from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two
from ..norm import warps_for
from .interface import activate
from .top_k import TopKConstants, choose_top_k, load_for_each_expert, nth_best, rank_experts

_VECTOR = tl.constexpr(8)  # the consecutive inputs that a thread loads at once
_WARP = tl.constexpr(32)
_EARLY_LOADS = tl.constexpr(16)  # a thread of the gate-up GEMV starts this many loads before it reads `x`
_MAX_INPUTS = 32_768  # a longer row does not fit the registers of a program


def _down_tiling(inputs: int) -> tuple[int, int, int | None]:
    """Returns the rows of weights, the warps and the register limit of a program of the down GEMV.

    Every program reads all the activations, so it takes as many rows as fit in 96 registers a thread. With
    short rows little else needs registers, and the limit lets two programs share an SM.
    """
    rows = 8 if inputs <= 6144 else 4 if inputs <= 12_288 else 2
    return rows, min(8, power_of_two(-(-inputs // 768))), 128 if rows == 8 else None


@kernel
def _columns(CHUNK: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Returns the first input of each thread in one chunk of a row, [THREADS, 1]."""
    return (CHUNK * THREADS + tl.arange(0, THREADS)[:, None]) * _VECTOR


@kernel
def _load_chunk(row_ptr: tl.tensor, at: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    """Loads each thread's inputs from column `at` of a row on, [THREADS, _VECTOR], or zeros."""
    return tl.load(row_ptr + at + tl.arange(0, _VECTOR)[None, :], mask, other=0.0, eviction_policy=POLICY)


@kernel
def _thread_dot(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Returns each thread's dot product over one chunk, [THREADS, 1]."""
    if weights.dtype.is_fp8() or weights.dtype == tl.uint8:
        weights = fp8_to_fp16(weights)
    return tl.sum(weights.to(tl.float32) * x.to(tl.float32), 1, keep_dims=True)


@kernel
def _sum_threads(sums: "tl.tuple") -> tl.tensor:
    """Maps a [THREADS, 1] tensor for each row of weights to their totals, [rows]."""
    rows = tl.arange(0, len(sums))[None, :]
    stacked = tl.where(rows == 0, sums[0], 0.0)
    for row in tl.static_range(1, len(sums)):
        stacked = tl.where(rows == row, sums[row], stacked)
    return tl.sum(stacked, 0)


@kernel
def _round_like_fp8(x: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Rounds float32 as quantisation to FP8 would, so that a single token gets the result of W8A8.

    With a static `SCALE`, the result is divided by it, and the caller must multiply by it again. A dynamic
    scale is a power of two, so its only effect is to round each value to three bits of mantissa.
    """
    if SCALE is None:
        large = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1.5 * 2**20)
        rounded = x + large - large
    else:
        rounded = round_to_fp8(x * tl.div_rn(1.0, SCALE))
    return rounded


@kernel
def _router_gemv(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    EPS: tl.constexpr,
    normed_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    gate_weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one of the `logits`, [EXPERTS], of `x`, [K]. With a `norm`, they are those of its RMSNorm.

    One more program writes that RMSNorm to `normed`, and the sigmoid gate of the shared experts to `gate`.
    """
    expert, inputs = tl.program_id(0), tl.arange(0, BLOCK)
    row, mask = tl.minimum(expert, EXPERTS - 1), inputs < K
    pdl_launch_dependents(PDL)
    if gate_ptr is not None and expert == EXPERTS:
        weights = tl.load(gate_weight_ptr + inputs, mask, other=0.0).to(tl.float32)
    else:
        weights = tl.load(weight_ptr + row * K + inputs, mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + inputs, mask, other=0.0).to(tl.float32)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + row)
    pdl_wait(PDL)
    x = tl.load(x_ptr + inputs, mask, other=0.0)
    if norm_ptr is not None:
        wide = x.to(tl.float32)
        x = (wide * tl.rsqrt(tl.sum(wide * wide) / K + EPS) * norm).to(x.dtype)
        tl.store(normed_ptr + inputs, x, inputs < tl.where(expert == EXPERTS, K, 0))
    logit = tl.sum(weights * x.to(tl.float32))
    tl.store(logits_ptr + expert, logit + bias, expert < EXPERTS)
    if gate_ptr is not None:
        tl.store(gate_ptr, tl.sigmoid(logit), expert == EXPERTS)


@kernel
def _publish_routing(
    logits: tl.tensor,
    keys: tl.tensor,
    scales_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    routing_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one token's `RoutingWeights`, and each choice's local expert, or -1, to `chosen`, [top_k].

    The fence makes them visible to the whole GPU, because the down GEMV reads them before its wait.
    """
    token, local = tl.zeros((1, 1), tl.int32), tl.arange(0, C.block)[None, :] - C.first
    pairs, is_chosen, is_local = choose_top_k(
        logits, keys, token, 1, scales_ptr, routing_ptr, identity_ptr, C
    )
    tl.store(chosen_ptr + pairs, tl.where(is_local, local, -1), is_chosen)
    if PDL:
        tl.inline_asm_elementwise("fence.sc.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()


@kernel
def _gate_up_gemv(
    x_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    routing_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    SHARED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    GROUP: tl.constexpr,
    ROUNDS_INPUT: tl.constexpr,
    INPUT_SCALE: tl.constexpr,
    ROUNDS_OUTPUT: tl.constexpr,
    OUTPUT_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    correction_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [K], by `ROWS` gate and up rows, and writes their activations.

    `out` has the `SHARED_WIDTH` activations of the `shared` matrix, and then `WIDTH` for each of the top-k
    experts of the weights, [local, 2 * WIDTH, K]. A program is one warp, and finds its own expert in the
    `logits`, which is quicker than a kernel in between. The first routed program also publishes the whole
    routing. It allows the down GEMV to start only after that.
    """
    first = tl.program_id(0) * (ROWS // 2)
    if shared_ptr is not None and first < SHARED_WIDTH:
        matrix, width, column, expert = shared_ptr, SHARED_WIDTH, first, tl.zeros((), tl.int64)
    else:
        correction = None if correction_ptr is None else load_for_each_expert(correction_ptr, C)
        pdl_wait(PDL)
        logits = load_for_each_expert(logits_ptr, C)
        keys = rank_experts(logits, correction, C)
        if first == SHARED_WIDTH:
            _publish_routing(logits, keys, expert_scales_ptr, chosen_ptr, routing_ptr, identity_ptr, C, PDL)
        pdl_launch_dependents(PDL)
        expert = (nth_best(keys, (first - SHARED_WIDTH) // WIDTH) - C.first).to(tl.int64)
        matrix, width, column = weight_ptr + expert * (2 * WIDTH * K), WIDTH, (first - SHARED_WIDTH) % WIDTH
    if (expert < 0) | (expert >= C.local):
        return
    chunks: tl.constexpr = (K + _WARP * _VECTOR - 1) // (_WARP * _VECTOR)
    rows: tl.tuple = ()
    sums: tl.tuple = ()
    for row in tl.static_range(ROWS):
        rows += ((row % 2 * width + column + row // 2).to(tl.int64),)  # gate and up rows alternate
        sums += (tl.zeros((_WARP, 1), tl.float32),)
    early: tl.tuple = ()
    for index in tl.static_range(min(chunks * ROWS, _EARLY_LOADS)):
        at = _columns(index // ROWS, _WARP)
        early += (_load_chunk(matrix + rows[index % ROWS] * K, at, at < K, "evict_first"),)
    if shared_ptr is not None:
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)
    for chunk in tl.static_range(chunks):
        at = _columns(chunk, _WARP)
        x, earlier, sums = _load_chunk(x_ptr, at, at < K, "").to(tl.float32), sums, ()
        if ROUNDS_INPUT:
            x = _round_like_fp8(x, INPUT_SCALE)
        for row in tl.static_range(ROWS):
            if chunk * ROWS + row < len(early):
                part = _thread_dot(early[chunk * ROWS + row], x)
            else:
                part = _thread_dot(_load_chunk(matrix + rows[row] * K, at, at < K, "evict_first"), x)
            if scales_ptr is not None:
                groups = expert * ((K + GROUP - 1) // GROUP) + tl.minimum(at, K - 1) // GROUP
                part *= tl.load(scales_ptr + groups * (2 * WIDTH) + rows[row])
            sums += (earlier[row] + part,)
    totals, lanes = _sum_threads(sums), tl.arange(0, ROWS)
    if INPUT_SCALE is not None:
        totals *= INPUT_SCALE
    if bias_ptr is not None:
        totals += tl.load(bias_ptr + (2 * expert + lanes % 2) * WIDTH + column + lanes // 2)
    gate, up = tl.split(tl.reshape(totals, (ROWS // 2, 2)))
    out = activate(gate, up, ACTIVATION, ALPHA, LIMIT).to(out_ptr.dtype.element_ty)
    if ROUNDS_OUTPUT:
        out = _round_like_fp8(out.to(tl.float32), OUTPUT_SCALE)
    tl.store(out_ptr + first + tl.arange(0, ROWS // 2), out)


@kernel
def _down_gemv(
    activations_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    routing_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    x_ptr: tl.tensor,
    extra_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    SHARED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    GROUP: tl.constexpr,
    INPUT_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes `ROWS` entries of the layer's output, [N], from the `activations` of `_gate_up_gemv`.

    It sums the `chosen` experts of the weights, [local, N, WIDTH], by their `routing` weights, and the
    `shared` matrix, [N, SHARED_WIDTH], by its `gate`. It adds `extra`, [N], and `x` weighted by `identity`.

    The routing results are read before `pdl_wait`. That is safe, because `_gate_up_gemv` publishes them
    before it lets this kernel start, and the loads bypass the L1 cache.
    """
    k: tl.constexpr = SHARED_WIDTH + TOP_K * WIDTH
    vector_bytes: tl.constexpr = _VECTOR * weight_ptr.dtype.element_ty.itemsize
    first, vector = tl.program_id(0) * ROWS, tl.arange(0, _VECTOR)[None, :]
    pdl_launch_dependents(PDL)
    tiles: tl.tuple = ()
    factors: tl.tuple = ()
    masks: tl.tuple = ()
    # Each thread finds the matrix and the factor of its own inputs.
    for chunk in tl.static_range((k + THREADS * _VECTOR - 1) // (THREADS * _VECTOR)):
        at = _columns(chunk, THREADS)
        routed = tl.maximum(at - SHARED_WIDTH, 0)
        choices, columns = tl.minimum(routed // WIDTH, TOP_K - 1), routed % WIDTH
        experts = tl.load(chosen_ptr + choices, cache_modifier=".cg").to(tl.int64)
        factor = tl.load(routing_ptr + choices, cache_modifier=".cg")
        mask, strides = (experts >= 0) & (at < k), WIDTH
        starts = weight_ptr + (experts * N + first) * WIDTH + columns
        if shared_ptr is not None and chunk * THREADS * _VECTOR < SHARED_WIDTH:
            is_shared = at < SHARED_WIDTH
            starts = tl.where(is_shared, shared_ptr + first.to(tl.int64) * SHARED_WIDTH + at, starts)
            gate = 1.0 if gate_ptr is None else tl.load(gate_ptr, cache_modifier=".cg")
            mask, strides = mask | is_shared, tl.where(is_shared, SHARED_WIDTH, WIDTH)
            factor = tl.where(is_shared, gate, factor)
        for row in tl.static_range(ROWS):
            pointers = tl.multiple_of(starts + row * strides + vector, (1, vector_bytes))
            tiles += (tl.load(pointers, mask, other=0.0, eviction_policy="evict_first"),)
            if scales_ptr is None:
                factors += (factor,)
            else:
                groups = experts * ((WIDTH + GROUP - 1) // GROUP) + columns // GROUP
                factors += (factor * tl.load(scales_ptr + groups * N + first + row, mask, other=0.0),)
        masks += (mask,)
    outputs, added = first + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32)
    if bias_ptr is not None:  # an expert on another rank has a routing weight of 0
        for choice in tl.static_range(TOP_K):
            expert = tl.maximum(tl.load(chosen_ptr + choice, cache_modifier=".cg"), 0)
            bias = tl.load(bias_ptr + expert * N + outputs)
            added += bias * tl.load(routing_ptr + choice, cache_modifier=".cg")
    pdl_wait(PDL)
    if extra_ptr is not None:
        added += tl.load(extra_ptr + outputs)
    if identity_ptr is not None:
        added += tl.load(identity_ptr) * tl.load(x_ptr + outputs)
    if ACCUMULATE:
        added += tl.load(out_ptr + outputs)
    xs: tl.tuple = ()
    for chunk in tl.static_range(len(masks)):
        xs += (_load_chunk(activations_ptr, _columns(chunk, THREADS), masks[chunk], ""),)
    sums: tl.tuple = ()
    for row in tl.static_range(ROWS):
        total = 0.0
        for chunk in tl.static_range(len(xs)):
            total += _thread_dot(tiles[chunk * ROWS + row], xs[chunk]) * factors[chunk * ROWS + row]
        sums += (total,)
    totals = _sum_threads(sums)
    tl.store(out_ptr + outputs, (totals if INPUT_SCALE is None else totals * INPUT_SCALE) + added)


class _Stack(NamedTuple):
    """A stack of matrices as the GEMVs take it."""

    values: Tensor
    scales: Tensor | None = None
    group: int = 0
    quantizes_inputs: bool = False
    input_scale: float | None = None

    @staticmethod
    def of(matrix: ExpertMatrix) -> "_Stack":
        if isinstance(matrix, Tensor):
            return _Stack(matrix)
        assert isinstance(matrix, ScaledMatrix)
        values, scales, group, quantizes_inputs, input_scale, _ = matrix
        stored = as_storage_type(values)
        return _Stack(stored, scales, group, quantizes_inputs, input_scale if quantizes_inputs else None)


def _gemv_supports(matrix: ExpertMatrix, count: int) -> bool:
    """Returns whether a GEMV can run a stack, if its input row spans `count` of the matrices."""
    _, _, k = stack_shape(matrix)
    if k % _VECTOR.value or k * count > _MAX_INPUTS:
        return False
    if isinstance(matrix, ScaledMatrix):  # an INT8 activation scale depends on the whole row
        is_int8_w8a8 = matrix.quantizes_inputs and matrix.values.dtype != FP8
        return not is_int8_w8a8 and matrix.group % _VECTOR.value == 0
    return isinstance(matrix, Tensor)


class GemvMoe:
    """Runs an MoE layer on one token. The experts may be 16-bit, FP8, or INT8 with 16-bit activations."""

    def __init__(
        self, kernels: Kernels, spec: MoeSpec, experts: ExpertWeights, constants: TopKConstants
    ) -> None:
        gate_up, down = _Stack.of(experts.gate_up), _Stack.of(experts.down)
        (_, hidden, width), (num_experts, top_k) = down.values.shape, spec.routing[:2]
        self._kernels, self._spec, self._pdl = kernels, spec, pdl_options(down.values.device)
        self._routed_width = top_k * width
        # FP8 takes twice the rows, so that a program has as many bytes in flight.
        self._gate_up_rows = 4 if gate_up.values.itemsize == 1 else 2
        is_plain = gate_up.scales is None and down.scales is None and experts.gate_up_bias is None
        self._takes_shared = is_plain and spec.activation.kind == "silu"
        # These are each kernel's last arguments, which no step changes.
        self._router = spec.router_weight, spec.logit_bias, num_experts, hidden, power_of_two(hidden)
        self._gate_up = (
            *(gate_up.values, gate_up.scales, experts.gate_up_bias, gate_up.group),
            *(gate_up.quantizes_inputs, gate_up.input_scale, down.quantizes_inputs, down.input_scale),
            *(width, hidden, *spec.activation, spec.correction_bias, spec.expert_scales, constants),
        )
        self._down = (
            down.values,
            down.scales,
            experts.down_bias,
            down.group,
            down.input_scale,
            width,
            hidden,
            top_k,
        )

    @staticmethod
    def supports(spec: MoeSpec, experts: ExpertWeights) -> bool:
        return _gemv_supports(experts.gate_up, 1) and _gemv_supports(experts.down, spec.routing.top_k)

    def forward(self, x: Tensor, shared: Tensor | None, router_input: Tensor) -> Tensor:
        """Implements `MoeKernel.forward`."""
        return self._run_experts(x, self._run_router(router_input, None, None)[0], shared, None)

    def norm_forward(
        self,
        x: Tensor | None,
        residual: Tensor,
        norm: Norm,
        shared: SharedExperts | None,
        add_to: Tensor | None,
    ) -> Tensor:
        """Like `MoeKernel.norm_forward`. With `add_to`, it adds the output to that row in place."""
        fused = shared if shared and self._can_fuse(shared) else None
        gate_weight = fused.gate_weight if fused else None
        if x is None:
            logits, normed, gate = self._run_router(residual, norm, gate_weight)
        else:  # the router's programs all read the residual, so none of them may add `x` to it
            logits, normed, gate = self._run_router(
                self._kernels.add_norm(x, residual, norm), None, gate_weight
            )
        if fused:
            return self._run_experts(normed, logits, None, add_to, fused.matrices, gate)
        return self._run_experts(
            normed, logits, shared.forward(self._kernels, normed) if shared else None, add_to
        )

    def _can_fuse(self, shared: SharedExperts) -> bool:
        """Returns whether the shared experts can run in the launches of the routed ones."""
        if shared.matrices is None or not self._takes_shared:
            return False
        width = shared.matrices[1].shape[1]
        return width % _VECTOR.value == 0 and width + self._routed_width <= _MAX_INPUTS

    def _run_router(
        self, x: Tensor, norm: Norm | None, gate_weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the router's logits, `x` after the `norm`, and the shared experts' gate."""
        logits = x.new_empty(self._spec.routing.num_experts, dtype=torch.float32)
        normed, gate = (
            torch.empty_like(x) if norm else None,
            None if gate_weight is None else logits.new_empty(1),
        )
        tensors, warps = (normed, logits, gate_weight, gate), warps_for(power_of_two(x.shape[1]))
        _router_gemv[(len(logits) + 1,)](
            x, *(norm or (None, 0.0)), *tensors, *self._router, num_warps=warps, **self._pdl
        )
        return logits, x if normed is None else normed, gate

    def _run_experts(
        self,
        x: Tensor,
        logits: Tensor,
        extra: Tensor | None,
        add_to: Tensor | None,
        shared: tuple[Tensor, Tensor] | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Routes by `logits`, and returns the experts' weighted sum plus `extra`, or adds it to `add_to`.

        `shared` has the gate-up and down matrices of shared experts, whose output is scaled by `gate`.
        """
        top_k, identity = self._spec.routing.top_k, logits.new_empty(1) if self._spec.zero_experts else None
        routing = logits.new_empty(top_k, dtype=torch.int32), logits.new_empty(top_k), identity
        shared_gate_up, shared_down = shared or (None, None)
        shared_width = 0 if shared_down is None else shared_down.shape[1]
        inputs, rows = shared_width + self._routed_width, self._gate_up_rows
        activations, out = x.new_empty(inputs), torch.empty_like(x) if add_to is None else add_to
        _gate_up_gemv[(2 * inputs // rows,)](
            *(x, logits, activations, *routing, shared_gate_up, shared_width, rows, *self._gate_up),
            num_warps=1,
            **self._pdl,
        )
        rows, warps, registers = _down_tiling(inputs)
        _down_gemv[(x.shape[1] // rows,)](
            *(activations, *routing, x, extra, out, gate, shared_down, shared_width),
            *(rows, 32 * warps, add_to is not None, *self._down),
            num_warps=warps,
            maxnreg=registers,
            **self._pdl,
        )
        return out
