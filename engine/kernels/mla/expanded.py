"""MLA prefill on expanded heads in plain Triton: a GEMM that expands cached latents, and flash attention.

With DeepSeek's sizes, a query and a key cost 320 multiply-adds in each head here, and 1,088 on the latent.
The keys of the step's own tokens are expanded from the cache like those of their context, so attention always
sees the values that the cache holds. On Hopper, `expanded_hopper.py` replaces the attention kernel.

A row of the `workspace` holds one token: the keys of all heads, the values of all heads, and the RoPE key
that the heads share. `metadata.py` describes the tables. Scores and log-sum-exps (`lse`) are in base 2.
"""

import math

import triton.language as tl
from torch import Tensor

from ..attention.metadata import KernelConfig
from ..fp8_quant import load_widened
from ..launch import Tiling, kernel, pdl_launch_and_wait, pdl_options
from .interface import MlaHeadShape, MlaWeights
from .metadata import BLOCK_TOKENS
from .paged_cache import find_entries, rope_keys

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_EXPAND_PROGRAMS_PER_SM = 2


@kernel
def _mla_expand(
    cache_ptr: tl.tensor,
    kv_up_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    kv_scale: float,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies blocks of cached latents by `kv_up`, [WIDTH, RANK], into `workspace`, [keys, WIDTH + ROPE].

    The programs loop over the jobs, whose number a CUDA graph does not know. A context's last block is filled
    with copies of its last token, so that attention can read whole blocks.
    """
    dtype: tl.constexpr = workspace_ptr.dtype.element_ty
    tiles: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    within, rotary = tl.arange(0, _BLOCK_TOKENS), tl.arange(0, ROPE)[None, :]
    num_jobs = tl.load(blocks_ptr + 3) * tiles
    pdl_launch_and_wait(PDL)
    for job in range(tl.program_id(0), num_jobs, tl.num_programs(0)):
        block, outputs = blocks_ptr + job // tiles * 4, job % tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        positions = tl.minimum(tl.load(block + 1) + within, tl.load(block + 2) - 1)
        pages_ptr = table_ptr + tl.load(block) * table_stride
        entries = find_entries(cache_ptr, pages_ptr, positions, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)[:, None]
        acc = tl.zeros((_BLOCK_TOKENS, BLOCK_N), tl.float32)
        for start in range(0, RANK, BLOCK_K):
            inputs = start + tl.arange(0, BLOCK_K)
            weights = tl.load(kv_up_ptr + tl.minimum(outputs, WIDTH - 1) * RANK + inputs[:, None])
            acc = tl.dot(load_widened(entries + inputs[None, :], dtype), weights, acc, input_precision="ieee")
        targets = workspace_ptr + (within + job // tiles * _BLOCK_TOKENS)[:, None] * (WIDTH + ROPE)
        tl.store(targets + outputs, acc * kv_scale, outputs < WIDTH)
        if job % tiles == 0:
            tl.store(targets + WIDTH + rotary, tl.load(rope_keys(entries, RANK, dtype) + rotary))


def expand(
    shape: MlaHeadShape,
    cache: Tensor,
    weights: MlaWeights,
    workspace: Tensor,
    key_blocks: Tensor,
    page_table: Tensor,
    tiling: Tiling,
    num_sms: int,
) -> None:
    """Fills `workspace` with the keys and values of one pass's `key_blocks`."""
    width, rank = weights.kv_up.shape
    programs = min(len(key_blocks) * -(-width // tiling.block_n), _EXPAND_PROGRAMS_PER_SM * num_sms)
    _mla_expand[(programs,)](
        *(cache, weights.kv_up, workspace, key_blocks, page_table, page_table.stride(0), weights.kv_scale),
        *(width, rank, shape.rope_size, cache.shape[1], *cache.stride()[:2]),
        *(tiling.block_n, min(tiling.block_k, rank)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(cache.device),
    )


@kernel
def _mla_expanded_attention(
    queries_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends `ROWS` of a tile's `queries`, [tokens, HEADS, NOPE + ROPE], in one head.

    It writes `out`, [tokens, HEADS, VALUE], and `lse`, [tokens, HEADS], from which a later pass resumes. The
    keys are multiplied in pieces, because a block's width must be a power of two and GLM's NOPE is 192.
    """
    piece: tl.constexpr = NOPE & -NOPE
    width: tl.constexpr = HEADS * (NOPE + VALUE)
    entry, head, skipped = tiles_ptr + tl.program_id(1) * 8, tl.program_id(0), tl.program_id(2) * ROWS
    count, position = tl.load(entry + 1) - skipped, tl.load(entry + 2) + skipped
    pdl_launch_and_wait(PDL)
    if count <= 0:
        return
    offsets, features = tl.arange(0, ROWS), tl.arange(0, piece)[None, :]
    rotary, outputs = tl.arange(0, ROPE)[None, :], tl.arange(0, VALUE)[None, :]
    tokens, is_token = (tl.load(entry) + skipped + offsets).to(tl.int64), offsets < count
    own = queries_ptr + tokens[:, None] * QUERY_STRIDE + head * (NOPE + ROPE)
    queries: tl.tuple = ()
    for start in tl.static_range(0, NOPE, piece):
        queries += (tl.load(own + start + features, is_token[:, None], 0.0),)
    rotated = tl.load(own + NOPE + rotary, is_token[:, None], 0.0)
    slots, resumes = tokens * HEADS + head, offsets < tl.load(entry + 5) * count
    targets = out_ptr + slots[:, None] * VALUE + outputs
    acc, row_sum = tl.load(targets, resumes[:, None], 0.0).to(tl.float32), resumes.to(tl.float32)
    row_max = tl.load(lse_ptr + slots, resumes, -1e30)
    first_row, end = tl.load(entry + 3), tl.minimum(tl.load(entry + 4), position + ROWS)
    seen_by_all = tl.maximum(tl.minimum(position, end), 0) // KEYS * KEYS
    for masked in tl.static_range(2):
        for block in range(seen_by_all if masked else 0, end if masked else seen_by_all, KEYS):
            positions = block + tl.arange(0, KEYS)
            rows = workspace_ptr + (first_row + positions)[:, None] * (width + ROPE)
            scores = tl.dot(rotated, tl.trans(tl.load(rows + width + rotary)), input_precision="ieee")
            for index in tl.static_range(NOPE // piece):
                keys = tl.load(rows + head * NOPE + index * piece + features)
                scores = tl.dot(queries[index], tl.trans(keys), scores, input_precision="ieee")
            if masked:
                scores = tl.where(positions[None, :] <= position + offsets[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
            weights, alpha = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
            values = tl.load(rows + HEADS * NOPE + head * VALUE + outputs)
            acc = tl.dot(weights.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
            row_sum, row_max = row_sum * alpha + tl.sum(weights, 1), new_max
    row_sum = tl.where(is_token, row_sum, 1.0)
    tl.debug_barrier()  # threads may share an item, and none may write it before all have read it
    tl.store(targets, acc / row_sum[:, None], is_token[:, None])
    tl.store(lse_ptr + slots, row_max + tl.log2(row_sum), is_token)


def attend(
    shape: MlaHeadShape,
    queries: Tensor,
    workspace: Tensor,
    out: Tensor,
    lse: Tensor,
    tiles: Tensor,
) -> None:
    """Attends one pass's `tiles` to the keys in `workspace`, in blocks that fit any GPU's shared memory."""
    config = KernelConfig(32, 4, 2, 64) if queries.itemsize == 2 else KernelConfig(16, 4, 2, 32)
    _mla_expanded_attention[(shape.num_heads, len(tiles), BLOCK_TOKENS // config.block_rows)](
        *(queries, workspace, out, lse, tiles, shape.scale * math.log2(math.e), shape.num_heads),
        *(shape.nope_size, shape.rope_size, shape.value_size, queries.stride(0)),
        *(config.block_rows, config.block_keys),
        **config.launch_options(out.device),
    )
