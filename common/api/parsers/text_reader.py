"""Lets a parser read streamed text as if it had all of it.

The reasoning parser and the tool call parsers are generators that call a `TextReader` with `yield from`. A
method of the reader yields until further text can no longer change its result. So no parser depends on how
the text was divided into tokens, and a streamed answer parses exactly as a whole one does.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Parse = Generator[None, None, _Result]  # a parsing step, which yields whenever it needs more text
Sink = Callable[[str], object]  # receives the text that a step consumes

SPACE = re.compile(r"[ \t\r\n]*")


class TextReader:
    """A cursor over the unread text. Only the start of a marker is read twice, so parsing is linear."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False

    def feed(self, parser: Parse[None], piece: str, *, is_last: bool = False) -> None:
        """Appends text, and runs the parser until it needs more."""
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
            yield

    def read_until(self, marker: str, sink: Sink) -> Parse[bool]:
        """Consumes the text before the marker. Returns False if the text ends without one."""
        while True:
            start = self._text.find(marker[0], self._position)
            self._advance(len(self._text) if start < 0 else start, sink)
            if not (yield from self.peek()):
                return False
            if (yield from self.sees(marker)):
                return True
            yield from self.read(marker[0], sink)

    def read_rest(self, sink: Sink) -> Parse[None]:
        while (yield from self.peek()):
            self._advance(len(self._text), sink)

    def _advance(self, end: int, sink: Sink | None) -> None:
        if sink and end > self._position:
            sink(self._text[self._position : end])
        self._position = end
