"""Lets a parser read text that arrives in pieces as if it had all of it."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")


class Reader:
    """A parser is a generator that calls these methods with `yield from`.

    Each waits until more text cannot change its result, so no parser depends on where the text was cut.
    Nothing is read twice but the start of a marker, so the time is linear.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False

    def feed(self, parser: Reading[None], piece: str, *, last: bool = False) -> None:
        """Runs the parser as far as the text now goes."""
        self._text, self._at, self._ended = self._text[self._at :] + piece, 0, last
        next(parser, None)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._at):
            if self._ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        return True

    def take(self, literal: str, sink: Sink | None = None) -> Reading[bool]:
        """Consumes the literal if it comes next."""
        found = yield from self.sees(literal)
        if found:
            self._advance(self._at + len(literal), sink)
        return found

    def take_run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """Consumes what a pattern of the form `[...]*` matches."""
        while True:
            if run := characters.match(self._text, self._at):
                self._advance(run.end(), sink)
            if self._at < len(self._text) or self._ended:
                return
            yield

    def take_until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Consumes all that precedes the marker. False if the text ends without one."""
        while True:
            start = self._text.find(marker[0], self._at)
            self._advance(len(self._text) if start < 0 else start, sink)
            if not (yield from self.peek()):
                return False
            if (yield from self.sees(marker)):
                return True
            yield from self.take(marker[0], sink)

    def take_rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            self._advance(len(self._text), sink)

    def _advance(self, end: int, sink: Sink | None) -> None:
        if sink and end > self._at:
            sink(self._text[self._at : end])
        self._at = end
