"""Refuses patterns on which a single step of llguidance's lexer could stall the engine.

llguidance cannot interrupt a lexer step, and the sandbox check follows only the start of a grammar, so it may
never reach the costly step. In one step, each optional item of a sequence can cause a copy of everything that
follows it. The cost is therefore estimated as the number of optional parts times the pattern's length.
"""

import re

MAX_COST = 2**24  # a few tenths of a second


def excess(optional: int, length: int) -> str | None:
    """Returns the reason to refuse a pattern of this size, or None if it is within the limit."""
    cost = f"{optional} optional parts times a length of {length}"
    return f"{cost} is over the limit of {MAX_COST} for a pattern" if optional * length > MAX_COST else None


def regex_excess(pattern: str) -> str | None:
    """Applies the limit to a regex. Each repeat counts as optional, and so does each group with a `|`."""
    bare = re.sub(r"(?s)\\.", "_", pattern).replace("(?", "(")
    return excess(sum(map(bare.count, "?*{")) + min(map(bare.count, "|(")), len(bare))
