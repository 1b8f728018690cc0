"""Brings a step's images into its forward pass, on every rank. `ModelRunner` calls it.

Rank 0 copies the encoder's outputs to the rows of the step's image tokens, and sends that tensor to the other
ranks. So no other rank sees a pixel, and none can disagree about whether an image has failed.

M-RoPE needs no kernel of its own. A text token has the same position on all three axes, which is its index
plus its request's offset. An image token gets a row at the end of the RoPE table, which the step fills with
each frequency's cosine and sine at the position of that frequency's axis.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributed.pipeline import Pipeline
from ..kernels.attention.interface import ForwardBatch, ImageFeatures, Ints
from ..layers.base import LayerContext
from ..runner.input_batch import HostBatch, upload
from ..scheduler.output import ImageSpan, ImageStep
from .config import VisionConfig

if TYPE_CHECKING:  # It imports transformers' modules, for which a text model should not wait.
    from .encoder import ImageEncoder

_IS_IMAGE, _ROPE_SHIFT, _LOOKAHEAD = range(3)  # the rows of `StepImages.tables`


class StepImages(NamedTuple):
    """What the images add to each token of a step. All of it is zero for a step without images."""

    # [3, tokens], int32: whether a token is an image's, how far its row of the RoPE table is from its
    # position plus its request's offset, and how many later tokens it sees.
    tables: Tensor
    is_image: Tensor  # [tokens, 1], bool
    features: Tensor  # [1 + DeepStack layers, tokens, hidden size]

    def first(self, num_tokens: int) -> "StepImages":
        tables, is_image, features = self
        return StepImages(tables[:, :num_tokens], is_image[:num_tokens], features[:, :num_tokens])


class ImageInputs:
    """One rank's state for images: each row's M-RoPE offset, and the inputs of the CUDA graphs with prefill.

    The runners of pdmux share it. Only those that prefill use the graphs' inputs, and they take turns.
    """

    def __init__(
        self,
        config: VisionConfig,
        ctx: LayerContext,
        encoder: "ImageEncoder | None",
        pipeline: Pipeline | None,
        num_rows: int,
        context_length: int,
    ) -> None:
        self.encoder = encoder
        self._config, self._ctx, self._pipeline = config, ctx, pipeline
        self._first_image_row = context_length  # of the RoPE table
        self._host_offsets = np.zeros(num_rows, np.int32)
        self._offsets = torch.zeros(num_rows, dtype=torch.int32, device=ctx.device)
        self._axes = torch.tensor(config.mrope_axes * 2, dtype=torch.int64, device=ctx.device)
        self.graph_inputs = self._allocate(0)
        self._num_dirty_tokens = 0  # how many of the graphs' inputs are not zero

    def reserve_graph_inputs(self, num_tokens: int) -> None:
        """Allocates the inputs of the graphs. Call it before the first capture."""
        self.graph_inputs = self._allocate(num_tokens)

    def start_step(self, step: ImageStep) -> dict[bytes, str]:
        """Runs the step's work for the encoder, and sets the offsets that have changed.

        Returns why some of the step's images have no features, by key. Their tokens will get zeros.
        """
        if self.encoder:
            self.encoder.run(step)
        if step.rope_offsets:
            changes = np.array([*step.rope_offsets.items()], np.int32).T
            self._host_offsets[changes[0]] = changes[1]
            rows, offsets = upload(changes, self._ctx.device)
            self._offsets[rows] = offsets
        errors = self.encoder.errors if self.encoder else {}
        return {span.key: errors[span.key] for span in step.spans if span.key in errors}

    def prepare(self, step: ImageStep | None, host: HostBatch) -> StepImages | None:
        """Returns the inputs for a step with image tokens. A graph with prefill finds them in its own."""
        if host.has_prefill and self._num_dirty_tokens:
            for tensor in self.graph_inputs.first(self._num_dirty_tokens):
                tensor.zero_()
            self._num_dirty_tokens = 0
        if not (step and step.spans):
            return None
        num_tokens = len(host.tokens)
        if host.has_prefill and num_tokens <= len(self.graph_inputs.is_image):
            inputs, self._num_dirty_tokens = self.graph_inputs.first(num_tokens), num_tokens
        else:
            inputs = self._allocate(num_tokens)
        self._fill(inputs, step.spans, host)
        if self._pipeline or not self._ctx.collectives.is_alone:
            inputs.features.copy_(self._share(inputs.features.contiguous()))
        return inputs

    def apply(self, batch: ForwardBatch, inputs: StepImages | None) -> None:
        """Adds the images to a batch, and applies M-RoPE's offsets. It can run in a CUDA graph."""
        self.shift_positions(batch)
        if inputs is None:
            return
        tables, is_image, features = inputs.first(len(batch.tokens))
        batch.images = ImageFeatures(is_image, features)
        if batch.rope_positions is not None:
            batch.rope_positions += tables[_ROPE_SHIFT]
        if self._config.bidirectional_layers:
            batch.last_visible = batch.positions + tables[_LOOKAHEAD]

    def shift_positions(self, batch: ForwardBatch) -> None:
        """Applies M-RoPE's offsets to a batch of text tokens. It can run in a CUDA graph."""
        if self._config.mrope_axes:
            batch.rope_positions = self._offsets.index_select(0, batch.rows).add_(batch.positions)

    def _allocate(self, num_tokens: int) -> StepImages:
        ctx, layers = self._ctx, 1 + self._config.num_deepstack_layers
        tables = ctx.empty(3, num_tokens, dtype=torch.int32)
        is_image = ctx.empty(num_tokens, 1, dtype=torch.bool)
        features = ctx.empty(layers, num_tokens, self._config.hidden_size)
        return StepImages(tables.zero_(), is_image.zero_(), features.zero_())

    def _fill(self, inputs: StepImages, spans: list[ImageSpan], host: HostBatch) -> None:
        device, tables = self._ctx.device, np.zeros((3, len(host.tokens)), np.int32)
        firsts, rows, starts, _ = host.sequences
        span_of_row = {int(row): index for index, row in enumerate(rows)}
        text_starts = firsts.copy()  # for each span, the first token after the images that have been handled
        axis_positions: list[Ints] = []
        for span in spans:
            index = span_of_row[span.row]
            first = firsts[index] + span.start - starts[index]
            end = first + span.length
            tokens = first + np.flatnonzero(host.tokens[first:end] == self._config.spec.token_id)
            tables[_IS_IMAGE, tokens] = 1
            self._copy_features(inputs.features, span, tokens)
            if self._config.bidirectional_layers and len(tokens):
                run_ends = tokens[np.diff(tokens, append=-1) != 1]
                tables[_LOOKAHEAD, tokens] = run_ends[np.searchsorted(run_ends, tokens)] - tokens
            if self._config.mrope_axes:
                offset, table_row = self._host_offsets[span.row], sum(map(len, axis_positions))
                tables[_ROPE_SHIFT, text_starts[index] : first] = span.rope_offset - offset
                tables[_ROPE_SHIFT, first:end] = self._first_image_row + table_row - span.start - offset
                axis_positions.append(_axis_positions(span))
                text_starts[index] = end
        inputs.tables.copy_(upload(tables, device))
        inputs.is_image.copy_(inputs.tables[_IS_IMAGE, :, None])
        if axis_positions:
            positions = upload(np.concatenate(axis_positions), device).long().index_select(1, self._axes)
            cos_sin, first_row = self._ctx.cos_sin[0], self._first_image_row
            cos_sin[first_row : first_row + len(positions)] = cos_sin.gather(0, positions)

    def _copy_features(self, into: Tensor, span: ImageSpan, tokens: Ints) -> None:
        features = self.encoder.features.get(span.key) if self.encoder else None
        if features is None or not len(tokens):
            return
        part = features[:, span.first_feature : span.first_feature + len(tokens)]
        if tokens[-1] - tokens[0] < len(tokens):
            into[:, tokens[0] : tokens[-1] + 1] = part
        else:
            into[:, upload(tokens, into.device)] = part

    def _share(self, features: Tensor) -> Tensor:
        """Gives every rank the features of rank 0, which is in the last stage. The others hold zeros."""
        if self._pipeline is None or self._pipeline.is_last:
            self._ctx.collectives.all_reduce(features)
        if self._pipeline:
            self._pipeline.broadcast_from_last_stage(features)
        return features


def _axis_positions(span: ImageSpan) -> Ints:
    """Returns the time, the row and the column of each of the span's tokens, [tokens, 3]."""
    cells = np.arange(span.first_feature, span.first_feature + span.length, dtype=np.int32)
    image_start = span.start - span.first_feature + span.rope_offset
    return image_start + np.stack((0 * cells, *np.divmod(cells, span.columns)), 1)
