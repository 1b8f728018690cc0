"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...common.errors import SetupError
from .config import read_json
from .weight_digest import digest_files


class Weights(Protocol):
    def fill(self, name: str, target: Tensor) -> None:
        """Copies the tensor with that Hugging Face name into `target`, which has the shape expected."""

    def digest(self) -> str: ...


class Checkpoint:
    def __init__(self, folder: Path, cache_folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        places = read_json(index).get("weight_map") if index.exists() else {"": "model.safetensors"}
        if not isinstance(places, dict):
            raise SetupError(f"cannot read {index}: it has no weight_map")
        self._files = sorted({folder / str(name) for name in places.values()})
        self._cache_folder = cache_folder
        self._file_of: dict[str, Path] = {}
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    self._file_of |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from None

    def fill(self, name: str, target: Tensor) -> None:
        if name not in self._file_of:
            raise SetupError(f"the checkpoint has no tensor {name!r}")
        # Opened anew each time: what was read of a mapped file counts as our memory until it is closed.
        with safe_open(self._file_of[name], "pt") as file:
            tensor = file.get_tensor(name)
            if tensor.shape != target.shape:
                raise SetupError(
                    f"{name!r} is {list(tensor.shape)}, and config.json implies {list(target.shape)}"
                )
            target.copy_(tensor)

    def digest(self) -> str:
        return digest_files(self._files, self._cache_folder)


class DummyWeights:
    """Seeded by each tensor's name, so that all workers on one kind of device agree."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, name: str, target: Tensor) -> None:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        target.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=self._generator)

    def digest(self) -> str:
        device = self._generator.device  # a GPU's stream of numbers depends on how many processors it has
        return f"dummy on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}"
