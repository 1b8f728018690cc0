"""Marks the part of a layer that a piecewise CUDA graph leaves out, which is its attention.

Every kind of attention layer reads attention metadata only inside `run_attention`. In an eager step or a full
CUDA graph that is a plain call. While the runner captures a piecewise graph, it ends one piece and begins the
next, and the runner makes the call between those two pieces in every replay.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..kernels.attention.interface import ForwardBatch


class DeferredAttention(NamedTuple):
    """The call `attend(*inputs, kv, batch)`, which returns [tokens, width]."""

    attend: Callable[..., Tensor]
    inputs: Sequence[Tensor]  # every tensor that has a row for each token; `attend` may capture no other
    kv: Tensor
    batch: ForwardBatch
    width: int


@dataclass(eq=False)
class PiecewiseBatch(ForwardBatch):
    """The batch with which a piecewise graph is captured. It has no attention metadata."""

    break_graph: Callable[[DeferredAttention], Tensor]  # returns the tensor that will hold the call's result


def run_attention(
    attend: Callable[..., Tensor], inputs: Sequence[Tensor], kv: Tensor, batch: ForwardBatch, width: int
) -> Tensor:
    """Returns `attend(*inputs, kv, batch)`. It may call no `Linear`, whose LoRA state is in the graph."""
    if isinstance(batch, PiecewiseBatch):
        return batch.break_graph(DeferredAttention(attend, inputs, kv, batch, width))
    return attend(*inputs, kv, batch)
