"""Moves one rank's heads of some pages between host memory and a store, through one buffer of records."""

from collections.abc import Callable, Sequence
from itertools import compress, product
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ....common.kv_layout import Fingerprint, KvLayout
from ..commands import Result
from .format import RecordFormat, is_intact, key_of, pack, unpack

Rows = NDArray[np.uint8]

_BATCH_BYTES = 8 * 2**20
_BATCH_RECORDS = 128  # each is an open file


class Store(Protocol):
    """One thread's way to a store. The record of a call's n-th key is the n-th of its `Rows`.

    Any call may block for ever, or raise `OSError`.
    """

    def read(self, keys: Sequence[str]) -> list[int]:
        """The sizes of the records up to the first that is absent. One of the wrong size is not read."""

    def refresh(self, keys: Sequence[str]) -> list[bool]:
        """Says which records exist, and counts those as used."""

    def write(self, keys: Sequence[str]) -> None:
        """A reader finds all of a record, or nothing."""

    def remove(self, key: str) -> None: ...


def pages_in_a_batch(layout: KvLayout) -> int:
    """Of one rank's layout."""
    return max(1, min(_BATCH_BYTES // layout.page_bytes, _BATCH_RECORDS // layout.kv_heads))


class StorageIo:
    """For one thread at a time."""

    def __init__(
        self, host: Rows, fingerprint: Fingerprint, rank: int, ranks: int, open_store: Callable[[Rows], Store]
    ) -> None:
        """`rank` is within a stage, and the fingerprint has that stage's layout."""
        layout = fingerprint.layout.per_rank(ranks)
        self._host = host
        self._format = RecordFormat(fingerprint)
        self._heads = fingerprint.layout.heads_of(rank, ranks)
        self._extents = [
            [layout.extent(block, range(head, head + 1)) for block in layout.blocks]
            for head in range(layout.kv_heads)
        ]
        self._rows = np.empty((pages_in_a_batch(layout) * layout.kv_heads, self._format.size_bytes), np.uint8)
        self._store = open_store(self._rows)

    def read(self, hashes: Sequence[bytes], slots: Sequence[int]) -> Result:
        records = self._records(hashes, slots)
        sizes = self._store.read([key_of(header) for header, _ in records])
        for index, (size, row, (header, pieces)) in enumerate(zip(sizes, self._rows, records, strict=False)):
            if size != len(row) or not unpack(row.data, header, pieces):
                self._store.remove(key_of(header))  # or nobody would write it again
                return Result(index // len(self._heads), is_damaged=True)
        return Result(len(sizes) // len(self._heads))

    def write(self, hashes: Sequence[bytes], slots: Sequence[int]) -> Result:
        """Writes each record that the store lacks or has in damaged form.

        A read stops at a prompt's first bad page, and the rest of the prompt is computed. Checking the
        stored copies here repairs all of its later pages too.
        """
        records = self._records(hashes, slots)
        intact = self._find_intact([header for header, _ in records])
        if lacking := [(header, pieces) for header, pieces in records if header not in intact]:
            for row, (header, pieces) in zip(self._rows, lacking, strict=False):
                pack(row.data, header, pieces)
            self._store.write([key_of(header) for header, _ in lacking])
        return Result(len(hashes))

    def remove(self, hashes: Sequence[bytes]) -> Result:
        for page_hash, head in product(hashes, self._heads):
            self._store.remove(key_of(self._format.header(page_hash, head)))
        return Result(len(hashes))

    def _find_intact(self, headers: Sequence[bytes]) -> set[bytes]:
        """Returns the headers of those records that the store has and that pass their checksums."""
        exists = self._store.refresh(list(map(key_of, headers)))
        if not (stored := list(compress(headers, exists))):
            return set()
        try:
            sizes = self._store.read(list(map(key_of, stored)))
        except OSError:  # a record that cannot be read, as on a bad sector, is replaced too
            return set()
        return {
            header
            for header, size, row in zip(stored, sizes, self._rows, strict=False)
            if size == len(row) and is_intact(row.data, header)
        }

    def _records(self, hashes: Sequence[bytes], slots: Sequence[int]) -> list[tuple[bytes, list[memoryview]]]:
        pages = [self._host[slot].data for slot in slots]
        return [
            (self._format.header(page_hash, head), [page[start : start + size] for start, size in extents])
            for page_hash, page in zip(hashes, pages, strict=True)
            for head, extents in zip(self._heads, self._extents, strict=True)
        ]
