"""The Triton back end for sparse MLA (DeepSeek Sparse Attention), and the kernels of its indexer.

One kernel stores the indexer's keys, a second scores each token's context, and a third keeps the `top_k` best
tokens. Attention then takes the latent path of `backend.py`: every token, in prefill too, has a context of at
most `top_k` pages of one token each, and its selection is its page table. Only a prompt's first `top_k`
tokens can attend on expanded heads.

No kernel needs a size from the host that depends on the step's contents, so all of them run in CUDA graphs.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ....common.errors import SetupError
from ..attention.interface import ForwardBatch, Ints
from ..attention.metadata import KernelConfig
from ..fp8_quant import as_storage_type, load_widened, to_fp8
from ..interface import Kernels
from ..launch import kernel, kernel_for_any_rows, pdl_launch_and_wait, pdl_options
from .backend import TritonMlaBackend
from .interface import IndexerRope, MlaHeadShape, SparseMlaBackend

_SCORE_BYTES = 128 * 2**20  # a step whose scores need more is scored in several chunks of tokens
_CHUNK_MULTIPLE = 8  # keeps a chunk's pointers aligned, or Triton would compile again
_SCORE_PROGRAMS_PER_SM = 8
_SELECT_BLOCK = 2048  # the scores that one iteration of the top-k kernel reads
_OFFSET_UNIT = 16  # a selection counts in this many values, so that the compiler knows its loads are aligned


@kernel
def _index_rope_and_store(
    queries_ptr: tl.tensor,
    key_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_rows_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    cos_sin_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROTARY: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalises and rotates one token's `key`, [HEAD_DIM], and writes it to its page of `cache`.

    It also rotates the token's `queries`, [HEADS, HEAD_DIM], in place. Only the first ROTARY features rotate.
    """
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    pdl_launch_and_wait(PDL)
    position, row = tl.load(positions_ptr + token), tl.load(rows_ptr + token)
    page = tl.load(table_ptr + row * table_stride + position // PAGE_SIZE).to(tl.int64)
    rotates, partners = features < ROTARY, features ^ (1 if INTERLEAVED else ROTARY // 2)
    pairs = features // 2 if INTERLEAVED else features % (ROTARY // 2)
    angles = cos_sin_ptr + tl.load(cos_sin_rows_ptr + token) * ROTARY + pairs
    cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + ROTARY // 2, rotates, 0.0)
    sin = tl.where(features < partners, -sin, sin)

    key = tl.load(key_ptr + token * KEY_STRIDE + features).to(tl.float32)
    partner = tl.load(key_ptr + token * KEY_STRIDE + partners).to(tl.float32)
    mean = tl.sum(key) / HEAD_DIM
    factor = tl.rsqrt(tl.sum((key - mean) * (key - mean)) / HEAD_DIM + EPS)
    key = (key - mean) * factor * tl.load(weight_ptr + features) + tl.load(bias_ptr + features)
    partner = (partner - mean) * factor * tl.load(weight_ptr + partners) + tl.load(bias_ptr + partners)
    target = cache_ptr + page * PAGE_STRIDE + position % PAGE_SIZE * HEAD_DIM
    key = (key * cos + partner * sin).to(key_ptr.dtype.element_ty)
    if cache_ptr.dtype.element_ty.primitive_bitwidth == 8:
        key = to_fp8(key.to(tl.float32), cache_ptr.dtype.element_ty)
    tl.store(target + features, key)

    heads = queries_ptr + token * QUERY_STRIDE + tl.arange(0, HEADS)[:, None] * HEAD_DIM
    own = tl.load(heads + features[None, :], rotates[None, :], 0.0)
    others = tl.load(heads + partners[None, :], rotates[None, :], 0.0)
    tl.debug_barrier()  # no thread may write a feature before another has read it as a partner
    tl.store(heads + features[None, :], own * cos[None, :] + others * sin[None, :], rotates[None, :])


@kernel_for_any_rows
def _index_scores(
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scores_stride: int,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    rows: int,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `scores`, [rows, context], for the tokens whose context is longer than TOP_K.

    The grid is (token, share of the keys). In each aligned group of TOKENS tokens, the first token of a
    request also scores for the others of that request, so that a prefill reads the keys less often.
    """
    first, begin = tl.program_id(0), tl.program_id(1) * KEYS
    pdl_launch_and_wait(PDL)
    row = tl.load(rows_ptr + first)
    if (first % TOKENS != 0) & (tl.load(rows_ptr + tl.maximum(first - 1, 0)) == row):
        return
    group = first // TOKENS * TOKENS
    tokens = group + tl.arange(0, TOKENS)
    is_member = (tokens >= first) & (tl.load(rows_ptr + tokens, tokens < rows, -1) == row)
    lasts = tl.load(positions_ptr + tokens, is_member, -1)
    end = tl.max(lasts) + 1
    if end <= tl.maximum(begin, TOP_K):
        return
    vectors, features = tl.arange(0, TOKENS * HEADS), tl.arange(0, HEAD_DIM)[None, :]
    owners, heads = tl.minimum(group + vectors // HEADS, rows - 1).to(tl.int64), vectors % HEADS
    queries = tl.load(queries_ptr + (owners * QUERY_STRIDE + heads * HEAD_DIM)[:, None] + features)
    weights = tl.load(weights_ptr + owners * WEIGHT_STRIDE + heads).to(tl.float32)
    targets = scores_ptr + tokens.to(tl.int64)[None, :] * scores_stride
    for block in range(begin, end, tl.num_programs(1) * KEYS):
        positions = block + tl.arange(0, KEYS)
        read = tl.minimum(positions, end - 1)
        pages = tl.load(table_ptr + row * table_stride + read // PAGE_SIZE).to(tl.int64)
        sources = cache_ptr + (pages * PAGE_STRIDE + read % PAGE_SIZE * HEAD_DIM)[:, None] + features
        keys = load_widened(sources, queries.dtype)
        terms = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0) * weights[None, :]
        scores = tl.sum(tl.reshape(terms, (KEYS, TOKENS, HEADS)), 2)
        tl.store(targets + positions[:, None], scores, positions[:, None] <= lasts[None, :])


@kernel
def _load_sort_keys(scores_ptr: tl.tensor, positions: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """Loads scores as int32 numbers that sort in the same order. Both zeros give the same number."""
    scores = tl.load(scores_ptr + positions, is_valid, 0.0)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def _select_top_k(
    scores_ptr: tl.tensor,
    scores_stride: int,
    selected_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_UNITS: tl.constexpr,
    LATENT_UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one token's row of `selected`, [tokens, TOP_K]: the offsets of the best latents in the cache.

    A radix selection finds the TOP_K-th best score, one byte in each pass. A last pass writes the tokens that
    beat it, and the earliest of those that equal it, in the order of their positions.
    """
    token, bins = tl.program_id(0).to(tl.int64), tl.arange(0, 256)
    pdl_launch_and_wait(PDL)
    length, row = tl.load(positions_ptr + token) + 1, tl.load(rows_ptr + token)
    own = scores_ptr + token * scores_stride
    # A short context has no scores. They all read as 0, which is the threshold, and so every token is kept.
    num_scored = tl.where(length > TOP_K, length, 0)
    threshold, num_ties = length * 0, length * 0 + TOP_K
    if num_scored > 0:
        for byte in tl.static_range(4):
            counts = tl.zeros((256,), tl.int32)
            for block in range(0, num_scored, BLOCK):
                positions = block + tl.arange(0, BLOCK)
                is_candidate = positions < num_scored
                leading = _load_sort_keys(own, positions, is_candidate) >> (24 - 8 * byte)
                if byte == 0:
                    leading += 128  # the first byte is signed
                else:
                    is_candidate &= leading >> 8 == threshold
                counts += tl.histogram(leading & 255, 256, is_candidate)
            num_better = tl.sum(counts) - tl.cumsum(counts)
            digit = tl.sum((num_better >= num_ties).to(tl.int32))
            num_ties -= tl.sum(tl.where(bins > digit, counts, 0))
            threshold = threshold * 256 + digit - (128 if byte == 0 else 0)
    num_written = length * 0
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sort_keys = _load_sort_keys(own, at, at < num_scored)
        is_tie = (at < length) & (sort_keys == threshold)
        is_kept = (at < length) & (sort_keys > threshold) | is_tie & (
            tl.cumsum(is_tie.to(tl.int32)) <= num_ties
        )
        places = num_written + tl.cumsum(is_kept.to(tl.int32)) - 1
        pages = tl.load(table_ptr + row * table_stride + at // PAGE_SIZE, is_kept, 0).to(tl.int64)
        offsets = pages * PAGE_UNITS + at % PAGE_SIZE * LATENT_UNITS
        tl.store(selected_ptr + token * TOP_K + places, offsets, is_kept)
        num_written += tl.sum(is_kept.to(tl.int32))
        num_ties -= tl.sum(is_tie.to(tl.int32))


class TritonSparseMlaBackend(TritonMlaBackend, SparseMlaBackend):
    """The `SparseMlaBackend` of a GPU. Its selection is [tokens, top_k] offsets into a layer's cache."""

    def __init__(self, kernels: Kernels, is_tuned: bool, shape: MlaHeadShape) -> None:
        assert shape.indexer
        heads, head_size, self._top_k = shape.indexer
        if heads not in (16, 32, 64) or head_size not in (16, 32, 64, 128):
            raise SetupError(
                "on a GPU index_n_heads and index_head_dim must be powers of two from 16 up to 64 and 128, "
                f"not {heads} and {head_size}; use --device cpu"
            )
        super().__init__(kernels, is_tuned, shape)
        self._scoring = KernelConfig(64, 4, 3, 128) if is_tuned else KernelConfig(32, 4, 2, 64)

    def select_tokens(
        self,
        queries: Tensor,
        key: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        rope: IndexerRope,
    ) -> None:
        (num_tokens, heads, head_size), page_size, device = queries.shape, cache.shape[1], cache.device
        cache = as_storage_type(cache)
        entry_size = self._shape.entry_size(queries.itemsize // cache.itemsize)
        table, config = (batch.page_table, batch.page_table.stride(0)), self._scoring
        fuses = not self._kernels.is_batch_invariant  # a fused multiply-add could follow a token's place
        _index_rope_and_store[(num_tokens,)](
            *(queries, key, cache, batch.positions, batch.cos_sin_rows, batch.rows, *table, *rope),
            *(rope.cos_sin.shape[1], heads, head_size),
            *(queries.stride(0), key.stride(0), page_size, cache.stride(0)),
            enable_fp_fusion=fuses,
            **pdl_options(device),
        )
        scores = self._empty_scores(batch, page_size)
        batch.memo[self] = selected = scores.new_empty(num_tokens, self._top_k, dtype=torch.int64)
        for first in range(0, num_tokens, len(scores)):
            own, count = slice(first, first + len(scores)), min(len(scores), num_tokens - first)
            places = batch.positions[own], batch.rows[own], *table
            shares = -(-_SCORE_PROGRAMS_PER_SM * self._kernels.num_sms // count)
            _index_scores[(count, shares)](
                *(queries[own], weights[own], cache, scores, scores.stride(0), *places, count, self._top_k),
                *(heads, head_size, queries.stride(0), weights.stride(0), page_size, cache.stride(0)),
                *(config.block_rows // heads, config.block_keys),
                enable_fp_fusion=fuses,
                **config.launch_options(device),
            )
            _select_top_k[(count,)](
                *(scores, scores.stride(0), selected[own], *places, self._top_k, page_size),
                *(cache.stride(0) // _OFFSET_UNIT, entry_size // _OFFSET_UNIT, _SELECT_BLOCK),
                num_warps=8,
                **pdl_options(device),
            )

    def _num_expanded_tokens(self, start: int, count: int) -> int:
        """Expands only the tokens among a request's first `top_k`, which select their whole context."""
        return super()._num_expanded_tokens(start, max(0, min(count, self._top_k - start)))

    def _tokens_per_program(self, max_decode_len: int) -> int:
        """Returns 1, because each token has its own selection. Only the indexer reads the whole context."""
        return 1

    def _latent_contexts(self, tokens: Ints, rows: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        return tokens, np.minimum(lengths, self._top_k)

    def _latent_pages(self, cache: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Returns overlapping pages of one entry each, one at every offset that a selection can hold."""
        pages, page_size, entry_size = cache.shape
        last_offset = (pages - 1) * cache.stride(0) + (page_size - 1) * entry_size
        shape = last_offset // _OFFSET_UNIT + 1, 1, entry_size
        return cache.as_strided(shape, (_OFFSET_UNIT, entry_size, 1)), batch.memo[self]

    def _empty_scores(self, batch: ForwardBatch, page_size: int) -> Tensor:
        """Allocates [tokens of a chunk, longest context]. A CUDA graph must allow for any context."""
        _, _, starts, counts = batch.sequences
        longest = int((starts + counts).max()) if len(starts) else batch.page_table.shape[1] * page_size
        width = -(-longest // 16) * 16
        fitting = max(1, _SCORE_BYTES // (4 * width * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE
        return batch.tokens.new_empty(min(fitting, len(batch.tokens)), width, dtype=torch.float32)
