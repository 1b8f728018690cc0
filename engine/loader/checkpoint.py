"""Where a model's tensors come from: safetensors files, or a seeded generator.

A digest of a checkpoint's contents that does not depend on how its tensors are spread over files.
"""

import json
import re
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...common.errors import SetupError
from ..models.config import read_json

_CACHE_VERSION = 1
_READ_BYTES = 4 * 2**20
_THREADS = 8


def digest_files(files: list[Path], cache_folder: Path) -> str:
    with ThreadPoolExecutor(_THREADS) as threads:
        total = sum(threads.map(lambda path: _cached_sum(path, cache_folder), files))
    return sha256((total % 2**256).to_bytes(32)).hexdigest()[:16]


def _cached_sum(path: Path, cache_folder: Path) -> int:
    """An entry is only a saving: one that is missing, damaged or cannot be written costs a reading."""
    stat = path.stat()
    identity = f"{path.resolve()}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"
    entry = cache_folder / f"{sha256(identity.encode(errors='replace')).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(entry.read_bytes())
        if stored["version"] == _CACHE_VERSION:
            return int(stored["sum"], 16)
    total = _sum_of_tensor_hashes(path)
    with suppress(OSError):
        cache_folder.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps({"version": _CACHE_VERSION, "sum": f"{total:x}"}))
    return total


def _sum_of_tensor_hashes(path: Path) -> int:
    """A safetensors file is a header's length, a JSON header, and then the tensors' bytes."""
    total = 0
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        base = file.tell()
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            content = sha256(f"{name}|{tensor['dtype']}|{tensor['shape']}|".encode())
            file.seek(base + start)
            for offset in range(start, end, _READ_BYTES):
                content.update(file.read(min(_READ_BYTES, end - offset)))
            total += int.from_bytes(content.digest())
    return total


EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# What was read of a mapped file counts as our memory until it is closed. But each opening parses the
# header, which with experts lists thousands of small tensors.
_BYTES_BEFORE_CLOSING = 2**26
_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(?:(gate_proj|w1)|(up_proj|w3)|down_proj|w2)\.weight")
# A checkpoint that also has a vision tower keeps the text model under one of these prefixes.
_OF_THE_TEXT_MODEL = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?(lm_head\.)?")


class ShardRange(NamedTuple):
    """The part of one dimension that a rank keeps."""

    length: int
    kept: range

    @classmethod
    def whole(cls, length: int) -> "ShardRange":
        return cls(length, range(length))


def _kept(tensor: Tensor, cuts: Sequence[ShardRange]) -> Tensor:
    return tensor[tuple(slice(cut.kept.start, cut.kept.stop) for cut in cuts)]


class Weights(Protocol):
    def fill(self, name: str, target: Tensor, cuts: Sequence[ShardRange]) -> None:
        """Copies a part of the tensor with that Hugging Face name, given a cut for each dimension."""

    def is_fp8(self, module: str) -> bool:
        """Whether that module's matrix is stored in FP8 (E4M3)."""

    def scales(self, *names: str) -> tuple[str, Tensor] | None:
        """The first of these tensors that exists: its name, and all of it in float32 on the CPU."""

    def tied_matrix(self) -> str | None:
        """Which of `EMBEDDING` and `HEAD` serves as both, or None if two different ones are stored."""

    def digest(self) -> str: ...


