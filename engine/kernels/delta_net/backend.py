"""The Triton back end of Gated DeltaNet. It builds a step's tables, and launches the kernels that they need.

`decode.py` runs spans of one token, and `prefill.py` longer ones. `stepwise.py` runs the decode spans of a
step that has speculative spans, and every span in deterministic mode.

The tables are int32, and a row of zeros is padding. `step_tables.py` describes the last two. The others are:

- `decodes` and `prefills`: a span's first token, page-table row, first position and number of tokens.
- `chunks`: a chunk's first token, its span's row and first position, its number of tokens, its offset within
  the span, and the span's number of tokens.
- `arrivals` is zeros, [decodes, state heads]. In it, `hopper_decode.py` counts the value heads that have read
  their state head's convolution inputs.
"""

import numpy as np
from torch import Tensor

from ....common.errors import SetupError
from ..attention.interface import ForwardBatch, Ints, Sequences, TableShape
from ..launch import new_rows, pdl_options, power_of_two, without_wgmma
from ..selection import triton_is_tested
from . import prefill, step_tables, stepwise
from .decode import _delta_net_decode
from .interface import DeltaNetBackend, DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from .paged_state import StateLayout

if triton_is_tested():
    from . import hopper_decode, hopper_scan

_SPAN_COLUMNS, _CHUNK_COLUMNS = 4, 6  # the kernels' sources repeat these numbers
_HEAD_SIZES = (16, 32, 64, 128)
_MAX_CONV_WIDTH = 16


