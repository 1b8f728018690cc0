"""Holds a rank's slice of every LoRA adapter on its device, and applies each token's own adapter.

The loader attaches the bank to a model's linear layers. Before each step the runner tells it which adapter
each row of the page table uses, and inside the forward pass which row each token belongs to.
"""

import threading
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.interface import AdapterStack, AdapterWork, Kernels, LinearKernel
from ..layers.linear import Linear
from ..layers.parameter import MatrixShard
from ..quantization.base import WeightContext
from ..quantization.methods import LinearMethod
from ..runner.input_batch import upload
from ..scheduler.output import SchedulerOutput
from .adapters import Adapter

_NO_ADAPTER = -1
_RANK_MULTIPLE = 16  # LoRA ranks are padded to the narrowest GEMM that tensor cores can run


class _ForwardState(threading.local):
    """The adapters of this thread's forward pass. With pdmux on the CPU, two run at once."""

    work: AdapterWork


class LoraLinear(LinearKernel):
    """Runs a layer's base GEMM and adds each token's LoRA output. The base GEMM is then never fused."""

    def __init__(
        self, kernels: Kernels, base: LinearMethod, stack: AdapterStack, state: _ForwardState
    ) -> None:
        super().__init__(kernels)
        self._base, self._stack, self._state = base, stack, state

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.add_adapters(self._base.apply(x).contiguous(), x, self._stack, self._state.work)


class AdapterBank:
    """A rank's adapters. Each token's adapter is looked up on the device, so one graph serves any mix."""

    def __init__(
        self, ctx: WeightContext, adapters: Iterable[Adapter], linears: Sequence[Linear], num_rows: int
    ) -> None:
        """Attaches the adapters to `linears`. A layer that no adapter targets keeps its fused kernels."""
        self._ctx, self._adapters, self._state = ctx, _distinct(adapters), _ForwardState()
        self._indices = {adapter.digest: index for index, adapter in enumerate(self._adapters)}
        self._row_adapters = ctx.empty(num_rows + 1, dtype=torch.int32).fill_(_NO_ADAPTER)
        self._row_digests: dict[int, str | None] = {}  # the host's copy of `_row_adapters`
        _require_all_targets(self._adapters, linears)
        for linear in linears:
            if rank := _padded_rank(self._adapters, linear.matrix):
                stack = self._stack(linear.matrix, rank)
                linear.lora = LoraLinear(ctx.kernels, linear.method, stack, self._state)

    def update_rows(self, step: SchedulerOutput) -> None:
        """Uploads the adapters of the rows that have changed. Call it before a step, outside its graph."""
        wanted = ((span.row, step.adapters.get(span.row)) for span in step.spans)
        if changed := {row: digest for row, digest in wanted if self._row_digests.get(row) != digest}:
            self._row_digests.update(changed)
            indices = [_NO_ADAPTER if each is None else self._indices[each] for each in changed.values()]
            rows, values = upload(np.array([list(changed), indices], np.int32), self._ctx.device)
            self._row_adapters[rows] = values

    def select(self, rows: Tensor) -> AdapterWork:
        """Sets the row of each token for the GEMMs that follow. The result is for `resume`."""
        token_adapters = self._row_adapters.index_select(0, rows)
        self._state.work = self._ctx.kernels.group_by_adapter(token_adapters, len(self._indices))
        return self._state.work

    def resume(self, work: AdapterWork) -> None:
        """Returns to the tokens of an earlier `select`, when the two halves of a batch take turns."""
        self._state.work = work

    def _stack(self, matrix: MatrixShard, rank: int) -> AdapterStack:
        """Slices all adapters as `matrix` is sliced, so a row-parallel layer's all-reduce sums them too."""
        count, (height, width) = len(self._adapters), matrix.shape
        lora_a = self._ctx.empty(count, len(matrix.rows), rank, width).zero_()
        lora_b = self._ctx.empty(count, height, rank).zero_()
        bounds = (0, *accumulate(len(shard.kept) for shard in matrix.rows.values()))
        for index, adapter in enumerate(self._adapters):
            for part, (module, rows) in enumerate(matrix.rows.items()):
                if weights := adapter.modules.get(module):
                    scaled = weights.lora_b[rows.slice].float() * weights.scale
                    lora_a[index, part, : weights.rank] = weights.lora_a[:, matrix.columns.slice]
                    lora_b[index, bounds[part] : bounds[part + 1], : weights.rank] = scaled
        return AdapterStack(lora_a, lora_b, bounds)


def adapter_bytes(adapters: Iterable[Adapter], linears: Iterable[Linear], dtype: torch.dtype) -> int:
    """Returns the device memory that an `AdapterBank` takes for these layers."""
    distinct, matrices = _distinct(adapters), (linear.matrix for linear in linears)
    sizes = (_padded_rank(distinct, m) * (m.shape[0] + len(m.rows) * m.shape[1]) for m in matrices)
    return len(distinct) * sum(sizes) * dtype.itemsize


def _distinct(adapters: Iterable[Adapter]) -> list[Adapter]:
    """Returns the adapters without duplicates, so that one that is served under two names is stored once."""
    return list({adapter.digest: adapter for adapter in adapters}.values())


def _require_all_targets(adapters: Iterable[Adapter], linears: Iterable[Linear]) -> None:
    """Refuses an adapter for a module that one of this rank's layers lacks.

    Adapters are read before the weights, and a checkpoint may then turn out to name a module differently.
    """

    def layer_of(module: str) -> str | None:
        return next(filter(str.isdigit, module.split(".")), None)

    loaded = {module for linear in linears for module in linear.matrix.rows}
    layers = set(map(layer_of, loaded)) - {None}
    for adapter in adapters:
        for module in adapter.modules.keys() - loaded:
            if layer_of(module) in layers:
                raise SetupError(
                    f"a LoRA adapter targets {module}, but this checkpoint has another name for that module; "
                    "merge the adapter into the model's weights instead"
                )


def _padded_rank(adapters: list[Adapter], matrix: MatrixShard) -> int:
    """Returns the highest LoRA rank that any adapter has in this matrix, rounded up; 0 if none targets it."""
    ranks = (each.modules[name].rank for each in adapters for name in matrix.rows if name in each.modules)
    return -(-max(ranks, default=0) // _RANK_MULTIPLE) * _RANK_MULTIPLE
