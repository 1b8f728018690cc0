"""The base class of all model families: an embedding, a stack of decoder layers, a norm and an LM head.

`ModelRunner` calls `embed`, `forward` and `compute_logits`. A family's file subclasses `Decoder`, usually
through `LlamaForCausalLM`, to read its configuration, name its tensors and build its layers.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor

from ..kernels.attention.interface import ForwardBatch
from ..layers.base import LayerContext
from ..layers.decoder_layer import DecoderLayer, ShortcutMoeLayer
from ..layers.embedding import Embedding, LmHead
from ..layers.norm import RmsNorm
from .causal_lm import CausalLM
from .config import ArchConfig
from .heads.target_states import TargetStates
from .tensor_dump import HiddenStates
from .two_batch_overlap import run_layers_overlapped


class Decoder(CausalLM):
    """One rank's part of a causal LM. All ranks of a pipeline stage make the same calls in the same order."""

    model_types: ClassVar[tuple[str, ...]]  # the values of `model_type` in config.json that select the family
    activation: ClassVar[tuple[str, str]]  # its field in config.json, and the supported value
    per_layer_fields: ClassVar[frozenset[str]] = frozenset()  # those that `per_layer_config` may set
    embedding_module: ClassVar[str]
    layers_module: ClassVar[str]
    final_norm_module: ClassVar[str]
    lm_head_module: ClassVar[str]

    @classmethod
    @abstractmethod
    def read_arch(cls, hf: Any) -> ArchConfig:
        """Reads transformers' configuration of the text model, and refuses what the family cannot honour."""

    @abstractmethod
    def build_layer(self, index: int, prefix: str) -> DecoderLayer:
        """Builds the layer whose tensor names start with `prefix`. Layers may differ in attention and MLP."""

    def build_norm(self, module: str) -> RmsNorm:
        """Builds a norm of the hidden state."""
        return RmsNorm(self.ctx, module)

    def __init__(self, ctx: LayerContext) -> None:
        super().__init__(ctx)
        sharding, config = ctx.sharding, ctx.sharding.config

        # A fine-tune may have trained its own LM head and left `tie_word_embeddings` on. The head and the
        # embedding are then loaded separately, as in transformers.
        modules = self.embedding_module, self.lm_head_module
        tied = ctx.checkpoint.tied_module(*modules) if config.tied_embeddings else None
        self.embedding = self.lm_head = None
        if sharding.layers.start == 0:
            self.embedding = Embedding(ctx, tied or self.embedding_module, config.arch.embedding_scale)
        if sharding.layers.stop == config.layers:
            self.lm_head = LmHead(ctx, tied or self.lm_head_module, self.embedding if tied else None)
        self.layers = {n: self.build_layer(n, f"{self.layers_module}.{n}") for n in sharding.layers}
        self.final_norm = self.build_norm(self.final_norm_module)

    def sublayers(self) -> Iterable[object]:
        """Returns the sublayers in loading order.

        The LM head and the embedding load first, because loading a matrix takes scratch memory of its own
        size and these two are the largest.
        """
        is_tied = self.lm_head and self.lm_head.tied_to  # the embedding is then a sublayer of the head
        return self.lm_head, None if is_tied else self.embedding, *self.layers.values(), self.final_norm

    @contextmanager
    def only_representative_layers(self) -> Iterator[None]:
        """Keeps the first layer of each structure, the last layer, and the middle one.

        The middle one counts because a checkpoint may leave its first and last layers unquantised. All ranks
        of a stage choose the same layers, so their collectives match.
        """
        every, indices, first_of = self.layers, self.ctx.sharding.layers, dict[Hashable, int]()
        for index, layer in every.items():
            first_of.setdefault((self.config.layer_type_at(index), *map(type, layer.walk())), index)
        kept = {*first_of.values(), indices[len(indices) // 2], indices[-1]}
        self.layers = {index: every[index] for index in sorted(kept)}
        yield
        self.layers = every

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.embedding, "only the first pipeline stage has the embedding"
        return self.embedding.forward(tokens)

    def forward(
        self,
        residual: Tensor,
        batch: ForwardBatch,
        kv: Sequence[Tensor],
        logits_indices: Tensor | None,
        after_layer: Callable[[int], None],
        check_for_nan: Callable[[Tensor], None],
        capture: HiddenStates | None = None,
        target_states: TargetStates | None = None,
    ) -> Tensor:
        """Runs this pipeline stage's layers, each of which writes to its own view of the pool in `kv`.

        `residual` holds the input embeddings, or the previous stage's output, and is overwritten. The last
        stage returns the normalised hidden states of the tokens in `logits_indices` (None selects all
        tokens). An earlier stage returns the residual stream for the next one. `capture` receives the outputs
        of the layers it names, and `target_states` those that a draft head reads.

        `after_layer` is given the layer's position within the stage. It follows an all-reduce, so by then
        every rank has written that layer's KV. `check_for_nan` is given [tokens, features] states of all
        tokens, before the tokens outside `logits_indices` are dropped. A NaN in a token's KV shows in that
        token's row.
        """
        if batch.halves:
            run_layers_overlapped(self, residual, batch, kv, after_layer, target_states)
            return self._finish(None, residual, logits_indices, check_for_nan, target_states)
        batches, last, update = batch.by_group(len(self.config.pattern)), len(kv) - 1, None
        shortcut: Tensor | None = None
        # With DP attention the other ranks expect all of this rank's tokens in every MoE layer.
        keeps_all_tokens = (
            capture or self.ctx.dispatcher or (target_states and target_states.needs_last_layer)
        )
        images = batch.images
        if images and self.embedding:
            residual = images.replace_embeddings(residual)
        for index, layer in self.layers.items():
            position = index - self.ctx.sharding.layers.start
            if images and 0 < index < len(images.by_layer):
                if self.ctx.kernels.is_batch_invariant:  # adds `update` first, as a pipeline stage's end does
                    self.final_norm.forward(update, residual)
                    update = None
                residual += images.by_layer[index]
            layer_batch = batches[self._kv_groups[position]]
            attended = layer.attention.forward(update, residual, kv[position], layer_batch)
            if target_states:  # The attention block has added `update`, so `residual` is the layer's input.
                target_states.record_input(index, residual)
            # After the last attention no token affects another, so the output projection and the MLP run only
            # for the tokens that need logits.
            if logits_indices is not None and position == last and not keeps_all_tokens:
                check_for_nan(residual)
                check_for_nan(attended)  # the last layer's own KV has not reached the residual stream yet
                if self.adapters and len(logits_indices):
                    self.adapters.select(batch.rows.index_select(0, logits_indices))
                attended, residual = (
                    attended.index_select(0, logits_indices),
                    residual.index_select(0, logits_indices),
                )
                shortcut = None if shortcut is None else shortcut.index_select(0, logits_indices)
                logits_indices = None
                if not len(residual):
                    return residual
            update = layer.project_attention(attended, residual)
            after_layer(position)
            if isinstance(layer, ShortcutMoeLayer):
                update, shortcut = layer.forward_with_shortcut(update, residual, shortcut)
            else:
                update = layer.forward_mlp(update, residual)
            if capture and index in capture.layers:
                self.final_norm.forward(update, output := residual.clone())  # run only for its residual add
                capture.outputs[index] = output.to(capture.device)
        return self._finish(update, residual, logits_indices, check_for_nan, target_states)

    def _finish(
        self,
        update: Tensor | None,
        residual: Tensor,
        logits_indices: Tensor | None,
        check_for_nan: Callable[[Tensor], None],
        target_states: TargetStates | None,
    ) -> Tensor:
        """Ends `forward` after the last layer."""
        hidden = self.final_norm.forward(update, residual)
        if target_states:
            target_states.record_output(residual, hidden)
        if not self.lm_head:  # here too, the norm ran only for its residual add
            return residual
        if logits_indices is None:
            return hidden
        check_for_nan(hidden)
        return hidden.index_select(0, logits_indices)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        assert self.lm_head, "only the last pipeline stage has the LM head"
        logits, cap = self.lm_head.forward(hidden), self.config.arch.logit_cap
        return self.ctx.kernels.soft_cap(logits, cap) if cap else logits
