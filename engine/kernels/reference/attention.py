"""The reference attention back end, in plain PyTorch.

It gathers each context from its pages and calls torch's `scaled_dot_product_attention`. It needs no tables
on the device: the first layer of each KV cache group works out the gather indices from `batch.sequences`, and
the later layers reuse them. Each token of a speculative span attends as a decode token of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..attention.interface import ForwardBatch, Ints, MhaBackend, Rope, Sequences
from .arithmetic import TORCH_ARITHMETIC, Arithmetic
from .scaled import to_fp8

# Bounds the KV that one bucket of decode spans gathers. Larger buffers are mapped anew at every call.
_GATHER_BYTES = 8 * 2**20
_QUERIES_PER_CALL = 512  # of one prefill span, whose mask would otherwise grow quadratically
_MAX_PADDING = 256  # the most tokens by which a bucket's shortest context may trail its longest


def rms_norm(x: Tensor, weight: Tensor | float, eps: float, math: Arithmetic = TORCH_ARITHMETIC) -> Tensor:
    """Computes RMSNorm over the last dimension in float32, and returns it in the dtype of `x`."""
    wide = x.float()
    return (wide * torch.rsqrt(math.mean(wide * wide) + eps) * weight).to(x.dtype)


def rotate(x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False) -> None:
    """Applies the rotary embedding to [tokens, heads, features] in place."""
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


@dataclass
class _Bucket:
    """The spans that attend in one call: several decode spans, or one prefill span."""

    tokens: Tensor  # [spans, queries], indices into the step's tokens
    # What to gather, as indices into the layer's KV. One entry is one head's keys, or values, in one page.
    blocks: Tensor
    positions: Tensor  # [spans, queries], counted from the first key that is gathered
    min_length: int  # of the shortest context
    length: int  # of the longest context


def attend_pages(
    queries: Tensor,
    kv: Tensor,
    batch: ForwardBatch,
    dequantise: Callable[[Tensor], Tensor] | None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    last_visible: Tensor | None = None,
) -> Tensor:
    """Maps [tokens, heads, head size] to the same shape. If `kv` has only keys, they serve as values too.

    An FP8 `kv` needs `dequantise`, which is given bytes: [key or value, spans, KV heads, tokens, head size].
    """
    pages, kv_heads, planes, page_size, head = kv.shape
    if (key := (kv.shape, kv.stride(), window)) not in batch.memo:
        sequences = batch.exact_sequences().by_token()
        members = _bucket_spans(sequences, kv, queries.element_size(), window)
        batch.memo[key] = [_build_bucket(sequences, batch.page_table, kv, each, window) for each in members]
    items = (pages - 1) * kv.stride(0) + (kv_heads - 1) * kv.stride(1) + planes * page_size * head
    block = page_size * head
    step = _block_step(kv)
    blocks = kv.as_strided(((items - block) // step + 1, block), (step, 1))
    blocks = blocks if dequantise is None else blocks.view(torch.uint8)
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for bucket in batch.memo[key]:
        spans, count = bucket.tokens.shape
        gathered = blocks.index_select(0, bucket.blocks).view(planes, spans, kv_heads, -1, head)
        gathered = gathered[:, :, :, : bucket.length]
        if dequantise:
            gathered = dequantise(gathered)
        keys, values = gathered[0], gathered[-1]
        context = torch.arange(bucket.length, device=kv.device)
        if count == 1:  # the query heads that share a KV head become the rows of one GEMM
            own = queries[bucket.tokens].view(spans, kv_heads, -1, queries.shape[2])
            visible = context <= bucket.positions[:, None, None]
            # A mask does not stop NaN, which could lie past a context's end or before its window.
            edges = [slice(bucket.min_length, None)]
            if window:
                visible &= context > bucket.positions[:, None, None] - window
                edges.append(slice(page_size))
            for edge in edges:
                gathered[:, :, :, edge].masked_fill_(~visible[:, :, 0, edge, None], 0)
            result = _softmax_attention(own, keys, values, visible, scale, sinks, softcap)
            output[bucket.tokens] = result.reshape(spans, 1, *queries.shape[1:])
            continue
        for first in range(0, count, _QUERIES_PER_CALL):
            chunk = slice(first, first + _QUERIES_PER_CALL)
            tokens, positions = bucket.tokens[0, chunk], bucket.positions[0, chunk]
            at = bucket.length - count + first
            newest, end = positions, at + len(tokens)
            if last_visible is not None:
                newest = positions + (last_visible[tokens] - batch.positions[tokens])
                end = int(newest[-1]) + 1
            seen = slice(max(0, at + 1 - window) if window else 0, end)
            own, visible = queries[tokens].transpose(0, 1)[None], context[seen] <= newest[:, None]
            if window:
                visible &= context[seen] > positions[:, None] - window
            result = _softmax_attention(
                own, keys[:, :, seen], values[:, :, seen], visible, scale, sinks, softcap
            )
            output[tokens] = result[0].transpose(0, 1)
    return output


class ReferenceMhaBackend(MhaBackend):
    """The `MhaBackend` of the CPU. It reads the head shape from the tensors that it is given."""

    _math = TORCH_ARITHMETIC
    _attend_pages = staticmethod(attend_pages)

    def __init__(
        self, softcap: float | None = None, is_gated: bool = False, is_bidirectional: bool = False
    ) -> None:
        self._softcap, self._query_step = softcap, 2 if is_gated else 1
        self._is_bidirectional = is_bidirectional

    def rope_and_store(
        self, qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, kv_scales: Tensor | None
    ) -> None:
        _, kv_heads, _, page_size, _ = kv.shape
        queries, keys = qkv[:, : -2 * kv_heads : self._query_step], qkv[:, -2 * kv_heads : -kv_heads]
        if rope.query_norm is not None and rope.key_norm is not None:
            queries.copy_(rms_norm(queries, rope.query_norm, rope.eps, self._math))
            keys.copy_(rms_norm(keys, rope.key_norm, rope.eps, self._math))
        if rope.value_norm:
            qkv[:, -kv_heads:] = rms_norm(qkv[:, -kv_heads:], 1.0, rope.eps, self._math)
        for heads in (qkv[:, :-kv_heads],) if self._query_step == 1 else (queries, keys):
            rotate(heads[..., : rope.cos_sin.shape[1]], rope.cos_sin, batch.cos_sin_rows)
        pages = batch.page_table[batch.rows, batch.positions // page_size]
        keys_values = torch.unflatten(qkv[:, -2 * kv_heads :], 1, (2, kv_heads)).transpose(1, 2)
        if kv_scales is not None:
            rounded = to_fp8(keys_values, kv_scales.T[:, :, None])
            kv, keys_values = kv.view(torch.uint8), rounded.view(torch.uint8)
        kv[pages, :, :, batch.positions % page_size] = keys_values

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        queries = qkv[:, : -2 * kv.shape[1] : self._query_step]

        def dequantise(stored: Tensor) -> Tensor:
            assert kv_scales is not None
            return (stored.view(kv.dtype).float() * kv_scales[:, None, :, None, None]).to(qkv.dtype)

        convert = None if kv_scales is None else dequantise
        last_visible = batch.last_visible if self._is_bidirectional else None
        result = self._attend_pages(
            queries, kv, batch, convert, None, window, sinks, self._softcap, last_visible
        )
        return result.flatten(1)


def _softmax_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    """Attends [spans, heads, rows, head size]. A sink is a zero key and value whose score is in the mask."""
    if sinks is not None:
        keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        visible, mask = mask, queries.new_zeros(*queries.shape[:-1], keys.shape[2])
        mask[..., :-1].masked_fill_(~visible, -torch.inf)
        mask[..., -1] = sinks.view(queries.shape[1], -1)
    if softcap:  # torch's attention has no cap, so the capped scores join the mask and the queries are zero
        scores = queries @ keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1).mT
        scores = softcap * torch.tanh(scores * ((scale or queries.shape[-1] ** -0.5) / softcap))
        mask = scores.masked_fill_(~mask, -torch.inf) if sinks is None else scores + mask
        queries = torch.zeros_like(queries)
    is_gqa = queries.shape[1] != keys.shape[1]
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=is_gqa)


def _block_step(kv: Tensor) -> int:
    """Returns the unit of `_Bucket.blocks`: one block, unless another group has set the page's size."""
    return gcd(kv.shape[3] * kv.shape[4], kv.stride(0), kv.stride(1))


