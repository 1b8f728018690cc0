"""Split-KV attention on the latent in plain Triton, and the kernel that merges the splits.

Decode tokens and short chunks take this path. Their queries have absorbed the key up-projection, so all heads
read the same cached latent as both key and value. The merge applies the value up-projection. On Hopper,
`latent_hopper.py` replaces the attention kernel. `metadata.py` describes the tables. Scores and log-sum-exps
(`lse`) are in base 2.
"""

import triton.language as tl
from torch import Tensor

from ..launch import Tiling, kernel, pdl_launch_and_wait, pdl_launch_dependents, pdl_options, pdl_wait
from .interface import MlaHeadShape, MlaWeights
from .paged_cache import find_entries, load_widened, rope_keys

_MERGE_PROGRAMS_PER_SM = 2


@kernel
def _mla_latent_attention(
    absorbed_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    kv_scale: float,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends a group of heads to each of a program's KV splits. The grid is (group, program).

    `absorbed` is [latent tokens, HEADS, RANK], and `queries`, [tokens, HEADS, NOPE + ROPE], supplies the RoPE
    part. The results go to `partial`, [splits, HEADS, RANK], and `lse`, [splits, HEADS].
    """
    heads, own = tl.program_id(0) * GROUP + tl.arange(0, GROUP), schedule_ptr + 1 + tl.program_id(1)
    features, rotary, is_head = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :], heads < HEADS
    pdl_launch_and_wait(PDL)
    for split in range(tl.load(own), tl.load(own + 1)):
        entry = splits_ptr + split * 5
        slot, token, end = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64), tl.load(entry + 4)
        pages_ptr = table_ptr + tl.load(entry + 2).to(tl.int64) * table_stride
        absorbed = tl.load(
            absorbed_ptr + (slot * HEADS + heads)[:, None] * RANK + features, is_head[:, None], 0.0
        )
        sources = queries_ptr + token * QUERY_STRIDE + heads[:, None] * (NOPE + ROPE) + NOPE + rotary
        rotated = tl.load(sources, is_head[:, None], 0.0)
        acc, row_sum = tl.zeros((GROUP, RANK), tl.float32), tl.zeros((GROUP,), tl.float32)
        row_max = tl.full((GROUP,), float("-inf"), tl.float32)
        for block in range(tl.load(entry + 3), end, KEYS):
            positions = block + tl.arange(0, KEYS)
            read = tl.minimum(positions, end - 1)  # unwritten memory could hold NaN
            entries = find_entries(cache_ptr, pages_ptr, read, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)[:, None]
            latents = load_widened(entries + features, absorbed.dtype)
            keys = tl.load(rope_keys(entries, RANK, rotated.dtype) + rotary)
            scores = tl.dot(absorbed, tl.trans(latents), input_precision="ieee") * kv_scale
            scores = tl.dot(rotated, tl.trans(keys), scores, input_precision="ieee") * SCALE
            scores = tl.where(positions[None, :] < end, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            acc = tl.dot(weights.to(latents.dtype), latents, acc * alpha[:, None], input_precision="ieee")
            row_sum, row_max = row_sum * alpha + tl.sum(weights, 1), new_max
        targets = (split * HEADS + heads).to(tl.int64)
        result = acc * (kv_scale / row_sum)[:, None]
        tl.store(partial_ptr + targets[:, None] * RANK + features, result, is_head[:, None])
        tl.store(lse_ptr + targets, row_max + tl.log2(row_sum), is_head)


@kernel
def _mla_merge_and_project(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    kv_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    VALUE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `BLOCK_N` features of one head of `out`, [tokens, HEADS * VALUE], for blocks of latent tokens.

    The splits of a block of tokens are consecutive rows of `partial`. One GEMM projects `SPLITS` of them,
    whichever tokens they belong to. The merge is then a small attention in which each token sees only its own
    splits, with their `lse` as the scores. So the cost depends only on the total number of splits.
    """
    head, first = tl.program_id(1), tl.program_id(2) * TOKENS
    pdl_launch_dependents(PDL)
    num_tokens = tl.load(schedule_ptr)
    if first >= tl.maximum(num_tokens, 1):  # the first block stays, because some program must call `pdl_wait`
        return
    features, outputs = tl.arange(0, RANK), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    own = kv_up_ptr + (HEADS * NOPE + head * VALUE + outputs) * RANK + features[:, None]
    value_up = tl.load(own, outputs < tl.where(num_tokens > 0, VALUE, 0), 0.0)
    if num_tokens == 0:
        pdl_wait(PDL)
    for block in range(first, num_tokens, tl.num_programs(2) * TOKENS):
        slots = block + tl.arange(0, TOKENS)[:, None]
        entries, is_token = tokens_ptr + slots * 3, slots < num_tokens
        tokens = tl.load(entries, is_token, 0).to(tl.int64)
        begins, ends = tl.load(entries + 1, is_token, 0), tl.load(entries + 2, is_token, 0)
        begin = tl.load(tokens_ptr + block * 3 + 1)
        end = tl.load(tokens_ptr + tl.minimum(block + TOKENS, num_tokens) * 3 - 1)
        acc, row_sum = tl.zeros((TOKENS, BLOCK_N), tl.float32), tl.zeros((TOKENS,), tl.float32)
        row_max = tl.full((TOKENS,), -1e30, tl.float32)  # finite, since a token may have none of the splits
        pdl_wait(PDL)
        for start in range(begin, end, SPLITS):
            splits = start + tl.arange(0, SPLITS)
            sources = splits.to(tl.int64) * HEADS + head
            lse = tl.load(lse_ptr + sources, splits < end, 0.0)
            partials = tl.load(
                partial_ptr + sources[:, None] * RANK + features[None, :], (splits < end)[:, None], 0.0
            )
            values = tl.dot(partials, value_up, input_precision="ieee").to(partials.dtype)
            # A weight of zero would not keep NaN or infinity from other tokens, so it moves into the score.
            is_finite = tl.abs(values.to(tl.float32)) < float("inf")
            lse = tl.where(tl.min(is_finite.to(tl.int32), 1) == 1, lse, float("nan"))
            is_own = (begins <= splits[None, :]) & (splits[None, :] < ends)
            scores = tl.where(is_own, lse[None, :], float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, alpha = tl.exp2(scores - new_max[:, None]).to(values.dtype), tl.exp2(row_max - new_max)
            values = tl.where(is_finite, values, tl.zeros_like(values))
            acc = tl.dot(weights, values, acc * alpha[:, None], input_precision="ieee")
            row_sum, row_max = row_sum * alpha + tl.sum(weights.to(tl.float32), 1), new_max
        result = acc / tl.where(is_token, row_sum[:, None], 1.0)
        tl.store(out_ptr + (tokens * HEADS + head) * VALUE + outputs, result, is_token & (outputs < VALUE))


def merge_and_project(
    shape: MlaHeadShape,
    partials: Tensor,
    lse: Tensor,
    weights: MlaWeights,
    out: Tensor,
    tables: list[Tensor],
    tiling: Tiling,
    num_sms: int,
) -> None:
    """Merges each latent token's splits, applies the value up-projection, and writes its row of `out`."""
    (tokens, _, schedule), heads = tables, shape.num_heads
    tiles = -(-shape.value_size // tiling.block_n)
    blocks = min(
        -(-len(tokens) // tiling.block_m), max(1, _MERGE_PROGRAMS_PER_SM * num_sms // (tiles * heads))
    )
    _mla_merge_and_project[(tiles, heads, blocks)](
        *(partials, lse, weights.kv_up, out, tokens, schedule),
        *(heads, shape.nope_size, shape.kv_lora_rank, shape.value_size, *tiling[:3]),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(out.device),
    )
