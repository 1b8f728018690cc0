"""A layer's first block. It adds `update` to `residual`, writes the tokens' KV, and attends.

The decoder applies `output` to the result, and sums that over the ranks.
"""

import torch
from torch import Tensor

from ..kernels.interface import ForwardBatch, LatentRope, Rope
from ..models.registry import MlaConfig
from .builder import LayerBuilder

_LATENT_EPS = 1e-6  # whatever the configuration says, as in DeepSeek's own code


class Attention:
    def __init__(self, parts: LayerBuilder, index: int) -> None:
        sharding, config, traits = parts.sharding, parts.sharding.config, parts.sharding.config.traits
        qkv, output = sharding.attention(index)
        query_norm, key_norm = (
            parts.norm(index, f"self_attn.{n}_norm", config.head_size).weight if traits.head_norm else None
            for n in "qk"
        )
        self._kernels, self._head_size = parts.kernels, config.head_size
        self._norm = parts.norm(index, "input_layernorm")
        self._qkv = parts.projection(qkv, traits.qkv_bias)
        self._window = config.window_at(index)
        if query_norm is not None:
            query_norm *= traits.query_scale
        self._rope = Rope(parts.cos_sin[-1 if self._window else 0], query_norm, key_norm, config.eps)
        at = f"model.layers.{index}.self_attn"
        self._kv_scales = parts.reader.kv_scales(at, sharding.kv_heads) if parts.fp8_kv else None
        self.output = parts.projection(output, traits.output_bias)

    def attend(self, update: Tensor | None, residual: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self._qkv.norm_forward(update, residual, self._norm)
        qkv = qkv.view(len(residual), -1, self._head_size)
        self._kernels.rope_store(qkv, kv, batch, self._rope, self._kv_scales)
        return self._kernels.attend(qkv, kv, batch, self._kv_scales, self._window)


class MlaAttention:
    """What would expand latents to keys is applied to the queries, and what makes values to the result."""

    def __init__(self, parts: LayerBuilder, index: int, latent: MlaConfig) -> None:
        first, queries, keys_values, output = parts.sharding.latent_attention(index, latent)
        self._kernels, self._latent = parts.kernels, latent
        self._norm = parts.norm(index, "input_layernorm")
        self._first = parts.projection(first)
        self._queries = queries and (
            parts.projection(queries),
            parts.norm(index, "self_attn.q_a_layernorm", latent.query_rank)._replace(eps=_LATENT_EPS),
        )
        latent_norm = parts.norm(index, "self_attn.kv_a_layernorm", latent.rank).weight
        self._rope = LatentRope(parts.cos_sin[0], latent_norm, _LATENT_EPS, latent.interleaved)
        sizes = [latent.plain_size, latent.value_size]
        expansion = parts.reader.unquantised(keys_values).view(-1, sum(sizes), latent.rank)
        self._to_keys, self._to_values = (part.contiguous() for part in torch.split(expansion, sizes, 1))
        self.output = parts.projection(output)

    def attend(self, update: Tensor | None, residual: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        latent, width = self._latent, self._latent.rank + self._latent.rotary_size
        both = self._first.norm_forward(update, residual, self._norm)
        queries = both[:, :-width]
        if self._queries:
            expansion, norm = self._queries
            queries = expansion.norm_forward(None, queries.contiguous(), norm)
        heads = torch.unflatten(queries, 1, (len(self._to_keys), -1))
        plain, rotary = torch.split(heads, [latent.plain_size, latent.rotary_size], 2)
        queries = torch.cat((_by_head(plain, self._to_keys), rotary), 2)
        cache = kv.view(len(kv), -1, width)
        self._kernels.store_latent(both[:, -width:], queries[:, :, latent.rank :], cache, batch, self._rope)
        attended = self._kernels.attend_latent(queries, cache, batch, latent.rank, latent.scale)
        return _by_head(attended, self._to_values.mT).flatten(1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, m] by [heads, m, n] to [tokens, heads, n]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
