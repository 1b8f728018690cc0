"""Builds the batches of steps with speculative spans for the kernel tests, without a runner."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from twostroke.engine.kernels.attention.interface import ForwardBatch, Sequences


class SpeculativeStep(NamedTuple):
    """A step whose spans are (start, count) pairs, with one page-table row for each.

    The host takes each speculative span to start `slack` positions later than it does.
    """

    spans: list[tuple[int, int]]
    num_speculative: int
    max_decode_len: int
    slack: int = 0

    @property
    def num_tokens(self):
        return sum(count for _, count in self.spans)

    def sequences(self):
        starts, counts = np.array(self.spans, np.int32).T
        starts[: self.num_speculative] += self.slack
        columns = (
            counts.cumsum(dtype=np.int32) - counts,
            np.arange(len(counts), dtype=np.int32),
            starts,
            counts,
        )
        return Sequences(*columns, self.num_speculative, self.max_decode_len)

    def batch(self, backend, page_table, padding=None):
        """Returns the batch of an eager step, or with `padding` more tokens, that of a CUDA graph."""
        sequences, total = self.sequences(), self.num_tokens + (padding or 0)
        tables = list(backend.build_metadata(sequences))
        if padding is not None:
            num_decodes = int(sequences.is_decode.sum())
            counts = num_decodes + min(padding, 1), len(self.spans) - num_decodes
            shapes = backend.graph_table_shapes(total, *counts, self.max_decode_len)
            tables = [_padded(table, shape) for table, shape in zip(tables, shapes, strict=True)]
            sequences = Sequences.empty(self.max_decode_len)
        places = [
            (at, row) for row, (start, count) in enumerate(self.spans) for at in range(start, start + count)
        ]
        positions, rows = zip(*places, *[(0, len(page_table) - 1)] * (padding or 0), strict=True)

        def upload(values):
            return torch.from_numpy(np.ascontiguousarray(values, np.int32)).to(page_table.device)

        metadata = {backend: [upload(table) for table in tables]}
        return ForwardBatch(
            upload([0] * total), upload(positions), upload(rows), metadata, page_table, sequences
        )

    def batch_of_prefills(self, backend, page_table):
        """Returns the batch in which the same spans are ordinary ones, whose starts the host knows."""
        return SpeculativeStep(self.spans, 0, 0).batch(backend, page_table)


def with_shifted_rope(batch):
    """Gives each token the row of the RoPE table after its position's."""
    return replace(batch, rope_positions=batch.positions + 1)


def _padded(table, shape):
    padded = np.zeros(shape, np.int32)
    padded.reshape(-1)[: table.size] = table.ravel()
    return padded
