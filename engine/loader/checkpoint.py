"""The kinds of `WeightSource`, from which the layers read their tensors: files, and random weights.

`RankConfig.open_weights` chooses between them by `--load-format`.
"""

import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...common.errors import SetupError
from ..layers.parameter import DUMMY_WEIGHT_STD, UNQUANTIZED_DTYPES, WEIGHT_NAMES, ShardRange, WeightSource
from .hub import TORCH_WEIGHTS_FILE, explain_lfs_pointer, read_weight_map, weight_files
from .weight_digest import digest_files

# The pages read from a mapped file count as this process's memory until the file is closed. But every open
# parses the header, which for an MoE model lists thousands of tensors. So files are closed now and then.
_BYTES_BEFORE_CLOSING = 2**26
_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format
# A checkpoint that also has a vision tower keeps the text model under one of these prefixes.
_TEXT_MODEL_PREFIX = re.compile(r"^(?:model\.)?(?:language|text)_model\.(?:model\.)?(lm_head\.)?")
_WITHOUT_PREFIX = re.compile(r"^(?!lm_head\.|model\.)")
# transformers saves Kimi K2.5's decoder layers under the first prefix, and Moonshot under the second.
_KIMI_K25_LAYERS = "language_model.model.blocks.", "language_model.model.layers."


class _StoredTensor(NamedTuple):
    path: Path
    name: str  # in the file, with any prefix of the text model
    dtype: str


class Checkpoint(WeightSource):
    """Reads tensors from a folder's safetensors files, under the names that a text-only model gives them."""

    def __init__(self, folder: Path, cache_folder: Path) -> None:
        self._files, weight_map = weight_files(folder), read_weight_map(folder)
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
                        # If two files hold a tensor, the index says which copy counts.
                        if name not in self._tensors or folder / weight_map.get(stored, "") == path:
                            dtype = file.get_slice(stored).get_dtype()
                            self._tensors[name] = _StoredTensor(path, stored, dtype)
            except (OSError, SafetensorError) as error:
                listed = [tensor for tensor, name in weight_map.items() if folder / name == path]
                reason = _explain_damage(path, listed, error)
                raise SetupError(f"cannot read the weights in {path}: {reason}") from None
        # A base model, such as `Qwen3Model`, is saved without the prefix that it has inside a causal LM.
        self.is_base_model = "embed_tokens.weight" in self._tensors
        if self.is_base_model:
            self._tensors = {_WITHOUT_PREFIX.sub("model.", name): t for name, t in self._tensors.items()}

    def dtype_of(self, name: str) -> str | None:
        return self._tensors[name].dtype if name in self._tensors else None

    def tied_module(self, embedding: str, lm_head: str) -> str | None:
        first, second = (self._tensors.get(f"{module}.weight") for module in (embedding, lm_head))
        if self.has_matrix(lm_head) and not (second and second.dtype in UNQUANTIZED_DTYPES):
            return None  # a quantised head cannot be the embedding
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
        if (stored := self._tensors.get(name)) is None:
            raise SetupError(f"the checkpoint has no tensor {name!r}{self._describe_alternative(name)}")
        if stored.path not in self._open_files:
            self._open_files[stored.path] = safe_open(stored.path, "pt")
        tensor: Tensor = self._open_files[stored.path].get_tensor(stored.name)  # type: ignore[no-untyped-call]
        self._read_bytes += tensor.nbytes
        if self._read_bytes > _BYTES_BEFORE_CLOSING:
            self._open_files, self._read_bytes = {}, 0
        return tensor

    def _describe_alternative(self, missing: str) -> str:
        """Says so if a module whose weights are missing is stored in another format than the expected one."""
        module, _, tensor = missing.rpartition(".")
        others = (f"{module}.{name}" for name in WEIGHT_NAMES if tensor in WEIGHT_NAMES)
        found = next(filter(self.dtype_of, others), None)
        return f"; it has {found!r}, which does not match the quantisation in config.json" if found else ""


