"""EAGLE-3 heads, which are trained for a finished model and published separately.

`fc` projects the inputs of three of the target's layers to one hidden state. The head's layer is a Llama or
Qwen3 layer whose QKV projection reads the next token's embedding and that state side by side. Its LM head
usually has only the most frequent tokens. `eagle3_config.py` reads the published layouts.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from ....common.errors import SetupError
from ...kernels.attention.interface import ForwardBatch
from ...layers.attention import Attention
from ...layers.base import LayerContext
from ...layers.decoder_layer import DecoderLayer
from ...layers.embedding import Embedding, LmHead
from ...layers.linear import Linear, QkvParallelLinear, RowParallelLinear
from ...layers.norm import RmsNorm
from ...layers.parameter import MatrixShard, Parameter, Parameters, ShardRange, WeightSource
from ..causal_lm import CausalLM
from ..source import ModelSource
from .base import DraftHead
from .source import layer_builder
from .target_states import TargetStates


class Eagle3Options(NamedTuple):
    """How an EAGLE-3 head is wired, and under which names its checkpoint has the parts that vary."""

    target_layers: tuple[int, ...]  # see `TargetStates.layers`; a head without them has no `fc`
    draft_vocab_size: int | None  # None if it uses the target's LM head
    norm_before_fc: bool  # one RMSNorm of all the target's states together precedes `fc`
    fc_norms: tuple[str, ...]  # an RMSNorm of each of those states follows that
    has_fc_bias: bool
    norm_before_residual: bool  # the residual stream starts after `hidden_norm`, and not before it
    norm_output: bool  # the next draft pass gets the output of the final norm, and not its input
    has_embedding: bool  # if False, it uses the target's
    d2t_name: str | None  # None if its tokens have the target's ids
    prefix: str  # of every module but the LM head
    layer: str  # the layer's module, with that prefix


class _Eagle3Attention(Attention):
    """Attention whose input is normalised already. The head applies `norm` to the embedding's half of it."""

    def _project(self, update: Tensor | None, residual: Tensor) -> Tensor:
        return self.qkv_proj.forward(residual).view(len(residual), -1, self._head_size)


