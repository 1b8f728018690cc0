"""The Triton kernel that sums each token's expert outputs by their routing weights. `layer.py` calls it."""

import torch
import triton.language as tl
from torch import Tensor

from ..launch import kernel, pdl_launch_and_wait, pdl_options
from .routing import RoutingWeights

_BLOCK = 1024


@kernel
def _moe_sum(
    pairs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the weighted sum of a token's rows of [pairs, WIDTH], plus `shared`, to [tokens, WIDTH].

    With zero experts it also adds the token's input `x`, weighted by its entry of `identity`.
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, acc = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    pdl_launch_and_wait(PDL)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(weights_ptr + pair)
        is_written = columns < tl.where(weight != 0, WIDTH, 0)
        acc += weight * tl.load(pairs_ptr + pair * WIDTH + columns, is_written, other=0.0)
    if shared_ptr is not None:
        acc += tl.load(shared_ptr + token * WIDTH + columns, inside, other=0.0)
    if identity_ptr is not None:
        acc += tl.load(identity_ptr + token) * tl.load(x_ptr + token * WIDTH + columns, inside, other=0.0)
    tl.store(out_ptr + token * WIDTH + columns, acc, inside)


def combine(results: Tensor, weights: RoutingWeights, shared: Tensor | None, x: Tensor) -> Tensor:
    """Sums `results`, [pairs, hidden], by token, and adds `shared` and the zero experts' share of `x`."""
    (tokens, hidden), out = x.shape, torch.empty_like(x)
    tensors = results, weights.pairs, shared, weights.identity, None if weights.identity is None else x, out
    _moe_sum[tokens, -(-hidden // _BLOCK)](
        *tensors, hidden, weights.pairs.shape[1], _BLOCK, **pdl_options(x.device)
    )
    return out
