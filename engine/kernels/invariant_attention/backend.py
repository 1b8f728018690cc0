"""The MHA and GQA back end of deterministic mode on a GPU. `invariant/gpu.py` creates it.

A layer launches `attention/rope.py`, which treats every token alike. It then runs the decode jobs, their
merges and the prefill jobs of `jobs.py`, with the Hopper kernels or that of `general.py`.
"""

from dataclasses import replace

from torch import Tensor

from ..attention.backend import check_head_size
from ..attention.interface import ForwardBatch, Ints, MhaBackend, MhaHeadShape, Rope, Sequences, TableShape
from ..attention.metadata import tokens_per_program
from ..attention.rope import rope_and_store
from ..attention.shape import LayerShape, layer_shape
from ..fp8_quant import as_storage_type
from ..interface import Kernels
from ..launch import new_rows, pdl_options, power_of_two, without_wgmma
from ..selection import triton_is_tested
from .general import _invariant_attention
from .jobs import JobPlanner, JobShape, Partials
from .merge import merge_splits
from .softmax import OPTIONS

if triton_is_tested():
    from ..attention.hopper_backend import supports
    from .hopper_decode import _invariant_decode_hopper
    from .hopper_prefill import _invariant_prefill_hopper

_HOPPER_PREFILL_ROWS = 128
_PROGRAMS_PER_SM = 2  # this many decode programs keep enough loads in flight to use the full bandwidth


class InvariantMhaBackend(MhaBackend):
    """An `MhaBackend` whose result for a token has the same bits in any step."""

    def __init__(self, kernels: Kernels, is_tuned: bool, spec: MhaHeadShape) -> None:
        check_head_size(spec)
        self._kernels, self._spec = kernels, spec
        group, size = spec.num_heads // spec.num_kv_heads, power_of_two(spec.head_size)
        self._has_gluon = is_tuned and triton_is_tested() and supports(spec)
        if self._has_gluon:
            keys, self._rows = 128 if size <= 128 else 64, _HOPPER_PREFILL_ROWS
        else:  # a block's keys and values take at most 64 KB of shared memory, in float32 unless `is_tuned`
            keys = min(64, (16384 if is_tuned else 8192) // size)
            self._rows = max(32 if size <= 128 else 16, power_of_two(group))
        self._job = JobShape(spec.num_heads, group, spec.num_kv_heads, spec.head_size, keys)
        self._jobs_by_window: dict[int | None, JobShape] = {}
        self._planner = JobPlanner(self._job, self._rows // group, _PROGRAMS_PER_SM * kernels.num_sms)

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints]:
        return self._planner.build_tables(sequences, self._decode_tokens(sequences.max_decode_len))

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        tokens = self._decode_tokens(max_decode_len)
        return self._planner.table_shapes(num_tokens, num_decodes, num_prefills, max_decode_len, tokens)

    def rope_and_store(
        self, qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, kv_scales: Tensor | None
    ) -> None:
        rope_and_store(qkv, kv, batch, rope, kv_scales, layer_shape(self._spec, kv, None), is_invariant=True)

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        decodes, merges, prefills = batch.attention_metadata[self]
        if window not in self._jobs_by_window:
            self._jobs_by_window[window] = replace(self._job, window=window)
        shape, job = layer_shape(self._spec, kv, window), self._jobs_by_window[window]
        out = new_rows(qkv, len(qkv), job.heads * job.head_size)
        partials = self._planner.new_partials(batch, shape.page_size, len(decodes) > 0)
        tensors = qkv, as_storage_type(kv), kv_scales, sinks, out, batch.page_table
        arguments = *tensors, batch.page_table.stride(0), batch.positions
        if len(decodes):
            self._decode(arguments, partials, decodes, shape, job, batch.sequences.max_decode_len)
            merge_splits(out, merges, batch.positions, partials, job)
        if len(prefills):
            self._prefill((*arguments, self._spec.last_visible(batch)), partials, prefills, shape, job)
        return out

    def _decode(
        self,
        arguments: tuple[object, ...],
        partials: Partials,
        jobs: Tensor,
        shape: LayerShape,
        job: JobShape,
        max_decode_len: int,
    ) -> None:
        if not self._has_gluon:
            self._launch_general((*arguments, None, tuple(partials)), jobs, shape, job)
            return
        queries = max(8, power_of_two(self._decode_tokens(max_decode_len) * job.group))
        _invariant_decode_hopper[(len(jobs) * job.groups,)](
            *(*arguments, tuple(partials), jobs, shape, job, queries),
            maxnreg=168,  # so that an SM holds three programs
            launch_pdl=True,
            **OPTIONS,
        )

    def _prefill(
        self,
        arguments: tuple[object, ...],
        partials: Partials,
        jobs: Tensor,
        shape: LayerShape,
        job: JobShape,
    ) -> None:
        if not self._has_gluon:
            self._launch_general((*arguments, tuple(partials)), jobs, shape, job)
            return
        _invariant_prefill_hopper[(min(len(jobs) * job.groups, self._kernels.num_sms),)](
            *(*arguments, jobs, len(jobs), shape, job),
            maxnreg=168,  # a third of the SM's registers for each warpgroup, which they then share out
            launch_pdl=True,
            **OPTIONS,
        )

    def _decode_tokens(self, max_decode_len: int) -> int:
        """Returns the most tokens of a decode tile. On Hopper a thread has 32 registers for results."""
        if not self._has_gluon:
            return self._rows // self._job.group
        max_queries = min(32, 4096 // power_of_two(self._job.head_size))
        return tokens_per_program(max_decode_len, self._job.group, max_queries)

    def _launch_general(
        self, arguments: tuple[object, ...], jobs: Tensor, shape: LayerShape, job: JobShape
    ) -> None:
        with without_wgmma():
            _invariant_attention[(len(jobs) * job.groups,)](
                *(*arguments, jobs, shape, job, self._rows),
                num_warps=4 if self._rows * shape.padded_size <= 4096 else 8,
                num_stages=2,
                **OPTIONS,
                **pdl_options(jobs.device),
            )
