"""One fused kernel for MHA and GQA: the per-head RMSNorm, the rotary embedding and the KV cache write."""

import triton.language as tl
from torch import Tensor

from ..fp8_quant import as_storage_type, to_fp8
from ..launch import kernel, pdl_launch_dependents, pdl_options, pdl_wait
from .interface import ForwardBatch, Rope
from .shape import LayerShape

_HEADS_PER_PROGRAM = 16


@kernel
def _quantise(x: tl.tensor, scale: tl.tensor, MODEL_TYPE: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    """Returns `x` in FP8. It rounds to the model's dtype first, as the reference does."""
    return to_fp8(x.to(MODEL_TYPE).to(tl.float32) * tl.div_rn(1.0, scale), STORED)


@kernel
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@kernel
def _move_nan_to_keys(
    heads: tl.tensor,
    source: tl.tensor,
    mask: tl.tensor,
    is_key: tl.tensor,
    is_value: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Replaces each value that is not finite by 0, and the same feature of its key by NaN.

    The causal mask hides a draft token's key from the tokens before it, but a weight of 0 does not hide NaN
    in its value. A draft that will be rejected must not make those tokens fail.
    """
    values = tl.load(source + SHAPE.kv_heads * SHAPE.head_size, mask & is_key, other=0.0).to(tl.float32)
    return tl.where(is_value & ~is_finite(heads), 0.0, tl.where(is_finite(values), heads, float("nan")))


@kernel
def _load_norms(
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    features: tl.tensor,
    mask: tl.tensor,
    is_query: tl.tensor,
) -> tl.tensor:
    """Returns the norms' weights for these features of each head."""
    of_queries = tl.load(query_norm_ptr + features, mask, other=0.0)
    return tl.where(is_query, of_queries, tl.load(key_norm_ptr + features, mask, other=0.0))


@kernel
def _rope_and_store(
    qkv_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_rows_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    cos_sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    EPS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    SHAPE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HAS_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Processes `BLOCK` of one token's query, key and value heads. Values are never rotated.

    The tensors' shapes are those of `MhaBackend`. Only the first `ROTARY_DIM` features of a head rotate. The
    kernel pairs up the others too, and turns them by an angle of zero.
    """
    HEADS: tl.constexpr = SHAPE.group * SHAPE.kv_heads
    HEAD_DIM: tl.constexpr = SHAPE.head_size
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    half = tl.arange(0, SHAPE.padded_size // 2)[None, :]
    is_pair, rotates = half < HEAD_DIM // 2, half < ROTARY_DIM // 2
    mask = (heads < HEADS + 2 * SHAPE.kv_heads) & is_pair
    is_query, is_value = heads < HEADS, heads >= HEADS + SHAPE.kv_heads
    lower, gap = half, HEAD_DIM // 2  # each pair's first feature, and the distance to its second
    if ROTARY_DIM < HEAD_DIM:
        lower = half + tl.where(rotates, 0, ROTARY_DIM // 2)
        gap = tl.where(rotates, ROTARY_DIM // 2, (HEAD_DIM - ROTARY_DIM) // 2)
    offsets = tl.where(is_query, heads * SHAPE.query_stride, SHAPE.key_offset + (heads - HEADS) * HEAD_DIM)
    source = qkv_ptr + token * SHAPE.token_stride + offsets + lower

    pdl_launch_dependents(PDL)
    position = tl.load(positions_ptr + token)
    row = tl.load(rows_ptr + token)
    page = tl.load(table_ptr + row * table_stride + position // SHAPE.page_size).to(tl.int64)
    cosines = cos_sin_ptr + tl.load(cos_sin_rows_ptr + token).to(tl.int64) * ROTARY_DIM + half
    cos, sin = tl.load(cosines, rotates, other=1.0), tl.load(cosines + ROTARY_DIM // 2, rotates, other=0.0)
    if query_norm_ptr is not None:
        low_norm = _load_norms(query_norm_ptr, key_norm_ptr, lower, is_pair, is_query)
        high_norm = _load_norms(query_norm_ptr, key_norm_ptr, lower + gap, is_pair, is_query)
    pdl_wait(PDL)

    raw_low = tl.load(source, mask, other=0.0).to(tl.float32)
    raw_high = tl.load(source + gap, mask, other=0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if query_norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + EPS)
        if VALUE_NORM:
            raw_low, raw_high = low * scale, high * scale
        low, high = low * (scale * low_norm), high * (scale * high_norm)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)
    if HAS_DRAFTS:
        new_low = _move_nan_to_keys(new_low, source, mask, ~(is_query | is_value), is_value, SHAPE)
        new_high = _move_nan_to_keys(new_high, source + gap, mask, ~(is_query | is_value), is_value, SHAPE)

    tl.store(source, new_low, mask & is_query)
    tl.store(source + gap, new_high, mask & is_query)
    if kv_scales_ptr is not None:
        kv_scale = tl.load(
            kv_scales_ptr + heads - HEADS, (heads < HEADS + 2 * SHAPE.kv_heads) & ~is_query, 1.0
        )
        new_low = _quantise(new_low, kv_scale, qkv_ptr.dtype.element_ty, kv_ptr.dtype.element_ty)
        new_high = _quantise(new_high, kv_scale, qkv_ptr.dtype.element_ty, kv_ptr.dtype.element_ty)
    to_values = tl.where(is_value, SHAPE.page_size * HEAD_DIM - SHAPE.kv_heads * SHAPE.head_stride, 0)
    slot = page * SHAPE.page_stride + position % SHAPE.page_size * HEAD_DIM
    target = kv_ptr + slot + ((heads - HEADS) * SHAPE.head_stride + to_values) + lower
    tl.store(target, new_low, mask & ~is_query)
    tl.store(target + gap, new_high, mask & ~is_query)


def rope_and_store(
    qkv: Tensor,
    kv: Tensor,
    batch: ForwardBatch,
    rope: Rope,
    kv_scales: Tensor | None,
    shape: LayerShape,
    is_invariant: bool = False,
) -> None:
    """Implements `MhaBackend.rope_and_store`.

    With `is_invariant`, all steps run one variant of the kernel, and the compiler fuses no multiply-add.
    """
    pages = as_storage_type(kv)
    tables = batch.positions, batch.cos_sin_rows, batch.rows, batch.page_table, batch.page_table.stride(0)
    _rope_and_store[(qkv.shape[0], -(-(shape.group + 2) * shape.kv_heads // _HEADS_PER_PROGRAM))](
        *(qkv, pages, kv_scales, *tables, *rope, shape, rope.cos_sin.shape[1]),
        *(is_invariant or batch.sequences.max_decode_len > 1, _HEADS_PER_PROGRAM),
        enable_fp_fusion=not is_invariant,
        **pdl_options(qkv.device),
    )
