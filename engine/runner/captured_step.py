"""Captures and replays the forward pass of one batch shape.

`CudaGraphs` in `cuda_graphs.py` keeps one `CapturedStep` for each shape. A decode step is one CUDA graph. A
step with prefill is a few graphs, one for each layer slice (see `KvLayout`), so that a prefill worker can
send a slice's KV while the later layers compute.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import ForwardBatch, Ints, Sequences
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


class CapturedCall:
    """A function that reads and writes only tensors that never move. It runs eagerly until it is captured."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = self._run = function

    def __call__(self) -> None:
        self._run()

    def capture(self) -> None:
        """Runs the function once, so that its kernels are loaded, and captures it on the current stream."""
        self._function()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        self._function()
        graph.capture_end()
        self._run = graph.replay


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
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._last_layers: list[int] = []  # of each graph but the last
        self._hidden_sums: Tensor | None = None

    def run_uncaptured(self, forward: ForwardPass) -> None:
        """Runs a batch of padding eagerly."""
        forward(self._padding_batch(), self._logits_indices, lambda _: None, lambda _: None)

    def capture(self, forward: ForwardPass, memory_pool: Any, slice_ends: Container[int]) -> None:
        """Captures `forward` on the current stream, and begins a new graph after each of `slice_ends`."""

        def begin_graph() -> None:
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")  # NCCL has a polling thread

        def after_layer(layer: int) -> None:
            if layer in slice_ends:
                self._graphs[-1].capture_end()
                self._last_layers.append(layer)
                begin_graph()

        def check_for_nan(states: Tensor) -> None:
            self._hidden_sums = states.sum(-1, dtype=torch.float32)

        batch = self._padding_batch()
        begin_graph()
        self._hidden = forward(batch, self._logits_indices, after_layer, check_for_nan)
        self._graphs[-1].capture_end()

    def fits(self, host: HostBatch, num_wanted: int) -> bool:
        """Whether this shape holds the batch, and can return the hidden states of that many tokens."""
        has_room = self._logits_indices is None or num_wanted <= len(self._logits_indices)
        return has_room and host.fits(self.shape)

    def replay(self, host: HostBatch, wanted: Ints, after_layer: Callable[[int], None]) -> GraphOutput:
        """Launches the step, and calls `after_layer` between two graphs with the first one's last layer."""
        num_tokens, device = len(host.tokens), self._buffer.device
        if self.shape.half_tables:
            host = host.with_halves(self.shape.num_tokens)
        upload(host.pack(self.shape, self._scratch_row), device, into=self._buffer)
        if self._logits_indices is not None:
            indices = np.zeros(len(self._logits_indices), np.int32)
            indices[: len(wanted)] = wanted
            upload(indices, device, into=self._logits_indices)
        for graph, layer in zip(self._graphs, self._last_layers, strict=False):
            graph.replay()
            after_layer(layer)
        self._graphs[-1].replay()
        if self._hidden_sums is None:
            return GraphOutput(self._hidden[:num_tokens])
        return GraphOutput(self._hidden[: len(wanted)], self._hidden_sums[:num_tokens])

    def _padding_batch(self) -> ForwardBatch:
        """Returns the batch in `buffer`, all of whose tokens it sets to padding."""
        batch = self.shape.unpack(
            self._buffer.zero_(), self._page_table, Sequences.empty(self.shape.max_decode_len)
        )
        batch.rows.fill_(self._scratch_row)
        batch.is_prefill_graph = self.shape.has_prefill
        return batch
