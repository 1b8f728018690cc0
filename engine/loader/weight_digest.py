"""Hashes a checkpoint's weights for the fingerprint.

The digest is built from the sum of one SHA-256 for each tensor, so it does not depend on how the tensors are
spread over files. Each file's sum is cached on disk, because computing it reads the whole file.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_CACHE_VERSION = 1
_READ_BYTES = 4 * 2**20
_THREADS = 8


def digest_files(files: list[Path], cache_folder: Path) -> str:
    """Returns 16 hexadecimal digits that identify the tensors in these safetensors files."""
    with ThreadPoolExecutor(_THREADS) as threads:
        total = sum(threads.map(lambda path: _cached_sum(path, cache_folder), files))
    return sha256((total % 2**256).to_bytes(32)).hexdigest()[:16]


def _cached_sum(path: Path, cache_folder: Path) -> int:
    """Returns one file's sum. If its cache entry is missing or damaged, the file is simply read again."""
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
    """Reads a safetensors file directly: the header's length, the JSON header, then the tensors' bytes."""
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
