"""Names for token sequences. Equal names mean equal pages, so the hash must resist collisions."""

from array import array
from collections.abc import Sequence
from hashlib import sha256


def extend_page_hashes(hashes: list[bytes], tokens: Sequence[int], page_size: int, pages: int) -> None:
    """Grows `hashes` to cover the first `pages` pages. A page's hash covers all the tokens up to its end."""
    data = array("I", tokens[len(hashes) * page_size : pages * page_size]).tobytes()
    previous, step = hashes[-1] if hashes else b"", 4 * page_size
    for offset in range(0, len(data), step):
        previous = sha256(previous + data[offset : offset + step]).digest()
        hashes.append(previous)


def page_keys(hashes: Sequence[bytes]) -> bytes:
    """The first 8 bytes of each. They only guide routing, where a collision is harmless."""
    return memoryview(b"".join(hashes)).cast("Q")[::4].tobytes()


def prompt_hash(tokens: Sequence[int]) -> str:
    return sha256(array("I", tokens).tobytes()).hexdigest()[:32]
