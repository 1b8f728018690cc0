"""What the API and its trial processes say to each other, as one line of JSON each way."""

from typing import Literal

import msgspec

MAX_MEMORY_BYTES = 128 * 2**20  # beyond what the trial's process starts with
MAX_REASON_CHARS = 400


class Convert(msgspec.Struct, tag=True):
    gbnf: str


class ConvertSchema(msgspec.Struct, tag=True):
    """Compile a JSON schema to a Lark expression that keeps its numbers exact."""

    schema_json: str
    strict: bool


class Follow(msgspec.Struct, tag=True):
    """Compile each grammar, and compute its first masks."""

    grammars: list[str]
    added_token_ids: tuple[int, ...]


Task = Convert | ConvertSchema | Follow


class Trial(msgspec.Struct):
    task: Task
    cpu_s: float


class Verdict(msgspec.Struct, frozen=True):
    outcome: Literal["passed", "invalid", "out of time", "out of memory"]
    text: str = ""  # why it is invalid, or what a conversion made
    index: int | None = None  # of the invalid grammar
    slow_compiled_bytes: int | None = None  # the memory of the last grammar, if it was slow to compile
