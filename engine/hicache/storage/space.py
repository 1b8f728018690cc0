"""Keeps a folder of records within its limit, whichever workers write to it and however they end.

A ledger has the bytes in each of 256 subfolders. A file is entered before it exists, so the ledger never has
too little, and making room in a subfolder counts that one anew.
"""

import fcntl
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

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
