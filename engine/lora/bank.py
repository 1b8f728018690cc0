"""A rank's part of every adapter on its device, and which of them each token of a step uses."""

import threading
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import AdapterStack, AdapterWork, Kernels, LinearKernel
from ..loader.tensor_reader import TensorReader
from ..models.sharding import Matrix, Sharding
from ..runner.input_batch import upload
from ..scheduler.output import SchedulerOutput
from .adapters import Adapter

_NONE = -1  # in place of an adapter's number
_RANK_STEP = 16  # the narrowest product of a GPU's tensor cores


class _Pass(threading.local):
    """Of the forward pass that this thread is in. Two lanes on the CPU run theirs at once."""

    work: AdapterWork


class LoraLinear(LinearKernel):
    def __init__(self, kernels: Kernels, base: LinearKernel, stack: AdapterStack, state: _Pass) -> None:
        super().__init__(kernels)
        self._base, self._stack, self._state = base, stack, state

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.add_adapters(
            self._base.forward(x).contiguous(), x, self._stack, self._state.work
        )


class AdapterBank:
    """Adapters are looked up by row on the device, so a CUDA graph serves any mixture of them."""

    def __init__(
        self, adapters: Iterable[Adapter], kernels: Kernels, reader: TensorReader, rows: int
    ) -> None:
        self._adapters = _distinct(adapters)
        self._numbers = {adapter.digest: number for number, adapter in enumerate(self._adapters)}
        self._kernels, self._dtype = kernels, reader.dtype
        self._of_rows = torch.full((rows + 1,), _NONE, dtype=torch.int32, device=reader.device)
        self._told: dict[int, str | None] = {}  # the digest that the device has for each row
        self._pass = _Pass()

    def adapt(self, base: LinearKernel, matrix: Matrix) -> LinearKernel:
        """A matrix that no adapter changes keeps its own kernels. Any other uses only its plain product."""
        if (stack := self._stack(matrix)) is None:
            return base
        return LoraLinear(self._kernels, base, stack, self._pass)

    def note_rows(self, plan: SchedulerOutput) -> None:
        """Before a step, and outside its graph."""
        wanted = ((span.row, plan.adapters.get(span.row)) for span in plan.spans)
        if changed := {row: digest for row, digest in wanted if self._told.get(row) != digest}:
            self._told.update(changed)
            numbers = [_NONE if digest is None else self._numbers[digest] for digest in changed.values()]
            where, what = upload(np.array([list(changed), numbers], np.int32), self._of_rows.device)
            self._of_rows[where] = what

    def select(self, rows: Tensor) -> None:
        """The products that follow are of tokens in these rows."""
        self._pass.work = self._kernels.divide_adapters(
            self._of_rows.index_select(0, rows), len(self._numbers)
        )

    def _stack(self, matrix: Matrix) -> AdapterStack | None:
        """Where ranks divide the inputs, each adds its part of the sum, as it does with the matrix."""
        if not (rank := _padded_rank(self._adapters, matrix)):
            return None
        count, (height, width), columns = len(self._adapters), matrix.shape, matrix.columns.kept
        down = self._of_rows.new_zeros(count, len(matrix.rows), rank, width, dtype=self._dtype)
        up = down.new_zeros(count, height, rank)
        bounds = (0, *accumulate(len(cut.kept) for cut in matrix.rows.values()))
        for number, adapter in enumerate(self._adapters):
            for part, (module, (_, rows)) in enumerate(matrix.rows.items()):
                if factors := adapter.factors.get(module):
                    own = len(factors.down)
                    scaled = factors.up[rows.start : rows.stop].float() * factors.scale
                    down[number, part, :own] = factors.down[:, columns.start : columns.stop]
                    up[number, bounds[part] : bounds[part + 1], :own] = scaled
        return AdapterStack(down, up, bounds)


def adapter_bytes(adapters: Iterable[Adapter], sharding: Sharding, dtype: torch.dtype) -> int:
    """What a bank takes on that rank."""
    distinct, matrices = _distinct(adapters), (matrix for matrix, _ in sharding.matrices())
    sizes = (_padded_rank(distinct, m) * (m.shape[0] + len(m.rows) * m.shape[1]) for m in matrices)
    return len(distinct) * sum(sizes) * dtype.itemsize


def _distinct(adapters: Iterable[Adapter]) -> list[Adapter]:
    return list({adapter.digest: adapter for adapter in adapters}.values())


def _padded_rank(adapters: list[Adapter], matrix: Matrix) -> int:
    ranks = (
        len(each.factors[name].down) for each in adapters for name in matrix.rows if name in each.factors
    )
    return -(-max(ranks, default=0) // _RANK_STEP) * _RANK_STEP
