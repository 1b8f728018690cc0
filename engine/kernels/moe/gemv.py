"""The MoE layer for a single token, as three GEMVs around the top-k kernel. `layer.py` calls it on Hopper.

The router's GEMV includes the RMSNorm. The gate-up GEMV runs the routed and the shared experts in one launch.
The down GEMV treats all their activations as one input row, so its dot product is also the weighted sum, and
it adds that to the residual. Each kernel loads the weights that it can locate before it waits for the
previous one: the router's, the shared experts' while the top k are chosen, and all the down weights.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..fp8_quant import fp8_to_fp16, round_to_fp8, storage_type
from ..interface import (
    FP8,
    ExpertMatrix,
    ExpertWeights,
    MoeSpec,
    Norm,
    ScaledMatrix,
    SharedExperts,
    stack_shape,
)
from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait, power_of_two
from .interface import activate
from .routing import Router

_VECTOR = tl.constexpr(8)  # the consecutive inputs that a thread loads at once
_MAX_INPUTS = 32_768  # a longer row does not fit the registers of a program


def tiling_for(k: int, item_bytes: int, kind: str) -> tuple[int, int]:
    """Returns the rows of weights and the warps of a program, for rows of `k` inputs."""
    warps = min(8, power_of_two(-(-k // 1024)))
    if kind == "router":
        return 1, min(8, 2 * warps)
    rows = 4 if k <= 12_288 else 2
    return rows, warps


@kernel
def _columns(CHUNK: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Returns the first input of each thread in one chunk of a row, [THREADS, 1]."""
    return (CHUNK * THREADS + tl.arange(0, THREADS)[:, None]) * _VECTOR


@kernel
def _load_row(row_ptr: tl.tensor, K: tl.constexpr, THREADS: tl.constexpr, POLICY: tl.constexpr) -> "tl.tuple":
    """Loads [K] as chunks of [THREADS, _VECTOR], padded with zeros."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range((K + THREADS * _VECTOR - 1) // (THREADS * _VECTOR)):
        at = _columns(chunk, THREADS) + tl.arange(0, _VECTOR)[None, :]
        chunks += (tl.load(row_ptr + at, _columns(chunk, THREADS) < K, other=0.0, eviction_policy=POLICY),)
    return chunks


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
def _fp8_steps(x: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Rounds float32 as FP8 quantisation does. The caller multiplies by a static `SCALE` again.

    A dynamic scale is a power of two, so it only rounds each value to three bits of mantissa.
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
    normed_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    gate_weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    EPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one of the `logits`, [EXPERTS], of `x`, [K]. With a `norm`, they are those of its RMSNorm.

    One more program writes that RMSNorm to `normed`, and the sigmoid gate of the shared experts to `gate`.
    """
    expert, inputs = tl.program_id(0), tl.arange(0, BLOCK)
    mask = inputs < K
    pdl_launch_dependents(PDL)
    weights = tl.load(weight_ptr + tl.minimum(expert, EXPERTS - 1) * K + inputs, mask, other=0.0).to(
        tl.float32
    )
    if gate_ptr is not None:  # noqa: SIM102 (the outer test is decided at compile time)
        if expert == EXPERTS:
            weights = tl.load(gate_weight_ptr + inputs, mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + inputs, mask, other=0.0).to(tl.float32)
    pdl_wait(PDL)
    x = tl.load(x_ptr + inputs, mask, other=0.0)
    if norm_ptr is not None:
        wide = x.to(tl.float32)
        x = (wide * tl.rsqrt(tl.sum(wide * wide) / K + EPS) * norm).to(x.dtype)
        tl.store(normed_ptr + inputs, x, inputs < tl.where(expert == EXPERTS, K, 0))
    logit = tl.sum(weights * x.to(tl.float32))
    tl.store(logits_ptr + expert, logit, expert < EXPERTS)
    if gate_ptr is not None:
        tl.store(gate_ptr, tl.sigmoid(logit), expert == EXPERTS)


