"""A store in a folder, with a file for each record."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from .base import Rows
from .space import Space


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