class TritonDeltaNetBackend(DeltaNetBackend):
    """The `DeltaNetBackend` of a GPU. Without the tuned kernels it uses tiles that fit any shared memory."""

    def __init__(
        self, num_sms: int, is_tuned: bool, shape: DeltaNetShape, is_invariant: bool = False
    ) -> None:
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
        self._shape, self._is_invariant = shape, is_invariant
        self._sizes = shape.num_heads, shape.group_size, shape.value_heads, shape.key_size, shape.value_size
        self._is_tuned, self._chunk_tokens = is_tuned, 64 if is_tuned else 32
        self._has_gluon = is_tuned and triton_is_tested() and min(shape.key_size, shape.value_size) >= 64
        # Hopper's decode kernel has half the latency, but a tenth less throughput. So it gets the steps whose
        # programs all run at once, two on an SM.
        self._max_hopper_decodes = 2 * num_sms // shape.value_heads if self._has_gluon else 0

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, ...]:
        is_decode = sequences.is_decode
        is_stepwise = is_decode & (sequences.max_decode_len > 0) | self._is_invariant
        spans, size = sequences.stacked(), self._chunk_tokens
        prefills = spans[~(is_decode | is_stepwise)]
        chunks = [
            (first + offset, row, start, min(count - offset, size), offset, count)
            for first, row, start, count in prefills.tolist()
            for offset in range(0, count, size)
        ]
        decodes = spans[is_decode & ~is_stepwise]
        arrivals = np.zeros((len(decodes), self._shape.num_heads), np.int32)
        tables = decodes, prefills, np.array(chunks, np.int32).reshape(-1, _CHUNK_COLUMNS), arrivals
        return *tables, *step_tables.build_tables(sequences, is_stepwise)

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        """Returns the largest shapes of the tables. Each prefill span may add one partial chunk."""
        taken = num_decodes if self._is_invariant or max_decode_len else 0, num_prefills * self._is_invariant
        num_decodes, num_prefills = num_decodes - taken[0], num_prefills - taken[1]
        num_chunks = num_tokens // self._chunk_tokens + num_prefills if num_prefills else 0
        spans = (num_decodes, _SPAN_COLUMNS), (num_prefills, _SPAN_COLUMNS)
        others = (num_chunks, _CHUNK_COLUMNS), (num_decodes, self._shape.num_heads)
        return [*spans, *others, *step_tables.graph_table_shapes(num_tokens, *taken)]

    def attend(
        self,
        inputs: DeltaNetInputs,
        weights: DeltaNetWeights,
        state: Tensor,
        batch: ForwardBatch,
        kept: Tensor | None = None,
    ) -> Tensor:
        shape, table, out = self._shape, batch.page_table, new_rows(inputs.z, *inputs.z.shape)
        decodes, prefills, chunks, arrivals, *stepwise_tables = batch.attention_metadata[self]
        paging = state, table, table.stride(0), len(table) - 1
        strides = shape.kept_width, *state.stride()[:2], state.shape[2]
        layout = StateLayout(*self._sizes, shape.channels, shape.conv_width, shape.is_kda, *strides)
        if len(stepwise_tables[0]):
            stepwise.attend(
                inputs, weights, kept, out, batch, stepwise_tables, paging, layout, self._has_gluon
            )
        if len(decodes):
            tensors = *inputs, *weights[:-1], out
            sizes = *paging, weights.eps, *(each.stride(0) for each in inputs), layout
            # Only a CUDA graph, whose `sequences` are empty, may use the Gluon kernel. The warm-up compiles
            # it when it captures the graphs, and would miss it in eager steps.
            if len(decodes) <= self._max_hopper_decodes and not len(batch.sequences.rows):
                hopper_decode._hopper_delta_net_decode[(len(decodes) * shape.value_heads,)](
                    *tensors, arrivals, decodes, *sizes, num_warps=8, maxnreg=128, launch_pdl=True
                )
            else:
                staging = weights.rate.new_empty(len(decodes), 2 * out.shape[1])
                rows = min(shape.value_size, 64)
                _delta_net_decode[(len(decodes) * shape.num_heads,)](
                    *(*tensors, staging, decodes, *sizes, power_of_two(shape.group_size), rows),
                    num_warps=rows // 8,
                    **pdl_options(out.device),
                )
        if len(prefills):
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
        layout: StateLayout,
    ) -> None:
        shape, size, (qkv, z, b, a) = self._shape, self._chunk_tokens, inputs
        pdl, by_head = pdl_options(out.device), (shape.value_heads, len(chunks))
        mixed, factors = qkv.new_empty(qkv.shape), qkv.new_empty(len(qkv), shape.value_heads, 2, size)
        decays, late_keys = weights.rate.new_empty(a.shape), qkv.new_empty(a.shape) if shape.is_kda else None
        prefill._delta_net_convolve[(shape.num_heads * (2 + shape.group_size), len(chunks))](
            qkv, weights.conv, mixed, chunks, *paging, qkv.stride(0), layout, size, num_warps=8, **pdl
        )
        tensors = mixed, b, a, weights.rate, weights.dt_bias, factors, decays
        sizes = b.stride(0), a.stride(0), layout, size
        if shape.is_kda:
            with without_wgmma():  # its GEMMs are small, and their operands are computed in registers
                prefill._kda_solve[by_head](*tensors, late_keys, chunks, *sizes, num_warps=8, **pdl)
        else:
            prefill._delta_net_solve[by_head](*tensors, chunks, *sizes, **pdl)
        if self._has_gluon and not shape.is_kda:
            hopper_scan._hopper_delta_net_scan[(out.shape[1] // hopper_scan.ROWS.value, len(spans))](
                mixed, factors, decays, out, spans, *paging, layout, launch_pdl=True
            )
        else:
            rows, stages = min(shape.value_size, 32), 2 if self._is_tuned else 1
            with without_wgmma():  # each GEMM waits for the one before
                prefill._delta_net_scan[(out.shape[1] // rows, len(spans))](
                    mixed,
                    factors,
                    decays,
                    late_keys,
                    out,
                    spans,
                    *paging,
                    layout,
                    size,
                    rows,
                    num_stages=stages,
                    **pdl,
                )
        prefill._delta_net_norm[by_head](
            out, z, weights.norm, chunks, weights.eps, z.stride(0), layout, size, num_warps=8, **pdl
        )
