"""The file back end, which stores each record as a file in a folder that several workers may share.

A record's file is `KE/KEY.page`, in one of 256 subfolders named by the key's first two hexadecimal digits.
"""

import fcntl
import os
import re
import secrets
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from .base import ByteRows

_SUBFOLDERS = 256
_LEDGER = struct.Struct(f"<{_SUBFOLDERS}Q")
_BLOCK_BYTES = 4096
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(page|[0-9a-f]+\.part)")  # no other file is counted or removed
_KEPT_SHARE = 7 / 8  # eviction shrinks a subfolder to this share of its size


@dataclass(frozen=True)
class DiskQuota:
    """Keeps the folder within `limit_bytes`, however many workers write to it and however they end.

    A ledger file holds the bytes in each subfolder. A file is entered there before it is created, so the
    ledger can only be too high, and evicting from a subfolder recounts that subfolder.
    """

    folder: Path
    limit_bytes: int

    def open_ledger(self) -> BinaryIO:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW  # following a link would overwrite another file
        return open(os.open(self.folder / "twostroke.ledger", flags, 0o666), "r+b", 0)

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Locks the ledger and yields its descriptor.

        Files are created and renamed only under this lock, because a recount could otherwise miss one.
        """
        with self.open_ledger() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger.fileno()

    def reserve(self, ledger: int, keys: Sequence[str], size_bytes: int) -> None:
        """Enters a file of `size_bytes` for each key, evicting from the fullest subfolders to make room."""
        size_bytes = _on_disk(size_bytes)
        if (room := self.limit_bytes - len(keys) * size_bytes) < 0:
            raise OSError(f"--hicache-storage-size has no room for a batch of {len(keys) * size_bytes} bytes")
        entries = os.pread(ledger, _LEDGER.size, 0)
        if len(entries) == _LEDGER.size:
            used = list(_LEDGER.unpack(entries))
        else:
            used = [sum(size for _, size, _ in self._files(number)) for number in range(_SUBFOLDERS)]
        while sum(used) > room:
            fullest = used.index(max(used))
            used[fullest] = self._evict(fullest, used[fullest] * _KEPT_SHARE)
        for key in keys:
            used[int(key[:2], 16)] += size_bytes
        os.pwrite(ledger, _LEDGER.pack(*used), 0)

    def _evict(self, subfolder: int, max_bytes: float) -> int:
        """Deletes the least recently used files, a killed writer's among them. Returns the bytes left."""
        files = sorted(self._files(subfolder), reverse=True)
        used = sum(size for _, size, _ in files)
        while used > max_bytes:
            _, size, path = files.pop()
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _files(self, subfolder: int) -> Iterator[tuple[int, int, str]]:
        """Yields the time of last use, the size on disk and the path of each of the subfolder's records."""
        with suppress(FileNotFoundError), os.scandir(self.folder / f"{subfolder:02x}") as entries:
            for entry in entries:
                if _OUR_FILES.fullmatch(entry.name):
                    with suppress(FileNotFoundError):  # Another worker may have removed it.
                        status = entry.stat()
                        yield status.st_mtime_ns, _on_disk(status.st_size), entry.path


def _on_disk(size_bytes: int) -> int:
    return max(1, -(-size_bytes // _BLOCK_BYTES)) * _BLOCK_BYTES


class FileIo(Protocol):
    """Moves records between the rows of a buffer and open files. `PlainIo` and `NixlIo` implement it."""

    def transfer(self, files: Mapping[int, int], is_write: bool) -> None:
        """`files` maps a row to a file descriptor. Moves each whole row, or raises `OSError`."""


OpenFileIo = Callable[[ByteRows], FileIo]


@dataclass
class PlainIo:
    """Implements `FileIo` with one system call for each record."""

    rows: ByteRows

    def transfer(self, files: Mapping[int, int], is_write: bool) -> None:
        for row, file in files.items():
            size = (os.pwritev if is_write else os.preadv)(file, [self.rows[row].data], 0)
            if size != self.rows.shape[1]:
                raise OSError(f"only {size} of a record's {self.rows.shape[1]} bytes were moved")


class FileBackend:
    """Implements `StorageBackend`. A record is written to a temporary file, which is then renamed.

    Nothing is synced to the disk, since a record that a power cut damages fails its checksum.
    """

    def __init__(self, folder: Path, limit_bytes: int, open_io: OpenFileIo, rows: ByteRows) -> None:
        self._quota = DiskQuota(folder, limit_bytes)
        self._io = open_io(rows)
        self._record_bytes: int = rows.shape[1]

    def read(self, keys: Sequence[str]) -> list[int]:
        with ExitStack() as stack:
            files = []
            with suppress(FileNotFoundError):
                for key in keys:
                    files.append(file := os.open(self._path(key), os.O_RDONLY))
                    stack.callback(os.close, file)
                    with suppress(OSError):  # The folder may be read-only for this worker.
                        os.utime(file)
            sizes = [os.fstat(file).st_size for file in files]
            if whole := {row: file for row, file in enumerate(files) if sizes[row] == self._record_bytes}:
                self._io.transfer(whole, is_write=False)
        return sizes

    def refresh(self, keys: Sequence[str]) -> list[bool]:
        return list(map(self._touch, keys))

    def write(self, keys: Sequence[str]) -> None:
        parts = [self._path(key, f"{secrets.token_hex(8)}.part") for key in keys]
        try:
            self._write_parts(keys, parts)
            with self._quota.locked():
                for key, part in zip(keys, parts, strict=True):
                    with suppress(FileNotFoundError):  # Another writer has evicted it.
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
            with self._quota.locked() as ledger:
                self._quota.reserve(ledger, keys, self._record_bytes)
                for row, part in enumerate(parts):
                    Path(part).parent.mkdir(exist_ok=True)
                    files[row] = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                    stack.callback(os.close, files[row])
                    os.posix_fallocate(files[row], 0, self._record_bytes)  # A recount now sees its full size.
            self._io.transfer(files, is_write=True)

    def _touch(self, key: str) -> bool:
        try:
            os.utime(self._path(key))
        except FileNotFoundError:
            return False
        except PermissionError:  # The file may belong to another user.
            return os.path.exists(self._path(key))
        return True

    def _path(self, key: str, ending: str = "page") -> str:
        return f"{self._quota.folder}/{key[:2]}/{key}.{ending}"
