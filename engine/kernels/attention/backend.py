"""The Triton attention back end for MHA and GQA, with cuDNN for long prompts.

A back end chooses the kernels' launch parameters, builds the tables of `metadata.py`, and launches the
kernels of `decode.py`, `prefill.py` and `cudnn.py`. The parameters are tuned for 16-bit models on
Hopper. Every other GPU and dtype gets small blocks, which fit any shared memory.
"""

import numpy as np
import torch
from torch import Tensor

from ....common.errors import SetupError
from ..interface import Kernels
from ..launch import new_rows, power_of_two
from . import cudnn, decode, metadata, prefill, rope
from .interface import AttentionBackend, ForwardBatch, Ints, MhaHeadShape, Sequences, TableShape
from .metadata import KernelConfig

_SHORT_STEP_TOKENS = 256  # with no more tokens than this, tiles of the usual size would not fill the GPU


class _TritonBackend(AttentionBackend):
    """Builds the metadata that both kinds share: KV splits for decode, and tiles for prefill."""

    target_splits: int  # the number of KV splits that fills the GPU
    _group_size: int  # the number of query heads that share a program
    _decode: KernelConfig
    _prefill: KernelConfig
    _short_prefill: KernelConfig | None = None  # smaller tiles, for steps that have little work

    def build_metadata(self, sequences: Sequences) -> tuple[Ints, Ints, Ints]:
        """Returns the step's KV splits, split reductions and prefill tiles.

        Prefill spans are handled in plain lists, which beat NumPy for so few items. An idle GPU may be
        waiting for the result.
        """
        columns, prefills = [column.tolist() for column in sequences], []
        for first, row, start, count in zip(*columns, strict=True):
            if count > 1:
                skipped, keys_done = self._cudnn_share(start, count)
                prefills.append((first + skipped, row, start + skipped, count - skipped, keys_done))
        tile_tokens = self._prefill_config(sum(columns[3]), sequences).block_rows // self._group_size
        tiles = metadata.build_prefill_tiles(prefills, tile_tokens)
        if len(prefills) == len(sequences.rows):
            return *metadata.NO_DECODES, tiles
        if prefills:
            sequences = Sequences(*(column[sequences.query_lens == 1] for column in sequences))
        return *metadata.build_kv_splits(sequences, self._decode.block_keys, self.target_splits), tiles

    def graph_table_shapes(self, num_tokens: int, num_decodes: int, num_prefills: int) -> list[TableShape]:
        """Returns the largest shapes of the three tables. Each prefill span may add one partial tile."""
        num_splits = min(num_decodes + self.target_splits, num_tokens * metadata.MAX_KV_SPLITS)
        num_tiles = num_tokens // (self._prefill_config(num_tokens).block_rows // self._group_size)
        return [
            (num_splits if num_decodes else 0, metadata.SPLIT_COLUMNS),
            (min(num_decodes, self.target_splits), metadata.REDUCTION_COLUMNS),
            (num_tiles + num_prefills if num_prefills else 0, metadata.TILE_COLUMNS),
        ]

    def _cudnn_share(self, start: int, count: int) -> tuple[int, int]:
        """Returns how many of a prefill span's first tokens, and of its context's first keys, cuDNN takes."""
        return 0, 0

    def _prefill_config(self, num_tokens: int, sequences: Sequences | None = None) -> KernelConfig:
        """Returns the prefill kernel's launch parameters for a step.

        Small tiles read the keys more often, so only short steps and short contexts get them.

        Padding a step to a graph's size never selects a smaller tile than the metadata was built for.
        """
        is_short = num_tokens <= _SHORT_STEP_TOKENS
        if sequences is not None and len(sequences.rows) and num_tokens >= cudnn.MIN_TOKENS:
            is_short = (sequences.context_lens + sequences.query_lens).max() < cudnn.MIN_TOKENS
        return self._short_prefill if is_short and self._short_prefill else self._prefill


