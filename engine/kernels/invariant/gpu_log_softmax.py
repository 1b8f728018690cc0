"""The Triton kernel for logprobs in deterministic mode. `gpu.py` binds it.

PyTorch's kernel sums a row in an order that depends on the row's alignment, and so on its place in the batch.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..launch import kernel
from ..sampling import load_logits, sum_weights

_BLOCK = 8192


@kernel
def _log_softmax(logits_ptr: tl.tensor, out_ptr: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Maps one row of `logits`, [rows, VOCAB], to the same row of `out`."""
    offset = tl.program_id(0).to(tl.int64) * VOCAB
    highest, weights = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        highest = tl.maximum(highest, load_logits(logits_ptr + offset, first, VOCAB, BLOCK))
    best = tl.max(highest)
    for first in range(0, VOCAB, BLOCK):
        weights += tl.exp(load_logits(logits_ptr + offset, first, VOCAB, BLOCK) - best)
    has_nan = tl.max((weights != weights).to(tl.int32)) > 0  # the integer sum would hide it
    log_total = tl.where(has_nan, float("nan"), tl.log(sum_weights(weights, True)))
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        logprobs = load_logits(logits_ptr + offset, first, VOCAB, BLOCK) - best - log_total
        tl.store(out_ptr + offset + tokens, logprobs, tokens < VOCAB)


def log_softmax(logits: Tensor) -> Tensor:
    """Implements `Kernels.log_softmax`."""
    logits = logits.contiguous()
    out = torch.empty_like(logits, dtype=torch.float32)
    _log_softmax[(len(logits),)](logits, out, logits.shape[1], _BLOCK, num_warps=16)
    return out
