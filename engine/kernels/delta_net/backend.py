"""The Triton back end of Gated DeltaNet. It builds a step's tables, and launches the kernels that they need.

The three tables are int32, and a row of zeros is padding. Their columns are:

- `decodes` and `prefills`: a span's first token, page-table row, first position and number of tokens.
- `chunks`: a chunk's first token, its span's row and first position, its number of tokens, and its offset
  within the span.
"""

import numpy as np
from torch import Tensor

from ....common.errors import SetupError
from ..attention.interface import ForwardBatch, Ints, Sequences, TableShape
from ..launch import new_rows, pdl_options, power_of_two, without_wgmma
from . import prefill
from .decode import _delta_net_decode
from .interface import DeltaNetBackend, DeltaNetInputs, DeltaNetShape, DeltaNetWeights

_SPAN_COLUMNS, _CHUNK_COLUMNS = 4, 5  # the kernels' sources repeat these numbers
_HEAD_SIZES = (16, 32, 64, 128)
_MAX_CONV_WIDTH = 16


class TritonDeltaNetBackend(DeltaNetBackend):
    """The `DeltaNetBackend` of a GPU. Without the tuned kernels it uses tiles that fit any shared memory."""

    def __init__(self, is_tuned: bool, shape: DeltaNetShape) -> None:
        if shape.key_size not in _HEAD_SIZES or shape.value_size not in _HEAD_SIZES:
            fields = "linear_head_dim" if shape.is_kda else "linear_key_head_dim and linear_value_head_dim"
            raise SetupError(
                f"on a GPU {fields} must be 16, 32, 64 or 128, and this model has keys of {shape.key_size} "
                f"and values of {shape.value_size}; use --device cpu"
            )
        if shape.conv_width > _MAX_CONV_WIDTH:
            raise SetupError(
                f"on a GPU linear_conv_kernel_dim must be at most {_MAX_CONV_WIDTH}, not {shape.conv_width}; "
                "use --device cpu"
            )
        self._shape = shape
        self._sizes = shape.num_heads, shape.group_size, shape.key_size, shape.value_size
        self._chunk_tokens, self._scan_stages = (64, 2) if is_tuned else (32, 1)
        self._decode_rows, self._scan_rows = min(shape.value_size, 64), min(shape.value_size, 32)

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints]:
        spans, size = np.stack(sequences, 1), self._chunk_tokens
        prefills = spans[sequences.query_lens > 1]
        chunks = [
            (first + offset, row, start, min(count - offset, size), offset)
            for first, row, start, count in prefills.tolist()
            for offset in range(0, count, size)
        ]
        decodes = spans[sequences.query_lens == 1]
        return decodes, prefills, np.array(chunks, np.int32).reshape(-1, _CHUNK_COLUMNS)

    def graph_table_shapes(self, num_tokens: int, num_decodes: int, num_prefills: int) -> list[TableShape]:
        """Returns the largest shapes of the three tables. Each prefill span may add one partial chunk."""
        num_chunks = num_tokens // self._chunk_tokens + num_prefills if num_prefills else 0
        return [(num_decodes, _SPAN_COLUMNS), (num_prefills, _SPAN_COLUMNS), (num_chunks, _CHUNK_COLUMNS)]

    def attend(
        self, inputs: DeltaNetInputs, weights: DeltaNetWeights, state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        shape, table, out = self._shape, batch.page_table, new_rows(inputs.z, *inputs.z.shape)
        decodes, prefills, chunks = batch.attention_metadata[self]
        paging = state, table, table.stride(0), len(table) - 1
        layout = *self._sizes, shape.conv_width, state.stride(0), state.stride(1), state.shape[2]
        if len(decodes):
            staging = weights.rate.new_empty(len(decodes), 2 * out.shape[1])
            _delta_net_decode[(len(decodes) * shape.num_heads,)](
                *(*inputs, *weights[:-1], out, staging, decodes, *paging, weights.eps),
                *(each.stride(0) for each in inputs),
                *(*layout, power_of_two(shape.group_size), self._decode_rows, shape.is_kda),
                num_warps=self._decode_rows // 8,
                **pdl_options(out.device),
            )
        if len(prefills):
            # These GEMMs are small, and each waits for the one before, so WGMMA would gain little.
            with without_wgmma():
                self._prefill(inputs, weights, out, prefills, chunks, paging, layout)
        return out

    def _prefill(
        self,
        inputs: DeltaNetInputs,
        weights: DeltaNetWeights,
        out: Tensor,
        spans: Tensor,
        chunks: Tensor,
        paging: tuple[Tensor, Tensor, int, int],
        layout: tuple[int, ...],
    ) -> None:
        shape, size, (qkv, z, b, a) = self._shape, self._chunk_tokens, inputs
        pdl, is_exact, chunk_heads = (
            pdl_options(out.device),
            qkv.itemsize == 4,
            (len(chunks), shape.value_heads),
        )
        mixed, factors = qkv.new_empty(qkv.shape), qkv.new_empty(len(qkv), shape.value_heads, 2, size)
        decays, late_keys = weights.rate.new_empty(a.shape), qkv.new_empty(a.shape) if shape.is_kda else None
        prefill._delta_net_convolve[(len(chunks), shape.num_heads * (2 + shape.group_size))](
            qkv, weights.conv, mixed, chunks, *paging, qkv.stride(0), *layout, size, num_warps=8, **pdl
        )
        tensors, strides = (
            (mixed, b, a, weights.rate, weights.dt_bias, factors, decays),
            (b.stride(0), a.stride(0)),
        )
        if shape.is_kda:
            sizes = shape.num_heads, shape.key_size, shape.value_size
            prefill._kda_solve[chunk_heads](
                *tensors, late_keys, chunks, *strides, *sizes, size, is_exact, num_warps=8, **pdl
            )
        else:
            prefill._delta_net_solve[chunk_heads](
                *tensors, chunks, *strides, *self._sizes, size, is_exact, **pdl
            )
        prefill._delta_net_scan[(out.shape[1] // self._scan_rows, len(spans))](
            *(qkv, mixed, factors, decays, late_keys, out, spans, *paging),
            *(qkv.stride(0), *layout, size, self._scan_rows, is_exact),
            num_stages=self._scan_stages,
            **pdl,
        )
        prefill._delta_net_norm[chunk_heads](
            out,
            z,
            weights.norm,
            chunks,
            weights.eps,
            z.stride(0),
            shape.value_size,
            size,
            shape.is_kda,
            num_warps=8,
            **pdl,
        )