class Eagle3Head(DraftHead):
    """An EAGLE-3 head. Every rank computes the whole of `fc`, which saves a collective."""

    def __init__(
        self, source: ModelSource, options: Eagle3Options, ctx: LayerContext, target: CausalLM
    ) -> None:
        super().__init__(ctx, target)
        self._options, self.target_layers = options, options.target_layers
        prefix, target_size = options.prefix, target.config.hidden_size
        inputs = ShardRange.whole(len(options.target_layers) * target_size)
        self.lm_head = self.embedding = self.input_norm = self.fc = None
        if options.draft_vocab_size:
            self.lm_head = LmHead(_with_config(ctx, vocab_size=options.draft_vocab_size), "lm_head", None)
        if options.has_embedding:
            self.embedding = Embedding(ctx, f"{prefix}embed_tokens", scale=1.0)
        if options.norm_before_fc:
            self.input_norm = RmsNorm(ctx, f"{prefix}input_norm", inputs.length)
        self.fc_norms = tuple(RmsNorm(ctx, module, target_size) for module in options.fc_norms)
        if options.target_layers:
            self.fc = Linear(
                ctx, MatrixShard({f"{prefix}fc": ctx.sharding.hidden}, inputs), options.has_fc_bias
            )
        self.hidden_norm = RmsNorm(ctx, f"{options.layer}.hidden_norm")
        self.layer = _build_layer(source, ctx, options.layer)
        self.final_norm = RmsNorm(ctx, f"{prefix}norm")
        self._target_ids: Tensor | None = None  # [draft vocabulary], the target's id of each token

    def create(self) -> Parameters:
        name, size = self._options.d2t_name, self._options.draft_vocab_size
        if not (name and size):
            return {}
        self._target_ids = self.ctx.empty(size, dtype=torch.int64)
        return {name: Parameter(self._target_ids, (ShardRange.whole(size),), self._load_target_ids)}

    def read_target(self, states: TargetStates, indices: Tensor | None = None) -> Tensor:
        joined = super().read_target(states, indices)
        if self.input_norm:
            joined = self.input_norm.forward(None, joined)
        if self.fc_norms:
            parts = zip(self.fc_norms, joined.chunk(len(self.fc_norms), 1), strict=True)
            joined = torch.cat([norm.forward(None, part.contiguous()) for norm, part in parts], 1)
        return self.fc.forward(joined) if self.fc else joined

    def compute_logits(self, hidden: Tensor) -> Tensor:
        normalized = hidden if self._options.norm_output else self.final_norm.forward(None, hidden)
        logits = self.lm_head.forward(normalized) if self.lm_head else self._target.compute_logits(normalized)
        if self._target_ids is None:
            return logits
        widened = logits.new_full((len(logits), self._target.config.vocab_size), -torch.inf)
        return widened.index_copy_(1, self._target_ids, logits)

    def _combine(self, next_tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.embedding.forward(next_tokens) if self.embedding else self._target.embed(next_tokens)
        normalized = self.hidden_norm.forward(None, hidden)
        joined = torch.cat((self.layer.attention.norm.forward(None, embedded), normalized), 1)
        return joined, normalized if self._options.norm_before_residual else hidden

    def _output(self, update: Tensor | None, residual: Tensor) -> Tensor:
        if update is None and not self._options.norm_output:
            return residual
        normalized = self.final_norm.forward(update, residual)  # It also adds `update` to `residual`.
        return normalized if self._options.norm_output else residual

    def _own_batch(self, batch: ForwardBatch) -> ForwardBatch:
        """The head has a RoPE table of its own, without the rows that the target adds for images."""
        return replace(super()._own_batch(batch), rope_positions=None)

    def _load_target_ids(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """Reads `d2t`, which holds the difference between each token's two ids."""
        size, vocab_size = len(parameter.data), self._target.config.vocab_size
        if not checkpoint.has_stored_tensors:
            parameter.data.copy_(torch.arange(size) * vocab_size // size)
            return
        ids = torch.arange(size) + checkpoint.view(name, [size], torch.int64, torch.int32)
        if ids.min() < 0 or ids.max() >= vocab_size or len(set(ids.tolist())) < size:
            raise SetupError(
                f"{name!r} must map its {size} tokens to distinct ones of the model's {vocab_size}"
            )
        parameter.data.copy_(ids)


def _build_layer(source: ModelSource, ctx: LayerContext, prefix: str) -> DecoderLayer:
    """Builds the family's decoder layer, but with a QKV projection that has twice the inputs."""
    family, config, module = layer_builder(source, ctx), ctx.sharding.config, f"{prefix}.self_attn"
    query, key, value, output = (f"{module}.{name}_proj" for name in "qkvo")
    twice_as_wide = _with_config(ctx, hidden_size=2 * config.hidden_size)
    attention = _Eagle3Attention(
        ctx,
        module,
        family.build_norm(f"{prefix}.input_layernorm"),
        QkvParallelLinear(twice_as_wide, 0, query, key, value, config.arch.qkv_bias),
        family.build_rope(0, module),
        RowParallelLinear(ctx, output, config.heads * config.head_size, config.arch.output_bias),
        index=0,
    )
    mlp = family.build_mlp(0, f"{prefix}.mlp", family.build_norm(f"{prefix}.post_attention_layernorm"))
    return DecoderLayer(ctx, attention, mlp)


def _with_config(ctx: LayerContext, **sizes: int) -> LayerContext:
    """Returns a context for a layer that reads other sizes from the configuration than the head has."""
    return replace(ctx, sharding=replace(ctx.sharding, config=structs.replace(ctx.sharding.config, **sizes)))
