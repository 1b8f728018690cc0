"""CUDA graphs for decode steps and for small steps with prompt tokens, where launches would cost the most."""

from bisect import bisect_left
from collections.abc import Callable
from operator import le
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.metadata import MAX_PIECES
from ..kernels.interface import ForwardBatch, Sequences
from ..scheduler.config import TOKENS_BESIDE_STREAMS
from .input_batch import HostBatch, Shape, unpack, upload

_DECODE_TOKENS = (1, 2, 4, *range(8, 129, 8), *range(144, 513, 16))
_MIXED_TOKENS = (16, *range(32, 257, 32), *range(320, 1025, 64), *range(1152, TOKENS_BESIDE_STREAMS + 1, 128))
MOST_MIXED_TOKENS = 1024  # beyond that, launches keep ahead of the GPU
_MOST_ALONE = 256  # up to here prompts without streams have their own graphs, which lack two kernels a layer
_MIXED_SPANS = 16  # each prompt span may end in a tile that is not full


class _Graph(NamedTuple):
    shape: Shape
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


def graph_shapes(
    max_running: int, max_tokens: int, piece_target: int, tile_tokens: Callable[[int], int]
) -> list[Shape]:
    def shapes(sizes: tuple[int, ...], most: int, mixed: bool) -> list[Shape]:
        return [
            Shape(
                tokens=size,
                pieces=min(min(size, max_running) + piece_target, size * MAX_PIECES),
                merges=min(size, max_running, piece_target),
                tiles=size // tile_tokens(size) + _MIXED_SPANS if mixed else 0,
            )
            for size in sizes[: bisect_left(sizes, most) + 1]
        ]

    mixed = shapes(_MIXED_TOKENS, max_tokens, True)
    alone = [shape._replace(pieces=0, merges=0) for shape in mixed if shape.tokens <= _MOST_ALONE]
    return shapes(_DECODE_TOKENS, max_running, False) + alone + mixed


class CudaGraphs:
    """All graphs share one input buffer and one memory pool, so an output lasts until the next replay."""

    def __init__(
        self,
        shapes: list[Shape],
        run: Callable[[ForwardBatch], Tensor],
        page_table: Tensor,
        scratch_row: int,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """A graph keeps the processors, and the cuBLAS workspace, of the stream that it was captured on."""
        self._scratch_row = scratch_row
        self._decode: list[_Graph] = []
        self._mixed: list[_Graph] = []
        buffer = page_table.new_zeros(max(shape.sections()[-1].stop for shape in shapes))
        no_sequences = Sequences(*np.zeros((4, 0), np.int32))
        memory, stream = torch.cuda.graph_pool_handle(), stream or torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape in sorted(shapes, reverse=True):  # the largest first, so that the rest reuse its memory
                batch = unpack(buffer.zero_(), shape, page_table, no_sequences)
                batch.rows.fill_(scratch_row)
                run(batch)  # compiles kernels and sets cuBLAS up, which a capture must not see
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")  # NCCL has a polling thread
                output = run(batch)
                graph.capture_end()
                captured = _Graph(shape, graph, buffer[: shape.sections()[-1].stop], output)
                (self._mixed if shape.tiles else self._decode).insert(0, captured)
        torch.cuda.synchronize()

    def replay(self, host: HostBatch) -> Tensor | None:
        """The output for the batch's tokens, or None if no graph fits it."""
        needed = host.shape
        graphs = self._mixed if needed.tokens > len(host.sequences.rows) else self._decode
        index = bisect_left(graphs, needed.tokens, key=lambda graph: graph.shape.tokens)
        for shape, graph, inputs, output in graphs[index : index + 2]:  # a size may have two
            if all(map(le, needed, shape)):
                upload(host.packed(shape, self._scratch_row), inputs.device, into=inputs)
                graph.replay()
                return output[: needed.tokens]
        return None