def _explain_damage(path: Path, listed: list[str], error: Exception) -> str:
    """Says why a file cannot be opened, and names a tensor that is lost.

    `listed` names the tensors that the index places in this file. It is empty for a model without an index.
    """
    if not listed and not path.exists():
        return _explain_missing_weights(path.parent)
    if advice := explain_lfs_pointer(path):
        return advice
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError), path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        size, ends = path.stat().st_size, {name: each["data_offsets"][1] for name, each in header.items()}
        if cut := [name for name, end in ends.items() if file.tell() + end > size]:
            missing = file.tell() + max(ends.values()) - size
            first = min(cut, key=ends.__getitem__)
            return f"the file is {missing} bytes too short, and the first tensor that it cuts is {first!r}"
    reason = str(error) if path.exists() else "the file does not exist"
    return f"{reason}; the index says that it holds {listed[0]!r}" if listed else reason


def _explain_missing_weights(folder: Path) -> str:
    """Says what to do about a folder that has neither model.safetensors nor an index of shards."""
    reason = "neither that file nor model.safetensors.index.json exists"
    others = sorted(path.name for path in folder.glob("*.safetensors"))
    if len(others) == 1 and "-of-" not in others[0]:
        return f"{reason}; if {others[0]} holds the weights in transformers' layout, rename it"
    if others:
        return f"{reason}; shards such as {others[0]} need that index"
    return f"{reason}; convert weights in another format, such as .bin, with transformers' save_pretrained"


class TorchCheckpoint(WeightSource):
    """Reads a draft head from a file of `torch.save`. Only tensors are unpickled, so no code can run."""

    def __init__(self, path: Path) -> None:
        try:
            stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        except Exception:  # torch has no single exception type for a bad file
            reason = explain_lfs_pointer(path) or "the file is truncated, or holds more than tensors"
            raise SetupError(f"cannot read the weights in {path}: {reason}") from None
        if not isinstance(stored, dict) or not all(isinstance(each, Tensor) for each in stored.values()):
            raise SetupError(f"cannot read the weights in {path}: it does not hold tensors by name")
        self._tensors: dict[str, Tensor] = {str(name): each.detach() for name, each in stored.items()}

    def dtype_of(self, name: str) -> str | None:
        if name not in self._tensors:
            return None
        dtype = self._tensors[name].dtype
        return next((short for short, each in UNQUANTIZED_DTYPES.items() if each == dtype), str(dtype))

    def read(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise SetupError(f"the checkpoint has no tensor {name!r}")
        return self._tensors[name]

    def tied_module(self, embedding: str, lm_head: str) -> str | None:
        return None

    def digest(self) -> str:
        content = sha256()
        for name, tensor in sorted(self._tensors.items()):
            content.update(f"{name}|{tensor.dtype}|{list(tensor.shape)}|".encode())
            content.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return content.hexdigest()[:16]


def open_head_checkpoint(folder: Path, cache_folder: Path) -> WeightSource:
    """Opens a draft head's safetensors files, or if it has none its file in PyTorch's format."""
    if (path := folder / TORCH_WEIGHTS_FILE).exists() and not any(map(Path.exists, weight_files(folder))):
        return TorchCheckpoint(path)
    return Checkpoint(folder, cache_folder)


class DummyWeights(WeightSource):
    """Draws each tensor from a generator seeded by its name, so all workers on one kind of device agree."""

    has_stored_tensors = False

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, name: str, target: Tensor, shards: Sequence[ShardRange]) -> None:
        shape = [shard.length for shard in shards]
        # A tensor is drawn in the order of its memory, so a transposed target would get other values.
        whole = target if list(target.shape) == shape and target.is_contiguous() else target.new_empty(shape)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        whole.normal_(1.0 if "norm" in name else 0.0, DUMMY_WEIGHT_STD, generator=self._generator)
        target.copy_(whole[tuple(shard.slice for shard in shards)])

    def dtype_of(self, name: str) -> str | None:
        return None

    def read(self, name: str) -> Tensor:
        raise SetupError(f"dummy weights have no stored tensor {name!r}")

    def tied_module(self, embedding: str, lm_head: str) -> str | None:
        return embedding

    def digest(self) -> str:
        device = self._generator.device  # the random numbers of a GPU depend on how many SMs it has
        return f"dummy on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}"
