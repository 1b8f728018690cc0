"""Paged attention in plain torch: gather each context, then call torch's fused attention."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..interface import ForwardBatch, Ints

_GATHER_BYTES = 32 * 2**20  # of one group of decoding sequences, so that scratch memory stays small
_QUERIES_AT_ONCE = 512  # of one long span, whose mask would otherwise grow with its square
_MAX_PADDING = 256  # tokens by which a group's shortest context may trail its longest


@dataclass
class _Group:
    """Sequences that attend in one call: several of one token each, or one of several tokens."""

    tokens: Tensor  # [sequences, queries]
    vectors: Tensor  # where each key and value is, counted in head-sized vectors from the layer's start
    positions: Tensor  # [sequences, queries], counted from the first key that was gathered
    length: int  # of the longest context


class GatherAttention(threading.local):
    """Works out where to gather from once a step on each lane, for all layers that are alike."""

    def __init__(self) -> None:
        self._positions: Tensor | None = None  # of the step
        self._groups: dict[tuple[ForwardBatch, int, int | None], list[_Group]] = {}

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        kv_scales: Tensor | None,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        """[tokens, heads, head] to the same. Where `kv` has one plane for two, its keys are its values."""
        pages, kv_heads, planes, page_size, head = kv.shape
        if self._positions is not batch.positions:
            self._positions, self._groups = batch.positions, {}
        if (kind := (batch, kv.stride(1), window)) not in self._groups:
            division = _divide(batch, kv, queries.element_size(), window)
            self._groups[kind] = [_group(batch, kv, members, window) for members in division]
        items = (pages - 1) * kv.stride(0) + (kv_heads - 1) * kv.stride(1) + planes * page_size * head
        vectors = kv.as_strided((items // head, head), (head, 1))
        vectors = vectors if kv_scales is None else vectors.view(torch.uint8)
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in self._groups[kind]:
            sequences, count = group.tokens.shape
            gathered = vectors.index_select(0, group.vectors).view(planes, sequences, kv_heads, -1, head)
            if kv_scales is not None:
                gathered = (gathered.view(kv.dtype).float() * kv_scales[:, None, :, None, None]).to(
                    queries.dtype
                )
            keys, values = gathered[0], gathered[-1]
            context = torch.arange(group.length, device=kv.device)
            if count == 1:  # the heads that share a KV head become the rows of one product
                own = queries[group.tokens].view(sequences, kv_heads, -1, head)
                result = scaled_dot_product_attention(
                    own, keys, values, context <= group.positions[:, None, None], scale=scale
                )
                output[group.tokens] = result.reshape(sequences, 1, -1, head)
                continue
            for first in range(0, count, _QUERIES_AT_ONCE):
                tokens, positions = (
                    t[0, first : first + _QUERIES_AT_ONCE] for t in (group.tokens, group.positions)
                )
                at = group.length - count + first
                seen = slice(max(0, at + 1 - window) if window else 0, at + len(tokens))
                own, visible = queries[tokens].transpose(0, 1)[None], context[seen] <= positions[:, None]
                if window:
                    visible &= context[seen] > positions[:, None] - window
                result = scaled_dot_product_attention(
                    own, keys[:, :, seen], values[:, :, seen], visible, scale=scale, enable_gqa=True
                )
                output[tokens] = result[0].transpose(0, 1)
        return output


def _divide(batch: ForwardBatch, kv: Tensor, item_bytes: int, window: int | None) -> list[Ints]:
    """Each longer span by itself, and decoding sequences in groups of like length."""
    _, _, starts, counts = batch.sequences
    starts = np.minimum(starts, window - 1) if window else starts
    groups = list(np.flatnonzero(counts > 1).astype(np.int32)[:, None])
    token_bytes = kv[0, :, :, 0].numel() * item_bytes
    decoding = np.flatnonzero(counts == 1).astype(np.int32)
    decoding = decoding[np.argsort(-starts[decoding])]
    while len(decoding):
        longest = int(starts[decoding[0]]) + 1
        alike = int(np.count_nonzero(starts[decoding] + 1 >= longest - _MAX_PADDING))
        size = max(1, min(alike, _GATHER_BYTES // (longest * token_bytes)))
        groups.append(decoding[:size])
        decoding = decoding[size:]
    return groups


def _group(batch: ForwardBatch, kv: Tensor, members: Ints, window: int | None) -> _Group:
    _, kv_heads, count, page_size, head = kv.shape
    first_tokens, rows, starts, counts = (
        torch.from_numpy(column[members]).to(kv.device, torch.int64)[:, None] for column in batch.sequences
    )
    hidden = (starts + 1 - window).clamp(min=0) if window else 0
    starts, queries = starts - hidden, torch.arange(int(counts[0]), device=kv.device)
    context = torch.arange(int((starts + counts).max()), device=kv.device)
    # Padding repeats a sequence's last token. Unwritten memory could hold NaN, which a mask does not stop.
    positions = hidden + torch.minimum(context, starts + counts - 1)
    pages = batch.page_table[rows, positions // page_size].long()
    slots = pages * (kv.stride(0) // head) + positions % page_size
    heads = torch.arange(kv_heads, device=kv.device) * (kv.stride(1) // head)
    planes = torch.stack((heads, heads + page_size)[:count])
    vectors = slots[None, :, None, :] + planes[:, None, :, None]
    return _Group(first_tokens + queries, vectors.flatten(), starts + queries, len(context))
