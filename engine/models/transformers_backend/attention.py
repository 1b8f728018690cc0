"""The attention function that transformers' modules call, which stores KV in our pages and attends to them.

A step reaches the model as a batch of sequences of one token each, [tokens, 1], with each token's position.
So no module can mix the tokens of two requests along the sequence axis, and only this function knows which
tokens belong to the same request.
The n-th attention call of a forward pass owns the n-th layer of the KV cache.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedConfig

from ...kernels.attention.interface import ForwardBatch, MhaHeadShape, Rope
from ...layers.base import LayerContext
from ..config import FULL, SLIDING

PAGED_ATTENTION = "twostroke"  # the name under which transformers knows `_paged_attention`


class AttentionCall(NamedTuple):
    """One call of the attention function in a forward pass, before tensor parallelism splits its heads."""

    module: str
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None
    softcap: float | None
    has_sinks: bool


class PagedAttention:
    """One layer of the KV cache, and the attention back end that reads it."""

    def __init__(self, ctx: LayerContext, call: AttentionCall) -> None:
        sharding, config = ctx.sharding, ctx.sharding.config
        self.call, self.head_size, self._collectives = call, config.head_size, ctx.collectives
        self._heads, self._kv_heads = sharding.split(call.heads), sharding.kv_heads
        shape = MhaHeadShape(
            *(len(self._heads.kept), len(self._kv_heads.kept), config.head_size, call.softcap),
            is_bidirectional=(SLIDING if call.window else FULL) in ctx.bidirectional_layers,
        )
        self._backend, self._identity_tables = ctx.kernels.attention.for_mha(shape), ctx.cos_sin
        # The kernels scale the scores by 1 / sqrt(head size), so the queries carry any other scale.
        self.query_scale = round(call.scale * math.sqrt(config.head_size), 12)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kv: Tensor, batch: ForwardBatch
    ) -> Tensor:
        """Attends with [tokens, heads, features] inputs, to which the model has already applied RoPE.

        If the module has computed the heads of all ranks, this rank attends with its own, and gathers the
        rest. Heads are padded with zeros to the cache's head size, which changes no score.
        """
        has_all_heads = query.shape[1] > len(self._heads.kept)
        if has_all_heads:
            query = query[:, self._heads.slice]
            key, value = key[:, self._kv_heads.slice], value[:, self._kv_heads.slice]
            sinks = None if sinks is None else sinks[self._heads.slice]
        parts = query if self.query_scale == 1 else query * self.query_scale, key, value
        qkv = torch.cat([self._pad(part.to(kv.dtype)) for part in parts], 1).contiguous()
        no_rope = Rope(self._identity_tables[0], None, None, 0.0)
        out = self.store_and_attend(qkv, kv, batch, no_rope, None if sinks is None else sinks.float())
        out = out.view(len(qkv), -1, self.head_size)[:, :, : self.call.value_size].contiguous()
        return (torch.cat(self._collectives.all_gather(out), 1) if has_all_heads else out).to(value.dtype)

    def store_and_attend(
        self, qkv: Tensor, kv: Tensor, batch: ForwardBatch, rope: Rope, sinks: Tensor | None = None
    ) -> Tensor:
        self._backend.rope_and_store(qkv, kv, batch, rope, None)
        return self._backend.attend(qkv, kv, batch, None, self.call.window, sinks)

    def _pad(self, heads: Tensor) -> Tensor:
        missing = self.head_size - heads.shape[2]
        return functional.pad(heads, (0, missing)) if missing else heads


@dataclass
class Step:
    """The forward pass that is running on this thread.

    `layers`, `kv` and `batches` each have one entry for each attention call, in the order of the calls.
    """

    layers: Sequence[PagedAttention]
    kv: Sequence[Tensor]
    batches: Sequence[ForwardBatch]
    after_layer: Callable[[int], None] = lambda _: None
    calls_made: int = 0

    def next_layer(self) -> tuple[PagedAttention, Tensor, ForwardBatch]:
        """Returns the layer, the KV and the batch of the attention call that starts now.

        It calls `after_layer` for the previous layer only now, because the collectives in between show that
        every rank has written that layer's KV.
        """
        index, self.calls_made = self.calls_made, self.calls_made + 1
        if index:
            self.after_layer(index - 1)
        return self.layers[index], self.kv[index], self.batches[index]

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a module whose attention calls belong to this step."""
        token = CURRENT_STEP.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            CURRENT_STEP.reset(token)


CURRENT_STEP: ContextVar[Step] = ContextVar("step")  # not every model passes keywords down to its attention


def set_attention(model: nn.Module, implementation: str) -> None:
    """Selects the attention function in every module, of which some have their own copy of the config."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    s_aux: Tensor | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """Maps [tokens, heads, 1, features] to [tokens, 1, heads, features].

    `s_aux` holds the attention sinks. The probe has already read the other arguments.
    """
    layer, kv, batch = CURRENT_STEP.get().next_layer()
    return layer.forward(query[:, :, 0], key[:, :, 0], value[:, :, 0], s_aux, kv, batch)[:, None], None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
