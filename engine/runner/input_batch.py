"""Turns a plan into a step's input tensors, through one buffer and one copy."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import AttentionMetadata, ForwardBatch, Ints, Kernels, Sequences
from ..scheduler.output import SchedulerOutput


class Shape(NamedTuple):
    """The lengths of a batch's tables. A CUDA graph serves every batch that fits its shape."""

    tokens: int
    pieces: int
    merges: int
    tiles: int

    def sections(self) -> list[slice]:
        """Where each table lies in the buffer. Triton compiles anew for a pointer not aligned to 16 bytes."""
        sections, offset = [], 0
        for size in (*[self.tokens] * 3, self.pieces * 5, self.merges * 3, self.tiles * 5):
            sections.append(slice(offset, offset + size))
            offset += -(-size // 4) * 4
        return sections


@dataclass
class HostBatch:
    tokens: Ints
    positions: Ints
    rows: Ints
    sequences: Sequences
    work: AttentionMetadata

    @classmethod
    def of(cls, plan: SchedulerOutput, kernels: Kernels) -> "HostBatch":
        spans = plan.spans
        rows = np.array([span.row for span in spans], np.int32)
        starts = np.array([span.start for span in spans], np.int32)
        counts = np.array([len(span.tokens) for span in spans], np.int32)
        tokens = np.fromiter(chain.from_iterable([span.tokens for span in spans]), np.int32)
        sequences = Sequences(np.cumsum(counts, dtype=np.int32) - counts, rows, starts, counts)
        positions = np.arange(len(tokens), dtype=np.int32) + (starts - sequences.first_tokens).repeat(counts)
        return cls(tokens, positions, rows.repeat(counts), sequences, kernels.divide_attention(sequences))

    @property
    def shape(self) -> Shape:
        return Shape(len(self.tokens), *map(len, self.work))

    def packed(self, shape: Shape, scratch_row: int) -> Ints:
        """Padded up to `shape`, with tokens that write to the scratch row's page and that nothing reads."""
        sections = shape.sections()
        buffer = np.zeros(sections[-1].stop, np.int32)
        buffer[sections[2]] = scratch_row
        for section, table in zip(
            sections, (self.tokens, self.positions, self.rows, *self.work), strict=True
        ):
            buffer[section.start : section.start + table.size] = table.ravel()
        return buffer


def unpack(buffer: Tensor, shape: Shape, page_table: Tensor, sequences: Sequences) -> ForwardBatch:
    tokens, positions, rows, pieces, merges, tiles = (buffer[section] for section in shape.sections())
    work = pieces.view(-1, 5), merges.view(-1, 3), tiles.view(-1, 5)
    return ForwardBatch(tokens, positions, rows, *work, page_table, sequences)


def upload(array: Ints, device: torch.device, into: Tensor | None = None) -> Tensor:
    """Copies to the device without waiting for the work that is queued there."""
    if device.type == "cpu":
        return torch.from_numpy(array) if into is None else into.copy_(torch.from_numpy(array))
    pinned = torch.empty(array.shape, dtype=torch.int32, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True) if into is None else into.copy_(pinned, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Copies to the host without waiting. The copy may be read once the work queued so far has run."""
    return tensor.to("cpu", non_blocking=True)
