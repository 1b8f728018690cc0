"""Captures and replays the forward pass of one batch shape, as a full or a piecewise CUDA graph.

`CudaGraphs` in `cuda_graphs.py` keeps one `CapturedStep` for each shape. A full graph is a single launch. A
piecewise graph is cut at every layer's attention, which runs eagerly between two pieces, as in vLLM. So its
attention sees the step's real spans without padding, and may use cuDNN, which needs their lengths on the
host.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch, Ints, Sequences
from ..layers.graph_break import DeferredAttention, PiecewiseBatch
from .input_batch import BatchShape, HostBatch, upload


class ForwardPass(Protocol):
    """The function that a graph captures. `Decoder.forward` describes its arguments."""

    def __call__(
        self,
        batch: ForwardBatch,
        logits_indices: Tensor | None,
        after_layer: Callable[[int], None],
        check_for_nan: Callable[[Tensor], None],
    ) -> Tensor: ...


class GraphOutput(NamedTuple):
    """The results of a replay, which are valid until the next replay of any graph of the same runner."""

    hidden: Tensor  # of the wanted tokens if `hidden_sums` is set, and otherwise of all tokens
    hidden_sums: Tensor | None = None  # one for each token, for the NaN check


@dataclass
class _Piece:
    """One CUDA graph, and the host's work after it."""

    graph: torch.cuda.CUDAGraph
    finished_layers: list[int] = field(default_factory=list)  # those for which `after_layer` is due
    attention: tuple[DeferredAttention, Tensor] | None = None  # and the next piece's input, for its result


class CapturedStep:
    """The forward pass of one batch shape, on tensors that never move.

    `buffer` holds the packed batch. If there are `logits_indices`, the last layer's MLP runs only for the
    tokens that they select.
    """

    def __init__(
        self,
        shape: BatchShape,
        buffer: Tensor,
        logits_indices: Tensor | None,
        page_table: Tensor,
        scratch_row: int,
    ) -> None:
        self.shape = shape
        self._buffer, self._logits_indices = buffer, logits_indices
        self._page_table, self._scratch_row = page_table, scratch_row
        self._pieces: list[_Piece] = []
        self._hidden_sums: Tensor | None = None

    def run_uncaptured(self, forward: ForwardPass) -> None:
        """Runs a batch of padding eagerly, so that its kernels and cuBLAS are ready for the capture."""
        batch = self._padding_batch(lambda call: call.inputs[0].new_zeros(self.shape.num_tokens, call.width))
        forward(batch, self._logits_indices, lambda _: None, lambda _: None)

    def capture(self, forward: ForwardPass, memory_pool: Any) -> None:
        """Captures `forward` on the current stream."""

        def begin_piece() -> None:
            self._pieces.append(_Piece(graph := torch.cuda.CUDAGraph()))
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")  # NCCL has a polling thread

        def break_graph(call: DeferredAttention) -> Tensor:
            piece, result = self._pieces[-1], call.inputs[0].new_empty(self.shape.num_tokens, call.width)
            piece.graph.capture_end()
            piece.attention = call._replace(inputs=[*map(_weak_alias, call.inputs)]), _weak_alias(result)
            begin_piece()
            return result

        def after_layer(layer: int) -> None:
            self._pieces[-1].finished_layers.append(layer)

        def check_for_nan(states: Tensor) -> None:
            self._hidden_sums = states.sum(-1, dtype=torch.float32)

        batch = self._padding_batch(break_graph)
        begin_piece()
        self._hidden = forward(batch, self._logits_indices, after_layer, check_for_nan)
        self._pieces[-1].graph.capture_end()
        for piece in self._pieces:
            if piece.attention:  # The memo would keep its tensors from the other graphs.
                piece.attention[0].batch.memo.clear()

    def fits(self, host: HostBatch, num_wanted: int) -> bool:
        """Whether this shape holds the batch, and can return the hidden states of that many tokens."""
        has_room = self._logits_indices is None or num_wanted <= len(self._logits_indices)
        return has_room and host.fits(self.shape)

    def replay(self, host: HostBatch, wanted: Ints, after_layer: Callable[[int], None]) -> GraphOutput:
        """Launches the step. `after_layer` is called when the piece that contains that layer is launched."""
        num_tokens, device = len(host.tokens), self._buffer.device
        upload(host.pack(self.shape, self._scratch_row), device, into=self._buffer)
        if self._logits_indices is not None:
            indices = np.zeros(len(self._logits_indices), np.int32)
            indices[: len(wanted)] = wanted
            upload(indices, device, into=self._logits_indices)
        unpadded = host.to_device(self._page_table) if self.shape.is_piecewise else None
        group_batches: dict[ForwardBatch, ForwardBatch] = {}  # by the KV cache group's batch in the capture
        for piece in self._pieces:
            piece.graph.replay()
            for layer in piece.finished_layers:
                after_layer(layer)
            if piece.attention and unpadded:
                (attend, inputs, kv, captured, _), result = piece.attention
                if captured not in group_batches:
                    group_batches[captured] = replace(unpadded, page_table=captured.page_table)
                if num_tokens < len(result):
                    inputs, result = [each[:num_tokens] for each in inputs], result[:num_tokens]
                result.copy_(attend(*inputs, kv, group_batches[captured]))
        if self._hidden_sums is None:
            return GraphOutput(self._hidden[:num_tokens])
        return GraphOutput(self._hidden[: len(wanted)], self._hidden_sums[:num_tokens])

    def _padding_batch(self, break_graph: Callable[[DeferredAttention], Tensor]) -> ForwardBatch:
        """Returns the batch in `buffer`, all of whose tokens it sets to padding."""
        no_sequences = Sequences(*np.zeros((4, 0), np.int32))
        batch = self.shape.unpack(self._buffer.zero_(), self._page_table, no_sequences)
        batch.rows.fill_(self._scratch_row)
        if not self.shape.is_piecewise:
            return batch
        tensors = batch.tokens, batch.positions, batch.rows
        return PiecewiseBatch(*tensors, {}, self._page_table, no_sequences, break_graph)


def _weak_alias(tensor: Tensor) -> Tensor:
    """Returns a view of a tensor in a graph's memory pool that does not keep the tensor allocated.

    The pool never gives its memory back, so the view stays valid. A reference to the tensor itself would keep
    the later layers and the other graphs from reusing its memory.
    """
    storage = tensor.untyped_storage()
    array = {
        "shape": (storage.nbytes(),),
        "typestr": "|u1",
        "data": (storage.data_ptr(), False),
        "version": 2,
    }
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=tensor.device)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
