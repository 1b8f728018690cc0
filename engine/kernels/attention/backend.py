"""Chooses the kernels and blocks for a step's attention on a GPU, and divides the step among them."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from ....common.errors import SetupError
from ..interface import AttentionMetadata, ForwardBatch, Sequences
from ..launch import new_rows, power_of_two
from ..selection import has_tuned_kernels
from . import cudnn, mla
from .decode import attend_pieces
from .metadata import NO_PIECES, Blocks, Tile, Tuning, cut_pieces, cut_tiles
from .prefill import attend_tiles

_SHORT_STEP = 256  # tokens, whose usual tiles would not fill the GPU


class GpuAttention:
    """Tuned on Hopper in 16 bits. Everything else gets small blocks, which fit any shared memory."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        heads: int,
        kv_heads: int,
        head: int,
        window: int | None = None,
    ) -> None:
        """`window` is the narrowest that `attend` will be given."""
        if head != power_of_two(head) or not 16 <= head <= 256:
            raise SetupError(
                f"on a GPU a head's size must be 16, 32, 64, 128 or 256, not {head}; use --device cpu"
            )
        self.num_sms = 4
        if device.type == "cuda":
            self.num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._tuned = has_tuned_kernels(device, dtype)
        group, target = heads // kv_heads, max(1, 4 * self.num_sms // kv_heads)

        def tile(rows: int, keys: int, warps: int, stages: int) -> Tile:
            return Tile(max(rows, power_of_two(group)), Blocks(keys, warps, stages))

        if self._tuned and head == 256:  # the largest tile that fits the registers; not measured
            self.tuning = Tuning(Blocks(32, 4, 3), target, tile(128, 32, 8, 3))
        elif self._tuned:
            self.tuning = Tuning(Blocks(64, 4, 2), target, tile(128, 128, 8, 3), tile(64, 64, 4, 2))
        else:
            self.tuning = Tuning(Blocks(32, 4, 2), target, tile(32, 32, 4, 2))
        self._heads, self._group, self._window, self._total_sms = heads, group, window, self.num_sms
        self._is_measured = self._tuned and head <= 128  # then cuDNN and special blocks take part

    @classmethod
    def for_latents(
        cls, device: torch.device, dtype: torch.dtype, heads: int, rank: int, rotary: int
    ) -> Self:
        """A group of heads that shares a program divides the work as a KV head does."""
        if any(
            size != power_of_two(size) or not 16 <= size <= most for size, most in ((rank, 512), (rotary, 64))
        ):
            raise SetupError(
                "on a GPU kv_lora_rank and qk_rope_head_dim must be powers of two from 16 up to 512 and 64, "
                f"not {rank} and {rotary}; use --device cpu"
            )
        group = min(heads, mla.HEADS_A_PROGRAM)
        groups = -(-heads // group)
        self = cls(device, dtype, groups * group, groups, rotary)
        piece = Blocks(32, 4, 3) if self._tuned else Blocks(16, 4, 2)
        tile = Tile(64, Blocks(32, 8, 2)) if self._tuned else Tile(16, piece)
        self.tuning, self._is_measured = Tuning(piece, max(1, 2 * self.num_sms // groups), tile), False
        return self

    def tile_tokens(self, tokens: int, sequences: Sequences | None = None) -> int:
        """In a step of so many."""
        return self._tile(tokens, sequences).rows // self._group

    def divide_attention(self, sequences: Sequences) -> AttentionMetadata:
        """Prompts are few and an idle GPU may wait for this, so they do without numpy's slow first calls."""
        columns, spans = [column.tolist() for column in sequences], []
        for first, row, start, count in zip(*columns, strict=True):
            if count > 1:
                opening, past = self._for_cudnn(start, count)
                spans.append((first + opening, row, start + opening, count - opening, past))
        tiles = cut_tiles(spans, self.tile_tokens(sum(columns[3]), sequences))
        if len(spans) == len(sequences.rows):
            return AttentionMetadata(*NO_PIECES, tiles)
        if spans:
            sequences = Sequences(*(column[sequences.counts == 1] for column in sequences))
        return AttentionMetadata(*cut_pieces(sequences, self.tuning), tiles)

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        tokens, heads, log_totals = len(qkv), self._heads, None
        out, sequences = new_rows(qkv, tokens, heads * qkv.shape[2]), batch.sequences
        for span in np.flatnonzero(sequences.counts >= cudnn.LEAST_TOKENS):
            first, row, start, count = (int(column[span]) for column in sequences)
            opening, past = self._for_cudnn(start, count)
            if opening == tokens:
                return cudnn.attend_opening(qkv, heads)
            if opening:
                out[first : first + opening] = cudnn.attend_opening(qkv[first : first + opening], heads)
            if past:
                log_totals = (
                    qkv.new_empty(tokens, heads, dtype=torch.float32) if log_totals is None else log_totals
                )
                own, pages = slice(first, first + count), batch.page_table[row, : past // kv.shape[3]]
                cudnn.attend_past(qkv[own, :heads], kv, kv_scales, pages, out[own], log_totals[own])
        if len(batch.pieces):
            attend_pieces(qkv, kv, kv_scales, out, batch, self._piece(tokens), window)
        if len(batch.tiles):
            attend_tiles(qkv, kv, kv_scales, out, log_totals, batch, self._tile(tokens, sequences), window)
        return out

    def attend_latent(
        self, queries: Tensor, cache: Tensor, batch: ForwardBatch, rank: int, scale: float
    ) -> Tensor:
        return mla.attend(queries, cache, batch, rank, scale, self.tuning)

    def _for_cudnn(self, start: int, count: int) -> tuple[int, int]:
        """A span's opening and its past. cuDNN is given no window."""
        if not self._is_measured:
            return 0, 0
        if start == 0:
            return cudnn.opening_of(min(count, self._window or count)), 0
        return 0, (0 if self._window else cudnn.past_of(start, count, self._heads))

    def _piece(self, tokens: int) -> Blocks:
        """Its keys must divide those by which the host has cut."""
        if self._is_measured and self.num_sms < self._total_sms:
            return Blocks(32, 2, 3)  # bound by the processors, each of which holds more of these
        if self._is_measured and 32 < tokens <= 112:
            return self.tuning.piece._replace(stages=3)  # so that the last few pieces keep the bus busy
        return self.tuning.piece

    def _tile(self, tokens: int, sequences: Sequences | None) -> Tile:
        """Small tiles read the keys more often. A graph's padded tokens never give a smaller one."""
        is_short = tokens <= _SHORT_STEP
        if sequences is not None and len(sequences.rows) and tokens >= cudnn.LEAST_TOKENS:
            is_short = (sequences.starts + sequences.counts).max() < cudnn.LEAST_TOKENS
        return self.tuning.small_tile if is_short and self.tuning.small_tile else self.tuning.tile
