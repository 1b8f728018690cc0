"""Turns a `SchedulerOutput` into the `ForwardBatch` that the model reads.

The tokens, positions, page-table rows and the attention back ends' tables are built on the host, packed into
one int32 buffer, and sent to the device in one copy. This module knows only the shapes of those tables. It
also has the helpers for copies that do not wait for the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import le

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import AttentionBackend, ForwardBatch, Ints, Sequences, TableShape
from ..kernels.interface import Kernels
from ..scheduler.output import SchedulerOutput

# CUDA stages a transfer of up to this size from pageable memory without waiting for the stream. That costs
# the host less than pinned memory does.
_MAX_PAGEABLE_BYTES = 2**16


class BatchShape:
    """The layout of a packed batch. A CUDA graph has a fixed one, and serves every batch that fits in it."""

    def __init__(
        self,
        num_tokens: int,
        has_prefill: bool,
        tables: dict[AttentionBackend, list[TableShape]],
        max_decode_len: int = 0,
    ) -> None:
        self.num_tokens, self.has_prefill, self.tables = num_tokens, has_prefill, tables
        self.max_decode_len = max_decode_len  # see `Sequences`
        # The buffer holds the tokens, their positions, their rows, and then each back end's tables.
        self.sizes = [num_tokens] * 3 + [math.prod(shape) for shape in chain(*tables.values())]
        self.sections, self.buffer_size = [], 0
        for size in self.sizes:
            self.sections.append(slice(self.buffer_size, self.buffer_size + size))
            self.buffer_size += -(-size // 4) * 4  # Triton recompiles for a pointer not aligned to 16 bytes

    def unpack(self, buffer: Tensor, page_table: Tensor, sequences: Sequences) -> ForwardBatch:
        """Returns a batch whose tensors are views of `buffer`."""
        views = (buffer[section] for section in self.sections)
        tokens, positions, rows = next(views), next(views), next(views)
        metadata = {
            backend: [next(views).view(shape) for shape in shapes] for backend, shapes in self.tables.items()
        }
        return ForwardBatch(tokens, positions, rows, metadata, page_table, sequences)


@dataclass
class HostBatch:
    """A step's inputs as numpy arrays, before they are packed and copied to the device."""

    tokens: Ints
    sequences: Sequences
    tables: dict[AttentionBackend, Sequence[Ints]]
    arrays: list[Ints]  # everything that is packed, in the order of `BatchShape.sections`
    # With DP attention, the most tokens on any attention rank. All ranks replay the graph for that many.
    agreed_tokens: int = 0

    @classmethod
    def of(cls, output: SchedulerOutput, kernels: Kernels) -> "HostBatch":
        spans = output.spans
        rows = np.array([span.row for span in spans], np.int32)
        starts = np.array([span.start for span in spans], np.int32)
        counts = np.array([len(span.tokens) for span in spans], np.int32)
        tokens = np.fromiter(chain.from_iterable([span.tokens for span in spans]), np.int32)
        firsts, lowest_starts = np.cumsum(counts, dtype=np.int32) - counts, starts
        if plan := output.speculation:  # `RowState.resolve` raises the positions to the true ones.
            has_drafts = any(size.draft_passes for size in output.rank_sizes)  # on any attention rank
            max_decode_len = plan.max_drafts + 1 if has_drafts or len(tokens) > len(spans) else 1
            sequences = Sequences(firsts, rows, starts, counts, len(plan.slacks), max_decode_len)
            lowest_starts = starts.copy()
            lowest_starts[: len(plan.slacks)] -= np.array(plan.slacks, np.int32)
        else:
            sequences = Sequences(firsts, rows, starts, counts)
        positions = np.arange(len(tokens), dtype=np.int32) + (lowest_starts - firsts).repeat(counts)
        tables = {backend: backend.build_metadata(sequences) for backend in kernels.attention.in_use.values()}
        arrays = [tokens, positions, rows.repeat(counts), *chain(*tables.values())]
        agreed_tokens = max([size.num_tokens for size in output.rank_sizes], default=0)
        return cls(tokens, sequences, tables, arrays, agreed_tokens)

    @property
    def has_prefill(self) -> bool:
        return len(self.tokens) > len(self.sequences.rows) and not self.sequences.is_decode.all()

    def fits(self, shape: BatchShape) -> bool:
        return all(map(le, [array.size for array in self.arrays], shape.sizes))

    def pack(self, shape: BatchShape, scratch_row: int) -> Ints:
        """Returns the buffer, padded to `shape`. Padding tokens write their KV to the scratch row's page."""
        buffer = np.zeros(shape.buffer_size, np.int32)
        buffer[shape.sections[2]] = scratch_row
        for section, array in zip(shape.sections, self.arrays, strict=True):
            buffer[section.start : section.start + array.size] = array.ravel()
        return buffer

    def to_device(self, page_table: Tensor) -> ForwardBatch:
        """Copies the batch to the page table's device without padding, for a step that runs eagerly."""
        shapes = {backend: [table.shape for table in tables] for backend, tables in self.tables.items()}
        shape = BatchShape(len(self.tokens), self.has_prefill, shapes)
        return shape.unpack(upload(self.pack(shape, 0), page_table.device), page_table, self.sequences)


def upload(array: Ints, device: torch.device, into: Tensor | None = None) -> Tensor:
    """Copies an array to the device without waiting for the work that is queued there."""
    source = torch.from_numpy(np.ascontiguousarray(array, np.int32))
    if source.nbytes > _MAX_PAGEABLE_BYTES and device.type == "cuda":
        source = torch.empty(array.shape, dtype=torch.int32, pin_memory=True)
        source.numpy()[...] = array
    return source.to(device, non_blocking=True) if into is None else into.copy_(source, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host. The result may be read once the work that is queued so far has finished."""
    return tensor.to("cpu", non_blocking=True)
