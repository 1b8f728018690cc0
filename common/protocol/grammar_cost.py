"""How the API server tells an engine that a grammar is costly, and the error text that both use.

The API server compiles each grammar first, and marks one that is slow, so that the engine knows the cost in
advance. The mark is the name of the first grammar in llguidance's JSON form, which has no other effect.
"""

import re

ADVICE = (
    "Simplify it: lower its repeat counts, and avoid parts that can match the same text in many ways, "
    "such as a repeat inside a repeat with only optional text between them"
)

_LIMIT_REACHED = re.compile("too many (expressions|states)|Too many items|Current row has|fuel exhausted")
_UNMARKED = '{"grammars": [{"name": "main"'
_MARKED = re.compile(r'\{"grammars": \[\{"name": "slow_(\d{1,12})"')


def too_complex(reason: str) -> str | None:
    """Adds advice to llguidance's report that it reached a limit. Returns None for any other error."""
    return f"it is too complex for llguidance ({reason}). {ADVICE}" if _LIMIT_REACHED.search(reason) else None


def mark_as_slow(grammar: str, compiled_bytes: int) -> str:
    """Returns the grammar with a mark that holds its size in memory once it is compiled."""
    assert grammar.startswith(_UNMARKED)
    return grammar.replace("main", f"slow_{compiled_bytes}", 1)


def compiled_bytes_if_slow(grammar: str) -> int | None:
    """Returns the memory that a marked grammar takes once it is compiled, and None for any other grammar."""
    mark = _MARKED.match(grammar)
    return int(mark[1]) if mark else None
