"""Saves each layer's output, for finding where a model departs from another implementation."""

import itertools
import logging
import os
import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.attention.interface import ForwardBatch

log = logging.getLogger(__name__)

MOST_PASSES = 1000
_FORMAT = {"twostroke_tensor_dump": "1"}


class TensorDump:
    """Workers may be given one folder, so each makes its own inside. A failed write ends only the dump.

    Every rank has one, since all must compute the same tokens, and only each stage's first is open.
    """

    def __init__(self, parent: Path, rank: int) -> None:
        self.is_open = rank == 0
        self._numbers = itertools.count(1)
        if not self.is_open:
            return
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=parent))
        except OSError as error:
            raise SetupError(f"cannot write to --debug-tensor-dump-output-folder {parent}: {error}") from None
        log.warning("the first %d forward passes, with their prompts, go to %s", MOST_PASSES, self._folder)

    def save(self, tokens: Tensor, batch: ForwardBatch, layers: dict[int, Tensor]) -> None:
        number = next(self._numbers)
        tensors = {"tokens": tokens, "positions": batch.positions, "rows": batch.rows}
        tensors |= {f"layers.{index}": output for index, output in layers.items()}
        try:
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            save_file(copies, self._folder / f"pass-{number:04}.safetensors", _FORMAT)
        except (OSError, SafetensorError) as error:
            log.error("the tensor dump has stopped: %s", error)
            self.is_open = False
        if number >= MOST_PASSES:
            self.is_open = False
