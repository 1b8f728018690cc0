"""Lets a parser read streamed text as if it had all of it.

The reasoning parser and the tool call parsers are generators that call a `TextReader` with `yield from`. A
method of the reader yields until further text can no longer change its result. So no parser depends on how
the text was divided into tokens, and a streamed answer parses exactly as a whole one does.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Parse = Generator[None, None, _Result]  # a parsing step, which yields whenever it needs more text
Sink = Callable[[str], object]  # receives the text that a step consumes

SPACE = re.compile(r"[ \t\r\n]*")
_ANY_TEXT = re.compile(".*", re.DOTALL)


class TextReader:
    """A cursor over the unread text. Only the start of a marker is read twice, so parsing is linear."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._open_run: tuple[re.Pattern[str], Sink | None] | None = None  # what `read_run` is waiting in

    def feed(self, parser: Parse[None], piece: str, *, is_last: bool = False) -> None:
        """Appends text, and runs the parser until it needs more."""
        # Most tokens only extend a run of plain text. Those go to its sink without resuming any generator.
        if (run := self._open_run) and not is_last and run[0].fullmatch(piece):
            if piece and run[1]:
                run[1](piece)
            return
        self._open_run = None
        self._text, self._position, self._has_ended = self._text[self._position :] + piece, 0, is_last
        next(parser, None)

    def peek(self) -> Parse[str]:
        """Returns the next character without consuming it, or "" at the end of the text."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, literal: str) -> Parse[bool]:
        """Returns whether the literal comes next, without consuming it."""
        while not self._text.startswith(literal, self._position):
            so_far = self._text[self._position : self._position + len(literal)]
            if self._has_ended or not literal.startswith(so_far):
                return False
            yield
        return True

    def sees_any(self, literals: Iterable[str]) -> Parse[str]:
        """Returns the first of the literals that comes next, or "" if none does, without consuming it."""
        for literal in literals:
            if (yield from self.sees(literal)):
                return literal
        return ""

    def read(self, literal: str, sink: Sink | None = None) -> Parse[bool]:
        """Consumes the literal if it comes next, and returns whether it did."""
        found = yield from self.sees(literal)
        if found:
            self._advance(self._position + len(literal), sink)
        return found

    def read_run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Parse[None]:
        """Consumes what a pattern of the form `[...]*` matches."""
        while True:
            if run := characters.match(self._text, self._position):
                self._advance(run.end(), sink)
            if self._position < len(self._text) or self._has_ended:
                return
            self._open_run = characters, sink
            yield

    def read_until(self, marker: str, sink: Sink) -> Parse[bool]:
        """Consumes the text before the marker. Returns False if the text ends without one."""
        return bool((yield from self.read_until_any((marker,), sink)))

    def read_until_any(self, markers: tuple[str, ...], sink: Sink) -> Parse[str]:
        """Consumes the text before the first marker and returns that marker, or "" if the text ends first."""
        plain = _text_without_initials(markers)
        while True:
            yield from self.read_run(plain, sink)
            if self._position == len(self._text):
                return ""
            if marker := (yield from self.sees_any(markers)):
                return marker
            self._advance(self._position + 1, sink)

    def read_rest(self, sink: Sink) -> Parse[None]:
        return self.read_run(_ANY_TEXT, sink)

    def _advance(self, end: int, sink: Sink | None) -> None:
        if sink and end > self._position:
            sink(self._text[self._position : end])
        self._position = end


@functools.lru_cache(256)
def _text_without_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(''.join({marker[0] for marker in markers}))}]*")