class Checkpoint:
    def __init__(self, folder: Path, cache_folder: Path) -> None:
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        # As in transformers, the single file wins: saving over a sharded model leaves its index behind.
        sharded = index.exists() and not single.exists()
        places = read_json(index).get("weight_map") if sharded else {"": single.name}
        if not isinstance(places, dict):
            raise SetupError(f"cannot read {index}: it has no weight_map")
        self._files = sorted({folder / str(name) for name in places.values()})
        self._cache_folder = cache_folder
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._fp8: set[str] = set()
        self._opened: dict[Path, safe_open] = {}
        self._read_bytes = 0
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118 (it is no mapping)
                        name = _OF_THE_TEXT_MODEL.sub(lambda match: match[1] or "model.", stored)
                        self._places[name] = path, stored
                        if file.get_slice(stored).get_dtype() == "F8_E4M3":
                            self._fp8.add(name)
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from None

    def fill(self, name: str, target: Tensor, cuts: Sequence[ShardRange]) -> None:
        tensor = self._read(name)
        if tensor.dtype not in (*_PLAIN_TYPES, target.dtype):
            stored = str(tensor.dtype).removeprefix("torch.")
            raise SetupError(f"{name!r} is stored as {stored}, and no stated quantisation can read that")
        if list(tensor.shape) != (implied := [cut.length for cut in cuts]):
            raise SetupError(f"{name!r} is {list(tensor.shape)}, and config.json implies {implied}")
        target.copy_(_kept(tensor, cuts))

    def is_fp8(self, module: str) -> bool:
        return f"{module}.weight" in self._fp8

    def scales(self, *names: str) -> tuple[str, Tensor] | None:
        if (name := next((name for name in names if name in self._places), None)) is None:
            return None
        stored = self._read(name)
        scales = stored.to(torch.float32, copy=True)
        if not stored.is_floating_point() or not scales.isfinite().all():
            raise SetupError(f"{name!r} must hold finite floating-point numbers")
        return name, scales

    def tied_matrix(self) -> str | None:
        if self.is_fp8(HEAD):
            return None
        embedding, head = (self._places.get(f"{name}.weight") for name in (EMBEDDING, HEAD))
        if embedding is None or head is None:
            return EMBEDDING if head is None else HEAD
        with safe_open(embedding[0], "pt") as first, safe_open(head[0], "pt") as second:
            same = torch.equal(first.get_tensor(embedding[1]), second.get_tensor(head[1]))
        return EMBEDDING if same else None

    def digest(self) -> str:
        return digest_files(self._files, self._cache_folder)

    def _read(self, name: str) -> Tensor:
        """A view of the mapped file."""
        tensor = self._mapped(name)
        if tensor is None and (tensor := self._as_in_memory(name)) is None:
            raise SetupError(f"the checkpoint has no tensor {name!r}")
        self._read_bytes += tensor.nbytes
        if self._read_bytes > _BYTES_BEFORE_CLOSING:
            self._opened, self._read_bytes = {}, 0
        return tensor

    def _mapped(self, name: str) -> Tensor | None:
        if name not in self._places:
            return None
        path, stored = self._places[name]
        if path not in self._opened:
            self._opened[path] = safe_open(path, "pt")
        tensor: Tensor = self._opened[path].get_tensor(stored)  # type: ignore[no-untyped-call]
        return tensor

    def _as_in_memory(self, name: str) -> Tensor | None:
        """transformers holds a layer's experts in two tensors, and trainers may save them so."""
        name = name.replace(".block_sparse_moe.", ".mlp.")
        if not (match := _OF_AN_EXPERT.fullmatch(name)):
            return self._mapped(name)
        at, number, gate, up = match.groups()
        fused = self._mapped(f"{at}.gate_up_proj" if gate or up else f"{at}.down_proj")
        if fused is None or fused.dim() != 3 or int(number) >= len(fused):
            return None
        return fused[int(number)].tensor_split(2)[bool(up)] if gate or up else fused[int(number)]


class DummyWeights:
    """Seeded by each tensor's name, so that all workers on one kind of device agree."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, name: str, target: Tensor, cuts: Sequence[ShardRange]) -> None:
        shape = [cut.length for cut in cuts]
        whole = target if list(target.shape) == shape else target.new_empty(shape)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        whole.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=self._generator)
        target.copy_(_kept(whole, cuts))

    def is_fp8(self, module: str) -> bool:
        return False

    def scales(self, *names: str) -> tuple[str, Tensor] | None:
        return None

    def tied_matrix(self) -> str | None:
        return EMBEDDING

    def digest(self) -> str:
        device = self._generator.device  # a GPU's stream of numbers depends on how many processors it has
        return f"dummy on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}"
