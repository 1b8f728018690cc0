"""The kinds of `WeightSource`: safetensors files, random weights, and a stand-in for an FP8 checkpoint."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...common.errors import SetupError
from ..layers.parameter import ShardRange
from .hub import weight_files
from .weight_digest import digest_files

UNQUANTIZED_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# The pages read from a mapped file count as this process's memory until the file is closed. But every open
# parses the header, which for an MoE model lists thousands of tensors. So files are closed now and then.
_BYTES_BEFORE_CLOSING = 2**26
# A checkpoint that also has a vision tower keeps the text model under one of these prefixes.
_TEXT_MODEL_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?(lm_head\.)?")
_WITHOUT_PREFIX = re.compile(r"^(?!lm_head\.|model\.)")
# transformers saves Kimi K2.5's decoder layers under the first prefix, and Moonshot under the second.
_KIMI_K25_LAYERS = "language_model.model.blocks.", "language_model.model.layers."


class _StoredTensor(NamedTuple):
    path: Path
    name: str  # in the file, with any prefix of the text model
    dtype: str


class Checkpoint:
    """Reads tensors from a folder's safetensors files, under the names that a text-only model gives them."""

    def __init__(self, folder: Path, cache_folder: Path) -> None:
        self._files = weight_files(folder)
        self._cache_folder = cache_folder
        self._tensors: dict[str, _StoredTensor] = {}
        self._open_files: dict[Path, safe_open] = {}
        self._read_bytes = 0  # since the files were last closed
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118 (it is not a mapping)
                        name = stored.replace(*_KIMI_K25_LAYERS)
                        name = _TEXT_MODEL_PREFIX.sub(lambda match: match[1] or "model.", name)
                        self._tensors[name] = _StoredTensor(path, stored, file.get_slice(stored).get_dtype())
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from None
        # A base model, such as `Qwen3Model`, is saved without the prefix that it has inside a causal LM.
        self.is_base_model = "embed_tokens.weight" in self._tensors
        if self.is_base_model:
            self._tensors = {_WITHOUT_PREFIX.sub("model.", name): t for name, t in self._tensors.items()}

    def fill(self, name: str, target: Tensor, shards: Sequence[ShardRange]) -> None:
        tensor = self.read(name)
        if tensor.dtype not in (*UNQUANTIZED_DTYPES.values(), target.dtype):
            stored = str(tensor.dtype).removeprefix("torch.")
            raise SetupError(f"{name!r} is stored as {stored}, and no stated quantisation can read that")
        if list(tensor.shape) != (expected := [shard.length for shard in shards]):
            raise SetupError(f"{name!r} is {list(tensor.shape)}, and config.json implies {expected}")
        target.copy_(tensor[tuple(shard.slice for shard in shards)])

    def dtype_of(self, name: str) -> str | None:
        return self._tensors[name].dtype if name in self._tensors else None

    def read_scales(self, *names: str) -> tuple[str, Tensor] | None:
        if (name := next((name for name in names if name in self._tensors), None)) is None:
            return None
        stored = self.read(name)
        scales = stored.to(torch.float32, copy=True)
        if not stored.is_floating_point() or not scales.isfinite().all():
            raise SetupError(f"{name!r} must hold finite floating-point numbers")
        return name, scales

    def tied_module(self, embedding: str, lm_head: str) -> str | None:
        first, second = (self._tensors.get(f"{module}.weight") for module in (embedding, lm_head))
        if second and second.dtype not in UNQUANTIZED_DTYPES:  # a quantised head cannot be the embedding
            return None
        if first is None or second is None:
            return embedding if second is None else lm_head
        with safe_open(first.path, "pt") as first_file, safe_open(second.path, "pt") as second_file:
            are_equal = torch.equal(first_file.get_tensor(first.name), second_file.get_tensor(second.name))
        return embedding if are_equal else None

    def stored_names(self) -> dict[str, str]:
        """Returns each tensor's name in its file, by the name under which `read` finds it."""
        return {name: stored.name for name, stored in self._tensors.items()}

    def digest(self) -> str:
        return digest_files(self._files, self._cache_folder)

    def read(self, name: str) -> Tensor:
        """Returns a view of the mapped file."""
        if (stored := self._tensors.get(name)) is None:
            raise SetupError(f"the checkpoint has no tensor {name!r}")
        if stored.path not in self._open_files:
            self._open_files[stored.path] = safe_open(stored.path, "pt")
        tensor: Tensor = self._open_files[stored.path].get_tensor(stored.name)  # type: ignore[no-untyped-call]
        self._read_bytes += tensor.nbytes
        if self._read_bytes > _BYTES_BEFORE_CLOSING:
            self._open_files, self._read_bytes = {}, 0
        return tensor


class DummyWeights:
    """Draws each tensor from a generator seeded by its name, so all workers on one kind of device agree."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, name: str, target: Tensor, shards: Sequence[ShardRange]) -> None:
        shape = [shard.length for shard in shards]
        whole = target if list(target.shape) == shape else target.new_empty(shape)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        whole.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=self._generator)
        target.copy_(whole[tuple(shard.slice for shard in shards)])

    def dtype_of(self, name: str) -> str | None:
        return None

    def read_scales(self, *names: str) -> tuple[str, Tensor] | None:
        return None

    def tied_module(self, embedding: str, lm_head: str) -> str | None:
        return embedding

    def digest(self) -> str:
        device = self._generator.device  # the random numbers of a GPU depend on how many SMs it has
        return f"dummy on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}"


class AssumedFp8Weights(DummyWeights):
    """Stands in for an FP8 checkpoint while a model is sized before its download.

    Publishers quantise every linear layer but the LM head, or fewer, so the size is not overestimated.
    """

    def dtype_of(self, name: str) -> str | None:
        return None if name.startswith("lm_head.") else "F8_E4M3"
