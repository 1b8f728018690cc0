"""The Triton kernel that sums each token's expert outputs by their routing weights. `layer.py` calls it."""

import torch
import triton.language as tl
from torch import Tensor

from ..launch import kernel, pdl_launch_and_wait, pdl_options
from .top_k import RoutingWeights

_BLOCK = 1024


@kernel
def _moe_sum(
    results_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    identity_ptr: tl.tensor,
    x_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes or adds the weighted sum of a token's `results`, [pairs, WIDTH], to `out`, [tokens, WIDTH].

    The sum includes `shared`, and with zero experts the token's input `x`, weighted by its `identity`.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, offsets, acc = columns < WIDTH, token * WIDTH + columns, tl.zeros((BLOCK,), tl.float32)
    pdl_launch_and_wait(PDL)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(weights_ptr + pair)
        is_written = columns < tl.where(weight != 0, WIDTH, 0)
        results = tl.load(
            results_ptr + pair * WIDTH + columns, is_written, 0.0, eviction_policy="evict_first"
        )
        acc += weight * results
    if shared_ptr is not None:
        acc += tl.load(shared_ptr + offsets, inside, other=0.0)
    if identity_ptr is not None:
        acc += tl.load(identity_ptr + token) * tl.load(x_ptr + offsets, inside, other=0.0)
    if ACCUMULATE:
        acc += tl.load(out_ptr + offsets, inside, other=0.0)
    tl.store(out_ptr + offsets, acc, inside)


def combine(
    results: Tensor, weights: RoutingWeights, x: Tensor, shared: Tensor | None, add_to: Tensor | None
) -> Tensor:
    """Sums `results`, [pairs, hidden], by token, and adds `shared` and the zero experts' share of `x`.

    With `add_to`, it adds the sum to that tensor in place.
    """
    (tokens, hidden), out = x.shape, torch.empty_like(x) if add_to is None else add_to
    _moe_sum[(tokens * -(-hidden // _BLOCK),)](
        *(results, *weights, None if weights.identity is None else x, shared, out),
        *(add_to is not None, hidden, weights.pairs.shape[1], _BLOCK),
        **pdl_options(x.device),
    )
    return out
