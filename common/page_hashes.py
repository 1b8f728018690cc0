"""Hashes of token prefixes, which name KV pages in the prefix cache, in storage and in the router's index.

A page's hash covers the previous page's hash and its own tokens, like vLLM's block hash. Equal hashes are
taken to mean equal KV, so the hash is SHA-256. It is part of the stored format, and must not change.

Image tokens are the same for all images of a size. So the page in which an image begins also covers that
image's hash, and the chain carries it to every later page.
"""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b, sha256

import msgspec

from .protocol.images import PromptImage

_HASH_BYTES = 32
_CHECKPOINT_NAME_BYTES = _HASH_BYTES + 4


def chain_seed(**identity: str | None) -> bytes:
    """Returns the value that precedes the first page's hash, from a cache salt and a LoRA adapter.

    Requests with different seeds share no page. The seed is empty if every argument is None.
    """
    given = sorted((name, value) for name, value in identity.items() if value is not None)
    # This is not SHA-256, or a client could choose a salt whose seed is the hash of another tenant's page.
    return blake2b(msgspec.msgpack.encode(given), digest_size=32).digest() if given else b""


def extend_page_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    page_size: int,
    pages: int,
    seed: bytes = b"",
    images: Sequence[PromptImage] = (),
) -> None:
    """Appends to `hashes` until it has one for each of the first `pages` pages of `tokens`."""
    for image in images:
        if len(hashes) <= (page := image.offset // page_size) < pages:
            extend_page_hashes(hashes, tokens, page_size, page, seed)
            data = array("I", tokens[page * page_size : (page + 1) * page_size]).tobytes()
            data += _identify(each for each in images if each.offset // page_size == page)
            hashes.append(sha256((hashes[-1] if hashes else seed) + data).digest())
    data = array("I", tokens[len(hashes) * page_size : pages * page_size]).tobytes()
    previous, step = hashes[-1] if hashes else seed, 4 * page_size
    for offset in range(0, len(data), step):
        previous = sha256(previous + data[offset : offset + step]).digest()
        hashes.append(previous)


def _identify(images: Iterable[PromptImage]) -> bytes:
    return b"".join(image.offset.to_bytes(4) + image.hash for image in images)


def with_next_token(page_hash: bytes, token: int) -> bytes:
    """Returns what names a page, in place of its hash, on a worker that has an MTP or EAGLE-3 head.

    The head's KV at a page's last position depends on the first token of the next page. That token goes into
    bytes 8 to 11, so the page keeps its key and a router need not know which workers have a head.
    """
    return page_hash[:8] + (int.from_bytes(page_hash[8:12]) ^ token).to_bytes(4) + page_hash[12:]


def page_name(page_hash: bytes, group: int) -> bytes:
    """Returns the name of one layer group's page. For group 0 the name is the hash itself."""
    return page_hash + group.to_bytes(2) if group else page_hash


def checkpoint_suffixes(groups: Iterable[int], num_pages: int) -> list[bytes]:
    """Returns what follows a page's hash in the names of the recurrent state at the end of that page."""
    return [group.to_bytes(2) + index.to_bytes(2) for group in groups for index in range(num_pages)]


def checkpoint_of(name: bytes) -> bytes | None:
    """Returns the hash that all pages of a checkpoint have in common, or None for the name of a KV page."""
    return name[:_HASH_BYTES] if len(name) == _CHECKPOINT_NAME_BYTES else None


def hash_and_group(name: bytes) -> tuple[bytes, int]:
    """Is the inverse of `page_name`. Each page of a checkpoint gets a hash of its own."""
    page_hash = sha256(name).digest() if checkpoint_of(name) else name[:_HASH_BYTES]
    return page_hash, int.from_bytes(name[_HASH_BYTES : _HASH_BYTES + 2])


def checkpoint_marker(page_hash: bytes) -> bytes:
    """Returns the hash that stands in the router's index for the checkpoint at the end of a page.

    Its key is divisible by 65,536, so the index keeps it when it thins out the other keys.
    """
    return bytes(2) + page_hash[:-2]


def indexed_hashes(names: Sequence[bytes]) -> list[bytes]:
    """Returns what the router's index tracks: the pages of layer group 0, and a marker per checkpoint."""
    hashes = [name for name in names if len(name) == _HASH_BYTES]
    if len(hashes) < len(names):
        hashes += map(checkpoint_marker, dict.fromkeys(filter(None, map(checkpoint_of, names))))
    return hashes


def page_keys(hashes: Sequence[bytes]) -> bytes:
    """Joins the first 8 bytes of each hash. These only guide routing, where a collision is harmless."""
    return memoryview(b"".join(hashes)).cast("Q")[::4].tobytes()


def prompt_hash(tokens: Sequence[int], seed: bytes, images: Sequence[PromptImage] = ()) -> str:
    """Returns the hash by which prefill and decode check that they were given the same prompt."""
    return sha256(seed + array("I", tokens).tobytes() + _identify(images)).hexdigest()[:32]
