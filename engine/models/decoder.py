"""The one decoder that every supported family shares."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..distributed.collectives import Collectives
from ..kernels.attention.interface import ForwardBatch
from ..layers.attention import Attention, MlaAttention
from ..layers.builder import LayerBuilder
from ..layers.mlp import Mlp
from ..layers.moe import FusedMoe
from ..loader.checkpoint import EMBEDDING, HEAD, ShardRange
from .sharding import Matrix, vocabulary_parts
from .tensor_dump import TensorDump


class Decoder:
    """One rank's part of the model. All ranks of a stage make the same calls in the same order."""

    def __init__(self, parts: LayerBuilder, collectives: Collectives) -> None:
        sharding, reader, hidden = parts.sharding, parts.reader, parts.sharding.hidden
        self.config = config = sharding.config
        self.collectives = collectives
        self.dump: TensorDump | None = None
        self.adapters = parts.adapters
        self.dtype = reader.dtype
        self._sharding = sharding
        self._kernels = parts.kernels

        def layer(index: int) -> tuple[Attention | MlaAttention, Mlp | FusedMoe]:
            latent, mixture = config.traits.latent, config.mixture_at(index)
            return (
                MlaAttention(parts, index, latent) if latent else Attention(parts, index),
                FusedMoe(parts, index, mixture) if mixture else Mlp(parts, index),
            )

        # A fine-tune may have trained its head apart and left the flag on. transformers then unties them too.
        tied = reader.weights.tied_matrix() if config.tied_embeddings else None
        has_both = sharding.has_embedding and sharding.has_head
        shares = has_both and tied is not None and not (reader.scheme and reader.scheme.at_load)
        # The largest tensors come first: loading one takes scratch memory of its own size.
        if sharding.has_head and not shares:
            self._head = parts.projection(
                Matrix({tied or HEAD: sharding.vocabulary}, hidden), is_head=True
            ).forward
        if sharding.has_embedding:
            rows = {tied or EMBEDDING: ShardRange.whole(config.vocab_size)}
            self._embedding = reader.stacked(rows, "weight", hidden)
        if shares:
            own = sharding.vocabulary.kept
            self._head = parts.kernels.linear(
                self._embedding[own.start : own.stop], None, shared=True
            ).forward
        self._layers = [layer(index) for index in sharding.layers]
        self._groups = [config.group_at(index) for index in sharding.layers]
        self._output_norms = [
            [parts.output_norm(index, f"post_{block}_layernorm") for block in ("attention", "feedforward")]
            for index in sharding.layers
        ]
        # Then a block's last product is all of its update, and may go straight to the residual.
        self._is_whole = collectives.is_alone and not config.traits.output_norms
        self._final_norm = parts.norm_named("model.norm")
        self._embedding_scale = float(torch.tensor(config.traits.embedding_scale, dtype=reader.dtype))
        shards = vocabulary_parts(config.vocab_size, collectives.size)
        self._repeated_logits = [0, *(before.stop - shard.start for before, shard in pairwise(shards))]

    def forward(
        self,
        tokens: Tensor,
        batch: ForwardBatch,
        kv: Sequence[Tensor],
        keep: Tensor | None,
        after_layer: Callable[[int], None],
        arrived: Tensor | None = None,
        before_keep: Callable[[Tensor], None] = lambda _: None,
    ) -> Tensor:
        """Writes every token's KV, and returns what `head` takes for the tokens in `keep` (None: all).

        A stage after the first starts from the states that have `arrived`, and overwrites them. One before
        the last returns those for the next. `after_layer` counts from the stage's first layer. It follows a
        sum over ranks, so by then every rank has written that layer's KV.

        `before_keep` gets states of all tokens, as [tokens, features], before those outside `keep` are
        dropped. A NaN in a token's KV shows in that token's row.
        """
        total, dump, outputs = self.collectives.all_reduce, self.dump, []
        residual, update = self._embed(tokens) if arrived is None else arrived, None
        groups, last = len(self.config.pattern), len(self._layers) - 1
        batches = batch.by_group(groups)
        for index, (attention, mlp) in enumerate(self._layers):
            attended = attention.attend(update, residual, kv[index // groups], batches[self._groups[index]])
            if keep is not None and index == last and not dump:  # no token affects another now
                before_keep(residual)
                before_keep(attended)  # the last layer's own KV has not reached the residual yet
                if self.adapters and len(keep):
                    self.adapters.select(batch.rows.index_select(0, keep))
                attended, residual, keep = (
                    attended.index_select(0, keep),
                    residual.index_select(0, keep),
                    None,
                )
                if not len(residual):
                    return residual
            attention_norm, mlp_norm = self._output_norms[index]
            if self._is_whole:
                update = attention.output.forward_add_residual(attended, residual)
            else:
                update = attention_norm(total(attention.output.forward(attended)))
            after_layer(index)
            update = mlp.feed(update, residual, self._is_whole)
            if update is not None and not self._is_whole:
                update = mlp_norm(total(update))
            if dump and dump.is_open:
                self._kernels.add_norm(update, output := residual.clone(), self._final_norm)
                outputs.append(output.cpu())  # the device has no room planned for them
        if dump and dump.is_open:
            dump.save(tokens, batch, dict(zip(self._sharding.layers, outputs, strict=True)))
        hidden = self._kernels.add_norm(update, residual, self._final_norm)
        if not self._sharding.has_head:  # as for the dump, the norm ran for its sum alone
            return residual
        if keep is None:
            return hidden
        before_keep(hidden)
        return hidden.index_select(0, keep)

    def head(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self.collectives.size == 1:
            return logits
        parts = zip(self.collectives.all_gather(logits), self._repeated_logits, strict=True)
        return torch.cat([part[:, repeated:] for part, repeated in parts], dim=1)

    def _embed(self, tokens: Tensor) -> Tensor:
        states = self._embedding.index_select(0, tokens)
        return states if self._embedding_scale == 1 else states.mul_(self._embedding_scale)
