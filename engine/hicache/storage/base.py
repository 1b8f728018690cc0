"""Moves one rank's KV heads of a batch of pages between host memory and a storage back end.

`CopyWorker` calls `StorageIo`, which packs and checks records (see `format`) in a buffer. A `StorageBackend`
only moves whole records between that buffer and its files or its server.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, product
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ....common.kv_layout import DRAFT_HEAD, Fingerprint, KvLayout, heads_of
from ....common.page_hashes import hash_and_group
from ..commands import CopyResult
from .format import RecordFormat, is_intact, key_of, pack, unpack

ByteRows = NDArray[np.uint8]  # two-dimensional: a row for each record, or for each slot of host memory

_BATCH_BYTES = 8 * 2**20
_BATCH_RECORDS = 128  # the file back end has a file open for each


class StorageBackend(Protocol):
    """One thread's connection to storage, which is opened with a buffer of records.

    `FileBackend` and `RedisBackend` implement it. The record of a call's n-th key is the n-th row of that
    buffer. Any call may hang, or raise `OSError`.
    """

    def read(self, keys: Sequence[str]) -> list[int]:
        """Reads records up to the first miss, and returns their sizes. One of the wrong size is skipped."""

    def refresh(self, keys: Sequence[str]) -> list[bool]:
        """Returns which records exist, and marks those as recently used."""

    def write(self, keys: Sequence[str]) -> None:
        """Writes each record atomically: a reader finds all of it or nothing."""

    def remove(self, key: str) -> None:
        """Deletes the record if it exists."""


OpenBackend = Callable[[ByteRows], StorageBackend]


def pages_in_a_batch(layout: KvLayout) -> int:
    """Returns how many pages one storage command moves, given one rank's layout."""
    heads = max(shape.heads for shape in layout.all_shapes)
    return max(1, min(_BATCH_BYTES // layout.page_bytes, _BATCH_RECORDS // heads))


class StorageIo:
    """Reads, writes and removes pages. Only one thread may use it at a time.

    A back end is opened for records of one size, so each distinct shape of a KV cache group gets its own.
    So does a draft head, and a page then counts as stored only if both back ends have it.
    """

    def __init__(
        self, host: ByteRows, fingerprint: Fingerprint, rank: int, ranks: int, open_backend: OpenBackend
    ) -> None:
        """`rank` and `ranks` count within a pipeline stage, and `fingerprint` has that stage's layout."""
        self._layout, shapes = fingerprint.layout, fingerprint.layout.shapes
        ios = {
            shape: _RecordIo(host, fingerprint, shapes.index(shape), rank, ranks, open_backend)
            for shape in dict.fromkeys(shapes)
        }
        self._ios = [ios[shape] for shape in shapes]  # by index in `KvLayout.all_shapes`
        if self._layout.draft_head:
            self._ios.append(_RecordIo(host, fingerprint, DRAFT_HEAD, rank, ranks, open_backend))

    def read(self, hashes: Sequence[bytes], slots: Sequence[int]) -> CopyResult:
        """Reads the named pages into the slots, up to the first page that is missing or damaged."""
        num_read, is_damaged = len(hashes), False
        for io, indices in self._by_shape(hashes):
            result = io.read([hashes[n] for n in indices], [slots[n] for n in indices])
            is_damaged |= result.is_damaged
            if result.num_pages < len(indices):
                num_read = min(num_read, indices[result.num_pages])
        return CopyResult(num_read, is_damaged=is_damaged)

    def write(self, hashes: Sequence[bytes], slots: Sequence[int]) -> CopyResult:
        for io, indices in self._by_shape(hashes):
            io.write([hashes[n] for n in indices], [slots[n] for n in indices])
        return CopyResult(len(hashes))

    def remove(self, hashes: Sequence[bytes]) -> CopyResult:
        for io, indices in self._by_shape(hashes):
            io.remove([hashes[n] for n in indices])
        return CopyResult(len(hashes))

    def _by_shape(self, hashes: Sequence[bytes]) -> Iterable[tuple["_RecordIo", list[int]]]:
        """Sorts the indices of `hashes` by the shapes that their pages hold."""
        indices: dict[_RecordIo, list[int]] = {}
        for index, name in enumerate(hashes):
            for shape_index in self._layout.contents_of(hash_and_group(name)[1]):
                indices.setdefault(self._ios[shape_index], []).append(index)
        return indices.items()


class _RecordIo:
    """Moves the pages of the groups that have the same shape as `group`, through one back end."""

    def __init__(
        self,
        host: ByteRows,
        fingerprint: Fingerprint,
        group: int,
        rank: int,
        ranks: int,
        open_backend: OpenBackend,
    ) -> None:
        layout, shape = fingerprint.layout.per_rank(ranks), fingerprint.layout.shape_of(group)
        self._host = host
        self._format = RecordFormat(fingerprint, group)
        self._heads = heads_of(shape.heads, rank, ranks)
        self._extents = [
            [
                layout.extent(layer_slice, range(head, head + 1), group)
                for layer_slice in layout.slices_of(group)
            ]
            for head in range(len(self._heads))
        ]
        num_rows = pages_in_a_batch(layout) * len(self._heads)
        self._rows = np.empty((num_rows, self._format.size_bytes), np.uint8)
        self._backend = open_backend(self._rows)

    def read(self, hashes: Sequence[bytes], slots: Sequence[int]) -> CopyResult:
        records = self._records(hashes, slots)
        sizes = self._backend.read([key_of(header) for header, _ in records])
        for index, (size, row, (header, pieces)) in enumerate(zip(sizes, self._rows, records, strict=False)):
            if size != len(row) or not unpack(row.data, header, pieces):
                self._backend.remove(key_of(header))  # The page is written again once recomputed.
                return CopyResult(index // len(self._heads), is_damaged=True)
        return CopyResult(len(sizes) // len(self._heads))

    def write(self, hashes: Sequence[bytes], slots: Sequence[int]) -> None:
        """Writes each record that storage lacks or has in damaged form.

        A read stops at a prompt's first bad page, and the rest of the prompt is computed. Checking the
        stored copies here repairs all of its later pages too.
        """
        records = self._records(hashes, slots)
        intact = self._find_intact([header for header, _ in records])
        if missing := [(header, pieces) for header, pieces in records if header not in intact]:
            for row, (header, pieces) in zip(self._rows, missing, strict=False):
                pack(row.data, header, pieces)
            self._backend.write([key_of(header) for header, _ in missing])

    def remove(self, hashes: Sequence[bytes]) -> None:
        for page_hash, head in product(hashes, self._heads):
            self._backend.remove(key_of(self._format.header(page_hash, head)))

    def _find_intact(self, headers: Sequence[bytes]) -> set[bytes]:
        """Returns the headers of those records that storage has and that pass their checksums."""
        exists = self._backend.refresh(list(map(key_of, headers)))
        if not (stored := list(compress(headers, exists))):
            return set()
        try:
            sizes = self._backend.read(list(map(key_of, stored)))
        except OSError:  # A record that cannot be read, as on a bad sector, is replaced too.
            return set()
        found = zip(stored, sizes, self._rows, strict=False)
        return {header for header, size, row in found if size == len(row) and is_intact(row.data, header)}

    def _records(self, hashes: Sequence[bytes], slots: Sequence[int]) -> list[tuple[bytes, list[memoryview]]]:
        """Returns the header of each head of each page, with the ranges of host memory that hold its KV."""
        pages = [self._host[slot].data for slot in slots]
        return [
            (self._format.header(page_hash, head), [page[start : start + size] for start, size in extents])
            for page_hash, page in zip(hashes, pages, strict=True)
            for head, extents in zip(self._heads, self._extents, strict=True)
        ]
