"""The MHA and GQA back end of deterministic mode on a GPU. `invariant/gpu.py` creates it.

A layer launches `attention/rope.py`, which treats every token alike. It then runs the decode jobs, their
merges and the prefill jobs of `jobs.py`, with the kernel of `hopper.py` or of `general.py`.
"""

from dataclasses import replace

from torch import Tensor

from ..attention.backend import check_head_size
from ..attention.interface import ForwardBatch, Ints, MhaBackend, MhaHeadShape, Rope, Sequences, TableShape
from ..attention.rope import rope_and_store
from ..attention.shape import LayerShape, layer_shape
from ..fp8_quant import as_storage_type
from ..interface import Kernels
from ..launch import new_rows, pdl_options, power_of_two, without_wgmma
from ..selection import triton_is_tested
from .general import _invariant_attention
from .jobs import JobPlanner, JobShape
from .merge import merge_splits
from .softmax import OPTIONS

if triton_is_tested():
    from .hopper import _invariant_attention_hopper

_HOPPER_ROWS = 64  # of one consumer
_GENERAL_PROGRAMS_PER_SM = 2


class InvariantMhaBackend(MhaBackend):
    """An `MhaBackend` whose result for a token has the same bits in any step."""

    def __init__(self, kernels: Kernels, is_tuned: bool, spec: MhaHeadShape) -> None:
        check_head_size(spec)
        self._kernels, self._spec = kernels, spec
        group, size = spec.num_heads // spec.num_kv_heads, power_of_two(spec.head_size)
        self._has_gluon = is_tuned and triton_is_tested() and 64 <= size <= 256 and group <= _HOPPER_ROWS
        if self._has_gluon:
            keys, per_sm = 128 if size <= 128 else 64, 1
            self._rows, prefill_rows = _HOPPER_ROWS, 2 * _HOPPER_ROWS
        else:  # a block's keys and values take at most 64 KB of shared memory, in float32 unless `is_tuned`
            keys, per_sm = min(64, (16384 if is_tuned else 8192) // size), _GENERAL_PROGRAMS_PER_SM
            self._rows = prefill_rows = max(32 if size <= 256 else 16, power_of_two(group))
        job = JobShape(spec.num_heads, group, spec.num_kv_heads, spec.head_size, keys)
        self._jobs: dict[int | None, JobShape] = {None: job}  # by sliding window
        self._planner = JobPlanner(job, self._rows // group, prefill_rows // group, per_sm * kernels.num_sms)

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints]:
        return self._planner.build_tables(sequences)

    def graph_table_shapes(
        self, num_tokens: int, num_decodes: int, num_prefills: int, max_decode_len: int = 0
    ) -> list[TableShape]:
        return self._planner.table_shapes(num_tokens, num_decodes, num_prefills, max_decode_len)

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
        if window not in self._jobs:
            self._jobs[window] = replace(self._jobs[None], window=window)
        shape, job = layer_shape(self._spec, kv, window), self._jobs[window]
        out = new_rows(qkv, len(qkv), job.heads * job.head_size)
        partials = self._planner.new_partials(batch, shape.page_size, len(decodes) > 0)
        tensors = qkv, as_storage_type(kv), kv_scales, sinks, out, batch.page_table
        arguments = *tensors, batch.page_table.stride(0), batch.positions
        if len(decodes):
            self._launch((*arguments, None, tuple(partials)), decodes, shape, job, is_prefill=False)
            merge_splits(out, merges, batch.positions, partials, job)
        if len(prefills):
            last_visible = self._spec.last_visible(batch)
            self._launch((*arguments, last_visible, tuple(partials)), prefills, shape, job, is_prefill=True)
        return out

    def _launch(
        self, arguments: tuple[object, ...], jobs: Tensor, shape: LayerShape, job: JobShape, is_prefill: bool
    ) -> None:
        programs, size = len(jobs) * job.groups, shape.padded_size
        if not self._has_gluon:
            with without_wgmma():
                _invariant_attention[(programs,)](
                    *(*arguments, jobs, shape, job, self._rows),
                    num_warps=4 if self._rows * size <= 4096 else 8,
                    num_stages=2,
                    **OPTIONS,
                    **pdl_options(jobs.device),
                )
            return
        query_stages = 2 if size <= 128 else 1
        if is_prefill:
            config = 2, 2**15 // (job.keys * size), query_stages, 208 if self._spec.has_fp8_cache else 224
        else:
            config = 1, 3 * 2**14 // (job.keys * size), query_stages, 232
        _invariant_attention_hopper[(min(programs, self._kernels.num_sms),)](
            *(*arguments, jobs, len(jobs), shape, job, *config),
            maxnreg=168 if is_prefill else 184,
            launch_pdl=True,
            **OPTIONS,
        )
