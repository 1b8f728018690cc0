"""The attention block of a decoder layer: MHA or GQA, and DeepSeek's MLA.

A block adds the previous block's `update` to `residual`, normalises and projects the sum, and has its
attention back end store the KV and attend. The decoder then applies the `output` projection, and all-reduces
the result.
"""

import torch
from torch import Tensor

from ..kernels.attention.interface import (
    ForwardBatch,
    MhaBackend,
    MhaSpec,
    MlaBackend,
    MlaRope,
    MlaSpec,
    Rope,
)
from ..kernels.interface import Kernels
from ..models.registry import MlaConfig
from ..models.sharding import Sharding
from .builder import LayerBuilder

_LATENT_EPS = 1e-6  # whatever the configuration says, as in DeepSeek's own code


def mha_backend(kernels: Kernels, sharding: Sharding) -> MhaBackend:
    """Returns the back end for this rank's heads. It raises `SetupError` if the device cannot run them."""
    config, num_kv_heads = sharding.config, len(sharding.kv_heads.kept)
    spec = MhaSpec(config.heads // sharding.ranks, num_kv_heads, config.head_size, config.traits.window)
    return kernels.attention.for_mha(spec)


def mla_backend(kernels: Kernels, sharding: Sharding, latent: MlaConfig) -> MlaBackend:
    """Like `mha_backend`, for MLA."""
    num_heads = sharding.config.heads // sharding.ranks
    return kernels.attention.for_mla(MlaSpec(num_heads, latent.rank, latent.rotary_size, latent.scale))


class Attention:
    """Multi-head or grouped-query attention, with an optional sliding window and per-head norms."""

    def __init__(self, parts: LayerBuilder, index: int) -> None:
        sharding, config, traits = parts.sharding, parts.sharding.config, parts.sharding.config.traits
        qkv, output = sharding.attention(index)
        query_norm, key_norm = (
            parts.norm(index, f"self_attn.{n}_norm", config.head_size).weight if traits.head_norm else None
            for n in "qk"
        )
        self._backend, self._head_size = mha_backend(parts.kernels, sharding), config.head_size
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
        self._backend.rope_and_store(qkv, kv, batch, self._rope, self._kv_scales)
        return self._backend.attend(qkv, kv, batch, self._kv_scales, self._window)


class MlaAttention:
    """Multi-head latent attention with absorbed projections.

    The cached latents are never expanded. The key half of `kv_b_proj` is applied to the queries, and its
    value half to the attention's result.
    """

    def __init__(self, parts: LayerBuilder, index: int, latent: MlaConfig) -> None:
        first, queries, keys_values, output = parts.sharding.latent_attention(index, latent)
        self._backend, self._latent = mla_backend(parts.kernels, parts.sharding, latent), latent
        self._norm = parts.norm(index, "input_layernorm")
        self._first = parts.projection(first)
        self._queries = queries and (
            parts.projection(queries),
            parts.norm(index, "self_attn.q_a_layernorm", latent.query_rank)._replace(eps=_LATENT_EPS),
        )
        latent_norm = parts.norm(index, "self_attn.kv_a_layernorm", latent.rank).weight
        self._rope = MlaRope(parts.cos_sin[0], latent_norm, _LATENT_EPS, latent.interleaved)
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
        self._backend.rope_and_store(both[:, -width:], queries[:, :, latent.rank :], cache, batch, self._rope)
        attended = self._backend.attend(queries, cache, batch)
        return _by_head(attended, self._to_values.mT).flatten(1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies [tokens, heads, m] by [heads, m, n], which gives [tokens, heads, n]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