def _bucket_spans(sequences: Sequences, kv: Tensor, item_bytes: int, window: int | None) -> list[Ints]:
    """Gives each prefill span a bucket of its own, and decode spans buckets of similar context lengths."""
    _, _, starts, counts = sequences
    starts = np.minimum(starts, window - 1) if window else starts
    buckets = list(np.flatnonzero(counts > 1).astype(np.int32)[:, None])
    token_bytes = kv[0, :, :, 0].numel() * item_bytes
    decoding = np.flatnonzero(counts == 1).astype(np.int32)
    decoding = decoding[np.argsort(-starts[decoding])]
    while len(decoding):
        longest = int(starts[decoding[0]]) + 1
        alike = int(np.count_nonzero(starts[decoding] + 1 >= longest - _MAX_PADDING))
        size = max(1, min(alike, _GATHER_BYTES // (longest * token_bytes)))
        buckets.append(decoding[:size])
        decoding = decoding[size:]
    return buckets


def _build_bucket(
    sequences: Sequences, page_table: Tensor, kv: Tensor, members: Ints, window: int | None
) -> _Bucket:
    """Computes the gather indices for the spans in `members`, leaving out pages before their windows."""
    _, kv_heads, count, page_size, head = kv.shape
    query_starts, rows, starts, counts = (
        torch.from_numpy(column[members]).to(kv.device, torch.int64)[:, None] for column in sequences
    )
    first_pages = (starts + 1 - window).clamp(min=0) // page_size if window else 0
    starts, queries = starts - first_pages * page_size, torch.arange(int(counts[0]), device=kv.device)
    lengths = starts + counts
    min_length, length = int(lengths.min()), int(lengths.max())
    # A shorter context is padded by repeating its last page.
    columns = torch.arange(-(-length // page_size), device=kv.device).minimum((lengths - 1) // page_size)
    pages = page_table[rows, first_pages + columns].long() * (kv.stride(0) // (step := _block_step(kv)))
    heads = torch.arange(kv_heads, device=kv.device) * (kv.stride(1) // step)
    planes = torch.stack((heads, heads + page_size * head // step)[:count])
    blocks = pages[None, :, None, :] + planes[:, None, :, None]
    return _Bucket(query_starts + queries, blocks.flatten(), starts + queries, min_length, length)
