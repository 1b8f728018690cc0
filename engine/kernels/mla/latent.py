"""Split-KV attention on the latent in plain Triton.

Decode tokens and short chunks take this path. Their queries have absorbed the key up-projection, so all heads
read the same cached latent as both key and value. `merge.py` applies the value up-projection. On Hopper,
`latent_hopper.py` and `latent_hopper_wide.py` replace this kernel. `metadata.py` describes the tables. Scores
and log-sum-exps (`lse`) are in base 2.
"""

import triton.language as tl
from torch import Tensor

from ..attention.metadata import KernelConfig
from ..fp8_quant import load_widened
from ..launch import kernel_for_any_rows, pdl_launch_and_wait
from .interface import MlaHeadShape
from .paged_cache import find_entries, partial_rows, read_split, rope_keys, rope_queries

GROUP = 16  # the queries of one program
WIDE_GROUP = 32  # the same for several tokens, unless float32 would outgrow the shared memory
_CONFIG = KernelConfig(16, 4, 2)  # it fits any GPU's shared memory, in float32 too


@kernel_for_any_rows
def _mla_latent_attention(
    absorbed_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    schedule_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    rows: int,
    kv_scale: float,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends `GROUP` queries to each of a program's KV splits. The grid is (group, program).

    `absorbed` is [tokens, HEADS, RANK], and `queries`, [tokens, HEADS, NOPE + ROPE], supplies the RoPE
    part. The results go to `partial`, [HEADS, rows, RANK], and `lse`, [HEADS, rows], in the rows that
    the split names.
    """
    queries, own = tl.program_id(0) * GROUP + tl.arange(0, GROUP), schedule_ptr + 1 + tl.program_id(1)
    features, rotary = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :]
    pdl_launch_and_wait(PDL)
    for split in range(tl.load(own), tl.load(own + 1)):
        entry, begin, end, position = read_split(splits_ptr, positions_ptr, split)
        token, is_query = tl.load(entry).to(tl.int64), queries < tl.load(entry + 4) * HEADS
        newest = tl.minimum(position + queries // HEADS, end - 1)
        pages_ptr = table_ptr + tl.load(entry + 1).to(tl.int64) * table_stride
        absorbed = tl.load(
            absorbed_ptr + (token * HEADS + queries)[:, None] * RANK + features, is_query[:, None], 0.0
        )
        sources = rope_queries(queries_ptr, token, queries, HEADS, NOPE, ROPE, QUERY_STRIDE)[:, None] + rotary
        rotated = tl.load(sources, is_query[:, None], 0.0)
        acc, row_sum = tl.zeros((GROUP, RANK), tl.float32), tl.zeros((GROUP,), tl.float32)
        row_max = tl.full((GROUP,), -1e30, tl.float32)  # finite, since a query may see none of the keys
        for block in range(begin, end, KEYS):
            positions = block + tl.arange(0, KEYS)
            read = tl.minimum(positions, end - 1)  # unwritten memory could hold NaN
            entries = find_entries(cache_ptr, pages_ptr, read, PAGE_SIZE, PAGE_STRIDE, ENTRY_SIZE)[:, None]
            latents = load_widened(entries + features, absorbed.dtype)
            keys = tl.load(rope_keys(entries, RANK, rotated.dtype) + rotary)
            scores = tl.dot(absorbed, tl.trans(latents), input_precision="ieee") * kv_scale
            scores = tl.dot(rotated, tl.trans(keys), scores, input_precision="ieee") * SCALE
            scores = tl.where(positions[None, :] <= newest[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            acc = tl.dot(weights.to(latents.dtype), latents, acc * alpha[:, None], input_precision="ieee")
            row_sum, row_max = row_sum * alpha + tl.sum(weights, 1), new_max
        targets, row_sum = partial_rows(entry, queries, rows, HEADS), tl.maximum(row_sum, 1e-30)
        result = acc * (kv_scale / row_sum)[:, None]
        tl.store(partial_ptr + targets[:, None] * RANK + features, result, is_query[:, None])
        tl.store(lse_ptr + targets, row_max + tl.log2(row_sum), is_query)


def attend(
    arguments: tuple[object, ...], shape: MlaHeadShape, tokens: int, num_programs: int, queries: Tensor
) -> None:
    """Launches the kernel. `arguments` are the leading ones, which the Hopper kernels take too."""
    group = WIDE_GROUP if tokens > 1 and tokens * shape.num_heads > GROUP and queries.itemsize == 2 else GROUP
    _mla_latent_attention[(-(-tokens * shape.num_heads // group), num_programs)](
        *arguments,
        group,
        _CONFIG.block_keys,
        shape.kv_lora_rank,
        shape.rope_size,
        **_CONFIG.launch_options(queries.device),
    )
