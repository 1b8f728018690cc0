"""What the blocks of a layer are built from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.interface import Fp8Matrix, Kernels, LinearKernel, Norm
from ..loader.checkpoint import ShardRange
from ..loader.tensor_reader import TensorReader
from ..lora.bank import AdapterBank
from ..models.sharding import Matrix, Sharding


@dataclass(frozen=True)
class LayerBuilder:
    sharding: Sharding
    reader: TensorReader
    kernels: Kernels
    cos_sin: Tensor  # of `ModelSource`
    fp8_kv: bool
    adapters: AdapterBank | None = None

    def projection(self, matrix: Matrix, has_bias: bool = False, is_head: bool = False) -> LinearKernel:
        has_bias = (
            has_bias and not matrix.columns.kept.start
        )  # products that are summed over ranks add it once
        bias = self.reader.stacked(matrix.rows, "bias") if has_bias else None
        if isinstance(weight := self.reader.matrix(matrix, is_head), Fp8Matrix):
            base = self.kernels.fp8_linear(weight, bias, self.reader.dtype)
        else:
            base = self.kernels.linear(weight, bias)
        return self.adapters.adapt(base, matrix) if self.adapters else base

    def norm(self, index: int, name: str, size: int | None = None) -> Norm:
        """Of a layer. By default it is as long as a hidden state."""
        return self.norm_named(f"model.layers.{index}.{name}", size)

    def norm_named(self, name: str, size: int | None = None) -> Norm:
        config, rows = self.sharding.config, {name: ShardRange.whole(size) if size else self.sharding.hidden}
        if not config.traits.offset_norms:
            return Norm(self.reader.stacked(rows, "weight"), config.eps)
        wide = replace(self.reader, dtype=torch.float32)  # 16 bits would round the sum
        return Norm(wide.stacked(rows, "weight") + 1, config.eps)

    def output_norm(self, index: int, name: str) -> Callable[[Tensor], Tensor]:
        """What a block's output passes once it is summed over the ranks: in most families, nothing."""
        config, kernels = self.sharding.config, self.kernels
        if not config.traits.output_norms:
            return lambda update: update
        norm = self.norm(index, name)
        return lambda update: kernels.add_norm(None, update, norm)
