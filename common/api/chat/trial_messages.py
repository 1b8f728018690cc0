"""What the API and its trial processes say to each other, as one line of JSON each way."""

from typing import Literal

import msgspec

MAX_MEMORY_BYTES = 512 * 2**20
MAX_REASON_CHARS = 400


class Convert(msgspec.Struct, tag=True):
    gbnf: str


class Follow(msgspec.Struct, tag=True):
    """Compile each grammar, and compute its first masks."""

    grammars: list[str]
    added_token_ids: tuple[int, ...]


class Trial(msgspec.Struct):
    task: Convert | Follow
    cpu_s: float


class Verdict(msgspec.Struct, frozen=True):
    outcome: Literal["passed", "invalid", "out of time", "out of memory"]
    text: str = ""  # why it is invalid, or what `Convert` made
    index: int | None = None  # of the invalid grammar
