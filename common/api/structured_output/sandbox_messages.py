"""The messages between the API server (`sandbox.py`) and a sandbox process (`sandbox_process.py`).

Each message is one line of JSON: a `CheckRequest` on the process's stdin, and a `CheckResult` on its stdout.
"""

import msgspec

from ..tool_formats.non_json.syntax import ArgumentSyntax

MAX_REASON_CHARS = 400


class ConvertGbnf(msgspec.Struct, tag=True):
    """Asks for a GBNF grammar to be converted to Lark, llguidance's grammar syntax."""

    gbnf: str


class ConvertSchema(msgspec.Struct, tag=True):
    """Asks for a JSON schema to be converted to a Lark expression."""

    schema_json: str
    strict: bool
    only_objects: bool  # as for the arguments of a tool
    whitespace_pattern: str | None = None  # see `JsonStyle`


class ConvertArguments(msgspec.Struct, tag=True):
    """Asks for a tool's schema to be converted to a Lark expression for arguments that are not JSON."""

    schema_json: str
    strict: bool
    syntax: ArgumentSyntax


class CheckGrammars(msgspec.Struct, tag=True):
    """Asks for each grammar to be compiled and to compute its first token masks. Engines get the last one."""

    grammars: list[str]
    added_token_ids: tuple[int, ...]


Task = ConvertGbnf | ConvertSchema | ConvertArguments | CheckGrammars


class CheckRequest(msgspec.Struct):
    task: Task
    cpu_s: float  # the task's limit on CPU time


class CheckResult(msgspec.Struct, frozen=True):
    text: str = ""  # the result of a conversion
    error: str | None = None  # the reason for the client, if the task failed
    index: int | None = None  # the grammar that failed, if the error belongs to one
    timed_out: bool = False
    slow_compiled_bytes: int | None = None  # the memory of the last grammar, if it was slow to compile
