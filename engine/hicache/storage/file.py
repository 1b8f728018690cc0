"""A store in a folder, with a file for each record.

Keeps a folder of records within its limit, whichever workers write to it and however they end.

A ledger has the bytes in each of 256 subfolders. A file is entered before it exists, so the ledger never has
too little, and making room in a subfolder counts that one anew.
"""

import fcntl
import os
import re
import secrets
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from .base import Rows

_SUBFOLDERS = 256
_LEDGER = struct.Struct(f"<{_SUBFOLDERS}Q")
_BLOCK_BYTES = 4096
_OURS = re.compile(r"[0-9a-f]{64}\.(page|[0-9a-f]+\.part)")  # nothing else is counted or removed
_KEPT_SHARE = 7 / 8  # of a subfolder in which room is made


class Space:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def open_ledger(self) -> BinaryIO:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW  # a link would have another file overwritten
        return open(os.open(self._folder / "twostroke.ledger", flags, 0o666), "r+b", 0)

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Files are made and renamed only inside, or a count could miss one. Gives the ledger."""
        with self.open_ledger() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger.fileno()

    def claim(self, ledger: int, keys: Sequence[str], size_bytes: int) -> None:
        """Makes room for a file of that size for each key."""
        size_bytes = _on_disk(size_bytes)
        if (room := self._limit_bytes - len(keys) * size_bytes) < 0:
            raise OSError(f"--hicache-storage-size has no room for a batch of {len(keys) * size_bytes} bytes")
        entries = os.pread(ledger, _LEDGER.size, 0)
        if len(entries) == _LEDGER.size:
            used = list(_LEDGER.unpack(entries))
        else:
            used = [sum(size for _, size, _ in self._files(number)) for number in range(_SUBFOLDERS)]
        while sum(used) > room:
            fullest = used.index(max(used))
            used[fullest] = self._shrink(fullest, used[fullest] * _KEPT_SHARE)
        for key in keys:
            used[int(key[:2], 16)] += size_bytes
        os.pwrite(ledger, _LEDGER.pack(*used), 0)

    def _shrink(self, subfolder: int, most_bytes: float) -> int:
        """Removes the least recently used, in time also what a killed writer left. Returns the rest."""
        files = sorted(self._files(subfolder), reverse=True)
        used = sum(size for _, size, _ in files)
        while used > most_bytes:
            _, size, path = files.pop()
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _files(self, subfolder: int) -> Iterator[tuple[int, int, str]]:
        """When each was last used, its size and its path."""
        with suppress(FileNotFoundError), os.scandir(self._folder / f"{subfolder:02x}") as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        yield status.st_mtime_ns, _on_disk(status.st_size), entry.path


def _on_disk(size_bytes: int) -> int:
    return max(1, -(-size_bytes // _BLOCK_BYTES)) * _BLOCK_BYTES


class FileIo(Protocol):
    """Moves whole rows from or to the start of open files, given by row. Raises `OSError`."""

    def read(self, files: Mapping[int, int]) -> None: ...

    def write(self, files: Mapping[int, int]) -> None: ...


class PlainIo:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def read(self, files: Mapping[int, int]) -> None:
        self._move(os.preadv, files)

    def write(self, files: Mapping[int, int]) -> None:
        self._move(os.pwritev, files)

    def _move(self, call: Callable[[int, list[memoryview], int], int], files: Mapping[int, int]) -> None:
        for row, file in files.items():
            if (size := call(file, [self._rows[row].data], 0)) != self._rows.shape[1]:
                raise OSError(f"only {size} of a record's {self._rows.shape[1]} bytes were moved")


class FileStore:
    """Nothing is synced to the disk: what a power cut damages fails its checksum."""

    def __init__(self, folder: Path, limit_bytes: int, open_io: Callable[[Rows], FileIo], rows: Rows) -> None:
        self._folder = folder
        self._space = Space(folder, limit_bytes)
        self._io = open_io(rows)
        self._record_bytes: int = rows.shape[1]

    def read(self, keys: Sequence[str]) -> list[int]:
        with ExitStack() as stack:
            files = []
            with suppress(FileNotFoundError):
                for key in keys:
                    files.append(file := os.open(self._path(key), os.O_RDONLY))
                    stack.callback(os.close, file)
                    with suppress(OSError):  # the folder may be read-only here
                        os.utime(file)
            sizes = [os.fstat(file).st_size for file in files]
            if whole := {row: file for row, file in enumerate(files) if sizes[row] == self._record_bytes}:
                self._io.read(whole)
        return sizes

    def refresh(self, keys: Sequence[str]) -> list[bool]:
        return list(map(self._touch, keys))

    def write(self, keys: Sequence[str]) -> None:
        parts = [self._path(key, f"{secrets.token_hex(8)}.part") for key in keys]
        try:
            self._write_parts(keys, parts)
            with self._space.locked():
                for key, part in zip(keys, parts, strict=True):
                    with suppress(FileNotFoundError):  # another writer needed its room
                        os.replace(part, self._path(key))
        except OSError:
            for part in parts:
                with suppress(OSError):
                    os.unlink(part)
            raise

    def remove(self, key: str) -> None:
        with suppress(OSError):
            os.unlink(self._path(key))

    def _write_parts(self, keys: Sequence[str], parts: Sequence[str]) -> None:
        with ExitStack() as stack:
            files = {}
            with self._space.locked() as ledger:
                self._space.claim(ledger, keys, self._record_bytes)
                for row, part in enumerate(parts):
                    Path(part).parent.mkdir(exist_ok=True)
                    files[row] = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                    stack.callback(os.close, files[row])
                    os.posix_fallocate(files[row], 0, self._record_bytes)  # it counts in full from now on
            self._io.write(files)

    def _touch(self, key: str) -> bool:
        try:
            os.utime(self._path(key))
        except FileNotFoundError:
            return False
        except PermissionError:  # it may be another user's
            return os.path.exists(self._path(key))
        return True

    def _path(self, key: str, ending: str = "page") -> str:
        return f"{self._folder}/{key[:2]}/{key}.{ending}"