@kernel
def _gate_up_gemv(
    x_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    SHARED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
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
    PDL: tl.constexpr,
) -> None:
    """Multiplies `x`, [K], by `ROWS` gate and up rows, and writes their activations.

    `out` has the `SHARED_WIDTH` activations of the `shared` matrix, and then `WIDTH` for each of the `chosen`
    experts of the weights, [local, 2 * WIDTH, K]. The next kernel may start only after this one's wait,
    because it reads `chosen` before its own.
    """
    first = tl.program_id(0) * (ROWS // 2)
    if shared_ptr is not None and first < SHARED_WIDTH:
        matrix, width, column, expert = shared_ptr, SHARED_WIDTH, first, tl.zeros((), tl.int64)
    else:
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)
        expert = tl.load(chosen_ptr + (first - SHARED_WIDTH) // WIDTH).to(tl.int64)
        matrix, width, column = weight_ptr + expert * (2 * WIDTH * K), WIDTH, (first - SHARED_WIDTH) % WIDTH
    if expert < 0:
        return
    rows: tl.tuple = ()
    scales: tl.tuple = ()
    for row in tl.static_range(ROWS):
        own = row % 2 * width + column + row // 2
        rows += (_load_row(matrix + own.to(tl.int64) * K, K, THREADS, "evict_first"),)
        if scales_ptr is not None:
            for chunk in tl.static_range(len(rows[0])):
                groups = (
                    expert * ((K + GROUP - 1) // GROUP) + tl.minimum(_columns(chunk, THREADS), K - 1) // GROUP
                )
                scales += (tl.load(scales_ptr + groups * (2 * WIDTH) + own),)
    if shared_ptr is not None:
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)
    xs = _load_row(x_ptr, K, THREADS, "")
    sums: tl.tuple = ()
    for row in tl.static_range(ROWS):
        total = 0.0
        for chunk in tl.static_range(len(xs)):
            x = _fp8_steps(xs[chunk].to(tl.float32), INPUT_SCALE) if ROUNDS_INPUT else xs[chunk]
            part = _thread_dot(rows[row][chunk], x)
            total += part if scales_ptr is None else part * scales[row * len(xs) + chunk]
        sums += (total,)
    totals, lanes = _sum_threads(sums), tl.arange(0, ROWS)
    if INPUT_SCALE is not None:
        totals *= INPUT_SCALE
    if bias_ptr is not None:
        totals += tl.load(bias_ptr + (2 * expert + lanes % 2) * WIDTH + column + lanes // 2)
    gate, up = tl.split(tl.reshape(totals, (ROWS // 2, 2)))
    out = activate(gate, up, ACTIVATION, ALPHA, LIMIT).to(out_ptr.dtype.element_ty)
    if ROUNDS_OUTPUT:
        out = _fp8_steps(out.to(tl.float32), OUTPUT_SCALE)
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
    The routing results are read before the wait, and therefore past the L1 cache.
    """
    k: tl.constexpr = SHARED_WIDTH + TOP_K * WIDTH
    first, vector = tl.program_id(0) * ROWS, tl.arange(0, _VECTOR)[None, :]
    pdl_launch_dependents(PDL)
    tiles: tl.tuple = ()
    factors: tl.tuple = ()
    masks: tl.tuple = ()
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
            pointers = tl.multiple_of(
                starts + row * strides + vector, (1, _VECTOR * weight_ptr.dtype.element_ty.itemsize)
            )
            tiles += (tl.load(pointers, mask, other=0.0, eviction_policy="evict_first"),)
            if scales_ptr is None:
                factors += (factor,)
            else:
                groups = experts * ((WIDTH + GROUP - 1) // GROUP) + columns // GROUP
                factors += (factor * tl.load(scales_ptr + groups * N + first + row, mask, other=0.0),)
        masks += (mask,)
    outputs = first + tl.arange(0, ROWS)
    added = tl.zeros((ROWS,), tl.float32)
    if bias_ptr is not None:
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
        xs += (tl.load(activations_ptr + _columns(chunk, THREADS) + vector, masks[chunk], other=0.0),)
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
        stored = values.view(storage_type(values.device)) if values.dtype == FP8 else values
        return _Stack(stored, scales, group, quantizes_inputs, input_scale if quantizes_inputs else None)


def _fits(matrix: ExpertMatrix, rows_of_inputs: int) -> bool:
    """Returns whether the GEMVs can run a stack, of which they read this many rows as one."""
    _, _, k = stack_shape(matrix)
    if k % _VECTOR.value or k * rows_of_inputs > _MAX_INPUTS:
        return False
    if isinstance(matrix, ScaledMatrix):  # an INT8 activation scale depends on the whole row
        is_int8_w8a8 = matrix.quantizes_inputs and matrix.values.dtype != FP8
        return not is_int8_w8a8 and matrix.group % _VECTOR.value == 0
    return isinstance(matrix, Tensor)


class GemvMoe:
    """Runs an MoE layer on one token. The experts may be 16-bit, FP8, or INT8 with 16-bit activations."""

    def __init__(self, spec: MoeSpec, experts: ExpertWeights, router: Router) -> None:
        self._spec, self._experts, self._router = spec, experts, router
        self._gate_up, self._down = _Stack.of(experts.gate_up), _Stack.of(experts.down)
        _, self._hidden, self._width = self._down.values.shape
        self._pdl = pdl_options(spec.router_weight.device)

    @staticmethod
    def supports(spec: MoeSpec, experts: ExpertWeights) -> bool:
        return _fits(experts.gate_up, 1) and _fits(experts.down, spec.routing.top_k)

    def can_fuse(self, shared: SharedExperts) -> bool:
        """Returns whether the shared experts can run in the launches of the routed ones."""
        experts, matrices = self._experts, shared.matrices
        is_plain = self._gate_up.scales is None and self._down.scales is None and experts.gate_up_bias is None
        if matrices is None or not is_plain or self._spec.activation.kind != "silu":
            return False
        width = matrices[1].shape[1]
        return width % _VECTOR.value == 0 and width + self._spec.routing.top_k * self._width <= _MAX_INPUTS

    def logits(
        self, x: Tensor, norm: Norm | None = None, gate_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the router's logits, `x` after the `norm`, and the shared experts' gate."""
        weight, (norm_weight, eps) = self._spec.router_weight, norm or (None, 0.0)
        (experts, k), normed = weight.shape, torch.empty_like(x) if norm else None
        logits = x.new_empty(1, 1, experts, dtype=torch.float32)
        gate = None if gate_weight is None else logits.new_empty(1)
        _router_gemv[(experts + 1,)](
            *(x, norm_weight, normed, weight, logits, gate_weight, gate, eps, experts, k, power_of_two(k)),
            num_warps=tiling_for(k, 2, "router")[1],
            **self._pdl,
        )
        return logits, x if normed is None else normed, gate

    def forward(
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
        spec, gate_up, down, hidden = self._spec, self._gate_up, self._down, self._hidden
        chosen, weights = self._router.choose(logits)
        shared_gate_up, shared_down = shared or (None, None)
        shared_width = 0 if shared_down is None else shared_down.shape[1]
        activations = x.new_empty(inputs := shared_width + spec.routing.top_k * self._width)
        rows, warps = tiling_for(hidden, gate_up.values.itemsize, "gate_up")
        _gate_up_gemv[(2 * inputs // rows,)](
            *(x, chosen, activations, shared_gate_up, shared_width, rows, 32 * warps),
            *(*gate_up[:2], self._experts.gate_up_bias, *gate_up[2:], *down[3:]),
            *(self._width, hidden, *spec.activation),
            num_warps=warps,
            **self._pdl,
        )
        out = torch.empty_like(x) if add_to is None else add_to
        rows, warps = tiling_for(inputs, down.values.itemsize, "down")
        _down_gemv[(hidden // rows,)](
            *(
                activations,
                chosen,
                *weights,
                x,
                extra,
                out,
                gate,
                shared_down,
                shared_width,
                rows,
                32 * warps,
            ),
            *(add_to is not None, *down[:2], self._experts.down_bias, down.group, down.input_scale),
            *(self._width, hidden, spec.routing.top_k),
            num_warps=warps,
            **self._pdl,
        )
        return out
