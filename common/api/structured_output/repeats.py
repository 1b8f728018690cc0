r"""Rewrites a word limit such as `(\w{1,20} ?){1,200}` so that it matches each text in only one way.

With an optional separator, `abc` can be one word, two or three. llguidance's lexer tracks all of these parses
at once, and soon runs out of fuel, which is its limit on the work for one token mask. An upper limit on words
needs only the parse with the fewest words, in which a word ends at a separator or at its greatest length. The
rewritten pattern allows only that parse, and matches the same texts.

Regexes and Lark terminals write groups and repeats alike, so `regex_rewriting.py` and `gbnf.py` share this.
"""

from collections.abc import Sequence
from typing import NamedTuple

_MIN_REWRITTEN_COUNT = 4  # fewer words have too few parses to matter
# The body is written once for each of its items, and nested limits would multiply that.
_MAX_BODY_ITEMS = 8
_MAX_BODY_CHARS = 400


class Item(NamedTuple):
    """An atom (a character, class or group) and its repeat counts. A `most` of None means no upper limit."""

    atom: str
    least: int = 1
    most: int | None = 1

    def __str__(self) -> str:
        if self.least == self.most == 1:
            return self.atom
        return f"{self.atom}{{{self.least},{'' if self.most is None else self.most}}}"


def unambiguous_repeat(body: Sequence[Item], least: int, most: int | None, space: str) -> str | None:
    """Returns a group that equals `(body){least,most}`, or None if that is not a word limit.

    The body of a word limit is one repeated atom, with only optional items around it. `space` joins items.
    """
    if len(body) > _MAX_BODY_ITEMS or sum(len(item.atom) for item in body) > _MAX_BODY_CHARS:
        return None
    required = [index for index, item in enumerate(body) if item.least]
    repeated = [index for index, item in enumerate(body) if item.most != 1]
    if len(required) > 1 or not repeated:
        return None
    index = (required or repeated)[0]
    before, word, after = body[:index], body[index], body[index + 1 :]
    if most is None or most < max(least + 1, _MIN_REWRITTEN_COUNT) or any(item.most == 0 for item in body):
        return None
    if word.most == 1:
        return None

    def join(*parts: object) -> str:
        return space.join(map(str, parts))

    # The separator is what follows one word and what precedes the next, with at least one item present.
    between = [*after, *before]
    separators = [join(item._replace(least=1), *between[start + 1 :]) for start, item in enumerate(between)]
    full_words = [join(word, f"({'|'.join(separators)})")] if separators else []
    if word.most is not None:  # a full word may have to leave the next one its least length
        full_words.append(str(word._replace(least=max(word.least, word.most - max(word.least - 1, 0)))))
    # Joining words could fall below the lower limit, so the words that it requires keep their form.
    kept = max(least - 1, 0) if word.least else 0
    parts = [Item(f"({join(*body)})", kept, kept)] if kept else []
    leading = [Item(f"({'|'.join(full_words)})", 0, most - kept - 1)] if full_words else []
    group = f"({join(*parts, *before, *leading, word, *after)})"
    return group if least else f"({group}?)"
