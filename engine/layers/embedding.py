"""The two ends of a model: the token embedding on the first pipeline stage, and the LM head on the last."""

from itertools import pairwise

import torch
from torch import Tensor

from ..quantization.base import UnquantizedLinearMethod
from .base import Layer, LayerContext
from .parameter import MatrixShard, Parameter, Parameters, ShardRange


class Embedding(Layer):
    """The token embedding. Every rank holds all of it, which saves an all-reduce in each step."""

    weight: Tensor

    def __init__(self, ctx: LayerContext, module: str, scale: float) -> None:
        super().__init__()
        self._ctx, self._name = ctx, f"{module}.weight"
        self._shape = ctx.sharding.config.vocab_size, ctx.sharding.config.hidden_size
        self._scale = float(torch.tensor(scale, dtype=ctx.dtype))  # transformers rounds it in the same way

    def create(self) -> Parameters:
        self.weight = self._ctx.empty(*self._shape)
        return {self._name: Parameter(self.weight, tuple(map(ShardRange.whole, self._shape)))}

    def size_bytes(self) -> int:
        return self._shape[0] * self._shape[1] * self._ctx.dtype.itemsize

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.weight.index_select(0, tokens)
        return hidden if self._scale == 1 else hidden.mul_(self._scale)


class LmHead(Layer):
    """Computes logits. The ranks split the vocabulary, and all-gather their parts.

    An unquantised head that is `tied_to` an embedding on the same rank uses a view of that matrix.
    """

    def __init__(self, ctx: LayerContext, module: str, tied_to: Embedding | None) -> None:
        super().__init__()
        # An all-gather needs parts of equal size, so the last part may overlap the one before it.
        vocab_size, ranks = ctx.sharding.config.vocab_size, ctx.sharding.tp_size
        size = -(-vocab_size // ranks)
        starts = [min(rank * size, vocab_size - size) for rank in range(ranks)]
        self._overlaps = [0, *(before + size - start for before, start in pairwise(starts))]
        start = starts[ctx.sharding.tp_rank]
        self._ctx, self._rows = ctx, ShardRange(vocab_size, range(start, start + size))
        matrix = MatrixShard({module: self._rows}, ctx.sharding.hidden)
        self.method = ctx.quant.linear_method(ctx, matrix, is_lm_head=True)
        self.tied_to = tied_to if isinstance(self.method, UnquantizedLinearMethod) else None

    def create(self) -> Parameters:
        return {} if self.tied_to else self.method.create()

    def finish(self) -> None:
        if self.tied_to:
            weight = self.tied_to.weight[self._rows.slice]
            self.method.kernel = self._ctx.kernels.linear(weight, None, shared=True)
        else:
            self.method.finish(None)
        if self.method.kernel.is_repacked:  # the table's views would keep the original matrix alive
            self.parameters = {}

    def size_bytes(self) -> int:
        return 0 if self.tied_to else self.method.size_bytes()

    def forward(self, hidden: Tensor) -> Tensor:
        logits, collectives = self.method.apply(hidden), self._ctx.collectives
        if collectives.size == 1:
            return logits
        parts = zip(collectives.all_gather(logits), self._overlaps, strict=True)
        return torch.cat([part[:, overlap:] for part, overlap in parts], dim=1)
