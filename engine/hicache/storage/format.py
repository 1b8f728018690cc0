"""The format of stored pages. A record is a header, a checksum and one KV head of one page.

Storing heads separately lets workers of any `--tp-size` share records. What is written under a version number
must never change, because later releases read it.

The KV heads of a draft head have records of their own, which are numbered after the model's KV heads.
"""

import struct
from collections.abc import Sequence
from hashlib import sha256

import msgspec
from xxhash import xxh3_128

from ....common.kv_layout import DRAFT_HEAD, Fingerprint
from ....common.page_hashes import hash_and_group

VERSION = 1
_MAGIC = b"TWSTRKKV"
_HEADER = struct.Struct("<8sIHHQ32s32s")  # magic, version, head, group, bytes of KV, fingerprint, page hash
_KV_START = _HEADER.size + 16  # after the checksum


class RecordFormat:
    """The size and the headers of one model's records, for the groups with the shape of `group`."""

    def __init__(self, fingerprint: Fingerprint, group: int) -> None:
        layout = fingerprint.layout
        self._model = sha256(msgspec.json.encode(fingerprint)).digest()
        self._kv_bytes = sum(map(len, layout.slices_of(group))) * layout.shape_of(group).head_bytes
        self._first_head = layout.shapes[0].heads if group == DRAFT_HEAD else 0
        self.size_bytes = _KV_START + self._kv_bytes

    def header(self, name: bytes, head: int) -> bytes:
        page_hash, group = hash_and_group(name)
        return _HEADER.pack(
            _MAGIC, VERSION, self._first_head + head, group, self._kv_bytes, self._model, page_hash
        )


def key_of(header: bytes) -> str:
    """Returns the key under which a back end stores the record."""
    return sha256(header).hexdigest()


def pack(record: memoryview, header: bytes, pieces: Sequence[memoryview]) -> None:
    """Fills `record` from `pieces`, the head's ranges in its page, one for each layer slice."""
    record[:_KV_START], start = header + _checksum(header, pieces), _KV_START
    for piece in pieces:
        record[start : start + len(piece)] = piece
        start += len(piece)


def unpack(record: memoryview, header: bytes, pieces: Sequence[memoryview]) -> bool:
    """Copies the KV from `record` to `pieces`, and returns whether that copy has the right checksum."""
    start = _KV_START
    for piece in pieces:
        piece[:] = record[start : start + len(piece)]
        start += len(piece)
    return record[:_KV_START] == header + _checksum(header, pieces)


def is_intact(record: memoryview, header: bytes) -> bool:
    """Whether a record has the expected header, and a checksum that matches its KV."""
    return record[:_KV_START] == header + _checksum(header, [record[_KV_START:]])


def _checksum(header: bytes, pieces: Sequence[memoryview]) -> bytes:
    checksum = xxh3_128(header)
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()
