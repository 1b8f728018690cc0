"""A bound on one step of llguidance's lexer, which it cannot interrupt and which a trial may never reach.

In one step, each optional item of a sequence can cause a copy of all that follows it.
"""

import re

MAX_COST = 2**24  # some tenths of a second


def excess(optional: int, length: int) -> str | None:
    if optional * length <= MAX_COST:
        return None
    return (
        f"{optional} optional parts times a length of {length} is over the limit of {MAX_COST} for a pattern"
    )


def regex_excess(pattern: str) -> str | None:
    """Counts whatever might make a part optional. An alternative can do so only once for each group."""
    bare = re.sub(r"(?s)\\.", "_", pattern).replace("(?", "(")
    return excess(sum(map(bare.count, "?*{")) + min(map(bare.count, "|(")), len(bare))
