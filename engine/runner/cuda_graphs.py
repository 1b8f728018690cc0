"""Captures and replays CUDA graphs for the steps in which kernel launches would cost the most.

Those are decode steps, and steps with few prefill tokens. A graph is captured for each bucket of token
counts, and a step is padded to the smallest bucket that holds it. The attention back ends say how large their
tables must be in each bucket. A step that fits no graph runs eagerly.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch, Sequences
from ..kernels.interface import Kernels
from ..scheduler.config import PDMUX_PREFILL_TOKENS
from .input_batch import BatchShape, HostBatch, upload

_DECODE_TOKENS = (1, 2, 4, *range(8, 129, 8), *range(144, 513, 16))
_MIXED_TOKENS = (16, *range(32, 257, 32), *range(320, 1025, 64), *range(1152, PDMUX_PREFILL_TOKENS + 1, 128))
# `warmup.py` captures graphs up to this size. In a larger step the host launches kernels faster than the GPU
# runs them. pdmux captures larger graphs too, because one thread launches the kernels of both its phases.
MAX_MIXED_TOKENS = 1024
_MAX_PREFILL_ONLY_TOKENS = 256  # up to here prefill alone has its own graphs, which omit two kernels a layer
_PREFILL_SPANS = 16  # a graph has room for at least this many


class _Graph(NamedTuple):
    shape: BatchShape
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


def graph_shapes(kernels: Kernels, max_running: int, max_tokens: int) -> list[BatchShape]:
    """Returns the shapes to capture: decode only, then prefill only, then mixed."""

    backends = kernels.attention.in_use.values()

    def shape(num_tokens: int, max_decodes: int, num_prefills: int) -> BatchShape:
        counts = num_tokens, min(num_tokens, max_decodes), num_prefills
        tables = {backend: backend.graph_table_shapes(*counts) for backend in backends}
        return BatchShape(num_tokens, num_prefills > 0, tables)

    decode = _DECODE_TOKENS[: bisect_left(_DECODE_TOKENS, max_running) + 1]
    mixed = _MIXED_TOKENS[: bisect_left(_MIXED_TOKENS, max_tokens) + 1]
    return [
        *(shape(size, max_running, 0) for size in decode),
        *(shape(size, 0, _PREFILL_SPANS) for size in mixed if size <= _MAX_PREFILL_ONLY_TOKENS),
        *(shape(size, max_running, _PREFILL_SPANS) for size in mixed),
    ]


def padding_batch(shape: BatchShape, buffer: Tensor, page_table: Tensor, scratch_row: int) -> ForwardBatch:
    """Returns a batch of this shape in `buffer`, all of whose tokens are padding."""
    batch = shape.unpack(buffer.zero_(), page_table, Sequences(*np.zeros((4, 0), np.int32)))
    batch.rows.fill_(scratch_row)
    return batch


class CudaGraphs:
    """The graphs of one runner.

    They share one input buffer and one memory pool, so an output is valid only until the next replay.
    """

    def __init__(
        self,
        shapes: list[BatchShape],
        run: Callable[[ForwardBatch], Tensor],
        page_table: Tensor,
        scratch_row: int,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Captures `run` for each shape. A graph keeps the SMs and the cuBLAS workspace of `stream`."""
        self._scratch_row = scratch_row
        self._decode: list[_Graph] = []
        self._mixed: list[_Graph] = []
        buffer = page_table.new_zeros(max(shape.buffer_size for shape in shapes))
        memory, stream = torch.cuda.graph_pool_handle(), stream or torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # The largest graph comes first, so that the others reuse its memory.
            for shape in sorted(shapes, key=lambda shape: shape.sizes, reverse=True):
                batch = padding_batch(shape, buffer, page_table, scratch_row)
                run(batch)  # loads kernels and initialises cuBLAS, which must not happen during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")  # NCCL has a polling thread
                output = run(batch)
                graph.capture_end()
                captured = _Graph(shape, graph, buffer[: shape.buffer_size], output)
                (self._mixed if shape.has_prefill else self._decode).insert(0, captured)
        torch.cuda.synchronize()

    def replay(self, host: HostBatch) -> Tensor | None:
        """Runs the batch in a graph and returns its tokens' outputs, or returns None if no graph fits it."""
        graphs, num_tokens = self._mixed if host.has_prefill else self._decode, len(host.tokens)
        index = bisect_left(graphs, num_tokens, key=lambda graph: graph.shape.num_tokens)
        for shape, graph, inputs, output in graphs[index : index + 2]:  # a bucket may have two graphs
            if host.fits(shape):
                upload(host.pack(shape, self._scratch_row), inputs.device, into=inputs)
                graph.replay()
                return output[:num_tokens]
        return None
