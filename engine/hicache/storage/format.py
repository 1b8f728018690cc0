"""The stored format. A record is one KV head of one page, so workers of any `--tp-size` share it.

What this writes under a version must never change: later releases read it.
"""

import struct
from collections.abc import Sequence
from hashlib import sha256

import msgspec
from xxhash import xxh3_128

from ....common.kv_layout import Fingerprint
from ....common.page_hashes import hash_and_group

VERSION = 1
_MAGIC = b"TWSTRKKV"
_HEADER = struct.Struct("<8sIHHQ32s32s")  # magic, version, head, group, bytes of KV, model, page hash
_KV_START = _HEADER.size + 16  # after the checksum


class RecordFormat:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self._model = sha256(msgspec.json.encode(fingerprint)).digest()
        self._kv_bytes = fingerprint.layout.page_bytes // fingerprint.layout.kv_heads
        self.size_bytes = _KV_START + self._kv_bytes

    def header(self, name: bytes, head: int) -> bytes:
        page_hash, group = hash_and_group(name)
        return _HEADER.pack(_MAGIC, VERSION, head, group, self._kv_bytes, self._model, page_hash)


def key_of(header: bytes) -> str:
    return sha256(header).hexdigest()


def pack(record: memoryview, header: bytes, pieces: Sequence[memoryview]) -> None:
    """`pieces` are where the head lies in its page: one range for each block of layers."""
    record[:_KV_START], start = header + _checksum(header, pieces), _KV_START
    for piece in pieces:
        record[start : start + len(piece)] = piece
        start += len(piece)


def unpack(record: memoryview, header: bytes, pieces: Sequence[memoryview]) -> bool:
    """Whether the pieces now hold what the header names. They are checked where they have landed."""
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
