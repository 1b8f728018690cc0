"""Tests the copy of a step's attention tables to the device, where the kernels read them without strides."""

import numpy as np
import pytest
import torch

from twostroke.engine.kernels.attention.interface import Sequences
from twostroke.engine.runner.input_batch import HostBatch, upload

ROWS = [[0, 1, 2], [3, 4, 5]]
TABLES = {
    "row-major": np.array(ROWS, np.int32),
    "column-major": np.array(ROWS, np.int32, order="F"),
    "strided": np.array(ROWS, np.int32).repeat(2, 1)[:, ::2],
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_of_any_layout_reaches_the_device_in_row_major_order(table):
    backend, tokens, page_table = object(), np.zeros(1, np.int32), torch.zeros(1, 1, dtype=torch.int32)
    host = HostBatch(tokens, Sequences.empty(), {backend: [table]}, [tokens, tokens, tokens, table])
    (packed,) = host.to_device(page_table).attention_metadata[backend]
    for copy in packed, upload(table, page_table.device):
        assert copy.is_contiguous() and copy.tolist() == ROWS
