"""The compile-time sizes that all MHA and GQA kernels take, as one argument."""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from ..launch import power_of_two
from .interface import MhaHeadShape


@dataclass(frozen=True)
class LayerShape:
    """The sizes and strides of one attention layer. Strides count elements."""

    group: int  # the query heads that share a KV head
    kv_heads: int
    head_size: int
    padded_size: int  # the head size, rounded up to a power of two
    query_stride: int  # in `qkv`, from one query head to the next
    key_offset: int  # in `qkv`, from a token's first query head to its first key head
    token_stride: int  # in `qkv`
    page_size: int
    page_stride: int  # in `kv`
    head_stride: int  # in `kv`
    scale: float  # converts a dot product to a score in base 2
    window: int | None
    has_narrow_window: bool  # whether the window is too short for KV splits and for large blocks of keys
    softcap: float | None


def layer_shape(spec: MhaHeadShape, kv: Tensor, window: int | None) -> LayerShape:
    """Returns the shape of a layer whose KV cache is `kv`."""
    return _layer_shape(spec, kv.shape[3], *kv.stride()[:2], window)


@functools.cache
def _layer_shape(
    spec: MhaHeadShape, page_size: int, page_stride: int, head_stride: int, window: int | None
) -> LayerShape:
    size, query_stride = spec.head_size, spec.head_size * (2 if spec.is_gated else 1)
    return LayerShape(
        group=spec.num_heads // spec.num_kv_heads,
        kv_heads=spec.num_kv_heads,
        head_size=size,
        padded_size=power_of_two(size),
        query_stride=query_stride,
        key_offset=spec.num_heads * query_stride,
        token_stride=spec.num_heads * query_stride + 2 * spec.num_kv_heads * size,
        page_size=page_size,
        page_stride=page_stride,
        head_stride=head_stride,
        scale=math.log2(math.e) / math.sqrt(size),
        window=window,
        has_narrow_window=window is not None and window <= 256,
        softcap=spec.softcap,
    )