class TritonMhaBackend(_TritonBackend):
    """The `MhaBackend` of a GPU."""

    rope_and_store = staticmethod(rope.rope_and_store)

    def __init__(self, kernels: Kernels, is_tuned: bool, spec: MhaHeadShape) -> None:
        if spec.head_size not in (16, 32, 64, 128, 256, 512):
            raise SetupError(
                "on a GPU head_dim must be 16, 32, 64, 128, 256 or 512, "
                f"not {spec.head_size}; use --device cpu"
            )
        self._kernels, self._spec, self._total_sms = kernels, spec, kernels.num_sms
        self._group_size = spec.num_heads // spec.num_kv_heads
        self.target_splits = max(1, 4 * kernels.num_sms // spec.num_kv_heads)
        # cuDNN and the special decode configurations are used only for shapes that were benchmarked.
        self._is_benchmarked = is_tuned and spec.head_size <= 128
        min_rows = power_of_two(self._group_size)  # a tile holds at least one token
        if self._is_benchmarked:
            self._decode, self._prefill = KernelConfig(64, 4, 2), KernelConfig(128, 8, 3, max(128, min_rows))
            self._short_prefill = KernelConfig(64, 4, 2, max(64, min_rows))
        elif is_tuned and spec.head_size == 256:  # each large head gets the largest tile that fits
            self._decode, self._prefill = KernelConfig(32, 4, 3), KernelConfig(32, 8, 3, max(128, min_rows))
        elif is_tuned:  # with 64 rows Triton would choose WGMMA, whose accumulator of 512 columns spills
            self._decode, self._prefill = KernelConfig(16, 4, 3), KernelConfig(32, 8, 3, max(32, min_rows))
        elif spec.head_size == 512:
            self._decode, self._prefill = KernelConfig(16, 4, 2), KernelConfig(16, 4, 2, max(16, min_rows))
        else:
            self._decode, self._prefill = KernelConfig(32, 4, 2), KernelConfig(32, 4, 2, max(32, min_rows))

    def warmup_spans(self, max_tokens: int, context_length: int) -> list[tuple[int, int]]:
        """Returns one later chunk of a long prompt, if cuDNN would take part of its context."""
        starts = 2 * cudnn.CONTEXT_BLOCK, cudnn.CONTEXT_BLOCK
        spans = [(start, min(max_tokens, context_length - start)) for start in starts]
        return [span for span in spans if self._cudnn_share(*span)[1]][:1]

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        num_tokens, heads, lse = len(qkv), self._spec.num_heads, None
        out, sequences = new_rows(qkv, num_tokens, heads * qkv.shape[2]), batch.sequences
        for span in np.flatnonzero(sequences.query_lens >= cudnn.MIN_TOKENS):
            first, row, start, count = (int(column[span]) for column in sequences)
            leading, context_keys = self._cudnn_share(start, count)
            if leading == num_tokens:
                return cudnn.attend_leading(qkv, heads)
            if leading:
                out[first : first + leading] = cudnn.attend_leading(qkv[first : first + leading], heads)
            if context_keys:
                lse = qkv.new_empty(num_tokens, heads, dtype=torch.float32) if lse is None else lse
                own, pages = slice(first, first + count), batch.page_table[row, : context_keys // kv.shape[3]]
                cudnn.attend_context(qkv[own, :heads], kv, kv_scales, pages, out[own], lse[own])
        (splits, reductions, tiles), softcap = batch.attention_metadata[self], self._spec.softcap
        if len(splits):
            config = self._decode_config(num_tokens)
            decode.attend(qkv, kv, kv_scales, out, batch, splits, reductions, config, window, sinks, softcap)
        if len(tiles):
            config = self._prefill_config(num_tokens, sequences)
            prefill.attend(
                qkv, kv, kv_scales, out, lse, batch.page_table, tiles, config, window, sinks, softcap
            )
        return out

    def _cudnn_share(self, start: int, count: int) -> tuple[int, int]:
        """Returns how many of the span's first tokens, and of its context's first keys, cuDNN takes.

        cuDNN is called without a sliding window, so it gets only tokens that no window affects. Its result
        for a prompt's first tokens is final, so it does not get those if there are sinks to add.
        It gets nothing if the scores have a soft cap.
        """
        if not self._is_benchmarked or self._spec.softcap:
            return 0, 0
        window = self._spec.min_window
        if start == 0:
            return (0 if self._spec.has_sinks else cudnn.num_leading_tokens(min(count, window or count))), 0
        return 0, (0 if window else cudnn.num_context_keys(start, count, self._spec.num_heads))

    def _decode_config(self, num_tokens: int) -> KernelConfig:
        """Returns the decode kernel's launch parameters for a step.

        The result's `block_keys` must divide that of `self._decode`, by which the splits were cut.
        """
        if self._is_benchmarked and self._kernels.num_sms < self._total_sms:
            return KernelConfig(32, 2, 3)  # on part of a GPU the SMs are the limit; each holds more of these
        if self._is_benchmarked and 32 < num_tokens <= 112:
            return self._decode._replace(num_stages=3)  # so that the last few splits keep the memory bus busy
        return self._decode
