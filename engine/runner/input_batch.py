"""Turns a `SchedulerOutput` into the `ForwardBatch` that the model reads.

The tokens, positions, page-table rows and the attention back ends' tables are built on the host, packed into
one int32 buffer, and sent to the device in one copy. This module knows only the shapes of those tables. It
also has the helpers for copies that do not wait for the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import le

import numpy as np
import torch
from torch import Tensor

from ..data_parallel.overlap_rule import halves_of
from ..kernels.attention.interface import (
    AttentionBackend,
    ForwardBatch,
    HalfBatch,
    Ints,
    Sequences,
    TableShape,
)
from ..kernels.interface import Kernels
from ..scheduler.output import SchedulerOutput

# CUDA stages a transfer of up to this size from pageable memory without waiting for the stream. That costs
# the host less than pinned memory does.
_MAX_PAGEABLE_BYTES = 2**16

TableShapes = dict[AttentionBackend, list[TableShape]]
Tables = dict[AttentionBackend, Sequence[Ints]]


class BatchShape:
    """The layout of a packed batch. A CUDA graph has a fixed one, and serves every batch that fits in it."""

    def __init__(
        self,
        num_tokens: int,
        has_prefill: bool,
        tables: TableShapes,
        max_decode_len: int = 0,
        half_tables: Sequence[TableShapes] = (),
    ) -> None:
        self.num_tokens, self.has_prefill, self.tables = num_tokens, has_prefill, tables
        self.max_decode_len = max_decode_len  # see `Sequences`
        self.half_tables = half_tables  # with two-batch overlap, each half has tables of its own too
        # The buffer holds the tokens, their positions, their rows, and then each back end's tables.
        self.sizes = [num_tokens] * 3 + [math.prod(shape) for shape in chain(*tables.values())]
        for of_half in half_tables:
            self.sizes += [math.prod(shape) for shape in chain(*of_half.values())]
        self.sections, self.buffer_size = [], 0
        for size in self.sizes:
            self.sections.append(slice(self.buffer_size, self.buffer_size + size))
            self.buffer_size += -(-size // 4) * 4  # Triton recompiles for a pointer not aligned to 16 bytes

    def unpack(self, buffer: Tensor, page_table: Tensor, sequences: Sequences) -> ForwardBatch:
        """Returns a batch whose tensors are views of `buffer`."""
        views = (buffer[section] for section in self.sections)
        tokens, positions, rows = next(views), next(views), next(views)

        def take(tables: TableShapes) -> dict[AttentionBackend, list[Tensor]]:
            return {
                backend: [next(views).view(shape) for shape in shapes] for backend, shapes in tables.items()
            }

        batch = ForwardBatch(tokens, positions, rows, take(self.tables), page_table, sequences)
        if self.half_tables:
            halves = zip(halves_of(self.num_tokens), self.half_tables, strict=True)
            batch.halves = [HalfBatch(half, take(tables), sequences.within(half)) for half, tables in halves]
        return batch


@dataclass
class HostBatch:
    """A step's inputs as numpy arrays, before they are packed and copied to the device."""

    tokens: Ints
    sequences: Sequences
    tables: Tables
    arrays: list[Ints]  # everything that is packed, in the order of `BatchShape.sections`
    # With DP attention, the most tokens on any attention rank. All ranks replay the graph for that many.
    agreed_tokens: int = 0
    half_tables: Sequence[Tables] = ()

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

    def with_halves(self, num_tokens: int) -> "HostBatch":
        """Adds the tables for two-batch overlap. `num_tokens` includes a CUDA graph's padding.

        The whole batch keeps its own tables, because a draft head writes its KV for all tokens at once.
        """
        arrays, half_tables = list(self.arrays), []
        for half in halves_of(num_tokens):
            sequences = self.sequences.within(half)
            tables: Tables = {
                backend: backend.build_metadata(sequences) if len(sequences.rows) else [t[:0] for t in whole]
                for backend, whole in self.tables.items()
            }
            arrays += chain(*tables.values())
            half_tables.append(tables)
        return replace(self, arrays=arrays, half_tables=half_tables)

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
        shapes, *half_shapes = (
            {backend: [table.shape for table in tables] for backend, tables in each.items()}
            for each in (self.tables, *self.half_tables)
        )
        shape = BatchShape(len(self.tokens), self.has_prefill, shapes, half_tables=half_shapes)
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
