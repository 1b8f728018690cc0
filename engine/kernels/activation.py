"""The Triton kernels of gated activations: the MLP's SiLU or GELU, and the sigmoid of an output gate."""

import triton.language as tl
from torch import Tensor

from .interface import Activation
from .launch import kernel, pdl_launch_and_wait, pdl_options

_BLOCK = 1024
# Each activation is x * sigmoid(a * x + b * x ** 3), with these a and b.
SIGMOID_COEFFICIENTS = {"silu": (1.0, 0.0), "gelu": (1.5957691216057308, 1.5957691216057308 * 0.044715)}


@kernel
def gelu_sigmoid_input(x: tl.tensor) -> tl.tensor:
    """Returns the `y` for which GELU's tanh approximation is `x * sigmoid(y)`."""
    # (1 + tanh(x)) / 2 is sigmoid(2x), and the factor is 2 * sqrt(2 / pi).
    return 1.5957691216057308 * (x + 0.044715 * x * x * x)


@kernel
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the `Activation` of the float32 `gate`, times `up`."""
    return gate * tl.sigmoid(gelu_sigmoid_input(gate) if ACTIVATION == "gelu" else gate) * up


@kernel
def _act_and_mul(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes one block of `out`, [tokens, WIDTH], from `gate_up`, [tokens, 2 * WIDTH]."""
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    pdl_launch_and_wait(PDL)
    gate = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, mask).to(tl.float32)
    up = tl.load(gate_up_ptr + token * 2 * WIDTH + WIDTH + columns, mask).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, gated(gate, up, ACTIVATION), mask)


def act_and_mul(gate_up: Tensor, activation: Activation = "silu") -> Tensor:
    """Maps contiguous [tokens, 2 * width] to [tokens, width]."""
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _act_and_mul[(tokens * -(-width // _BLOCK),)](
        gate_up, out, activation, width, _BLOCK, **pdl_options(out.device)
    )
    return out


@kernel
def _sigmoid_mul(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Gates one block of `x`, [tokens, WIDTH], in place. `gate` is [tokens, WIDTH // SIZE, SIZE]."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gates = gate_ptr + token * TOKEN_STRIDE + columns // SIZE * HEAD_STRIDE + columns % SIZE * FEATURE_STRIDE
    pdl_launch_and_wait(PDL)
    x = tl.load(x_ptr + token * WIDTH + columns, mask).to(tl.float32)
    tl.store(x_ptr + token * WIDTH + columns, x * tl.sigmoid(tl.load(gates, mask).to(tl.float32)), mask)


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """Implements `Kernels.sigmoid_mul`."""
    tokens, width = x.shape
    _sigmoid_mul[(tokens, -(-width // _BLOCK))](
        x, gate, width, gate.shape[2], *gate.stride(), _BLOCK, **pdl_options(x.device)
    )
    return x
