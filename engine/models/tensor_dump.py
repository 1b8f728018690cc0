"""Captures hidden states from a forward pass, and saves them for `--debug-tensor-dump-output-folder`.

A dump shows the first layer in which a model departs from another implementation.
"""

import itertools
import logging
import os
import tempfile
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...common.errors import SetupError
from ..kernels.attention.interface import ForwardBatch

log = logging.getLogger(__name__)

MAX_PASSES = 1000
_METADATA = {"twostroke_tensor_dump": "1"}


@dataclass
class HiddenStates:
    """Asks `Decoder.forward` for the residual stream after some layers, for all tokens, and receives it."""

    layers: Container[int]
    device: torch.device
    outputs: dict[int, Tensor] = field(default_factory=dict)  # [tokens, hidden], by layer


class TensorDump:
    """Saves every layer's output in a worker's first forward passes. A failed write ends only the dump.

    Several workers may be given the same folder, so each makes a folder of its own inside it. Only the first
    rank of a stage writes. The others still capture, because all ranks must compute the same tokens.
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
        log.warning("the first %d forward passes, with their prompts, go to %s", MAX_PASSES, self._folder)

    def new_capture(self, layers: Container[int]) -> HiddenStates:
        """Returns an empty capture for one forward pass.

        It keeps the states on the CPU, since the memory plan leaves no space for them on the device.
        """
        return HiddenStates(layers if self.is_open else (), torch.device("cpu"))

    def save(self, tokens: Tensor, batch: ForwardBatch, capture: HiddenStates) -> None:
        if not self.is_open:
            return
        number = next(self._numbers)
        tensors = {"tokens": tokens, "positions": batch.positions, "rows": batch.rows}
        tensors |= {f"layers.{index}": output for index, output in capture.outputs.items()}
        try:
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            save_file(copies, self._folder / f"pass-{number:04}.safetensors", _METADATA)
        except (OSError, SafetensorError) as error:
            log.error("the tensor dump has stopped: %s", error)
            self.is_open = False
        if number >= MAX_PASSES:
            self.is_open = False
