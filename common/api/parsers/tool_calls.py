"""Finds tool calls in text that arrives in pieces.

Lets a parser read text that arrives in pieces as if it had all of it.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

import msgspec

from .tool_formats import (
    HERMES,
    HERMES_CLOSER,
    LLAMA3,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALL_ID,
    NAME_CHARACTER,
    ToolFormat,
)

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


_NAME = re.compile(f"{NAME_CHARACTER}*")
_PLAIN_IN_STRING = re.compile(r'[^"\\]*')
_PLAIN_IN_OBJECT = re.compile(r'[^"{}<\[]*')


@dataclass(frozen=True)
class CallDelta:
    """More of one call. A call's first delta has its id and name, and no other has."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


def joined(parts: Iterable[str | CallDelta]) -> list[str | CallDelta]:
    """Joins neighbouring pieces of content, and of one call. Given all of an answer, it gives whole calls."""
    whole: list[str | CallDelta] = []
    for _, group in groupby(parts, lambda part: None if isinstance(part, str) else part.index):
        first, *rest = group
        text = "".join(part if isinstance(part, str) else part.arguments for part in (first, *rest))
        whole.append(text if isinstance(first, str) else replace(first, arguments=text))
    return whole


class ToolCallParser:
    """Turns one sample's text into content (strings) and deltas, in order.

    A call begins once a name in `names` and the start of its arguments have been read. What fails before
    that is content, exactly as written. After that the arguments are passed on as written, so those of a
    call that was cut off are incomplete. White space around calls is dropped.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self.calls = 0  # begun so far
        self._format = tool_format
        self._names = frozenset(names)
        self._reader = Reader()
        self._parser = self._read()
        self._ready: list[str | CallDelta] = []
        self._held: list[str] = []  # syntax if a call comes of it, and otherwise content
        self._space: list[str] = []  # follows the content so far

    def add(self, piece: str) -> list[str | CallDelta]:
        return self._feed(piece, last=False)

    def finish(self) -> list[str | CallDelta]:
        """What was held back."""
        return self._feed("", last=True)

    def _feed(self, piece: str, *, last: bool) -> list[str | CallDelta]:
        self._reader.feed(self._parser, piece, last=last)
        ready, self._ready = self._ready, []
        return joined(ready) if len(ready) > 1 else ready

    def _read(self) -> Reading[None]:
        if self._format is LLAMA3:
            yield from self._read_objects(";")
            self._release()
        while (yield from self._reader.take_until(self._format.opener, self._content)):
            yield from self._take(self._format.opener)
            if self._format is HERMES:
                yield from self._read_hermes()
            elif self._format is LLAMA3:
                yield from self._read_objects(";")
            else:
                yield from self._read_mistral()
            self._release()
        if not self.calls and (space := "".join(self._space)):
            self._ready.append(space)

    def _read_hermes(self) -> Reading[None]:
        if (yield from self._read_object()):
            yield from self._drop(HERMES_CLOSER)

    def _read_mistral(self) -> Reading[None]:
        yield from self._reader.take_run(SPACE, self._held.append)
        if (yield from self._reader.sees(self._format.opener)):
            return
        if (yield from self._take("[")):
            if (yield from self._read_objects(",")):
                yield from self._drop("]")
            return
        name = yield from self._read_name()
        if (yield from self._take(MISTRAL_CALL_ID)):
            yield from self._read_name()
        if name in self._names and (yield from self._take(MISTRAL_ARGUMENTS)):
            yield from self._reader.take_run(SPACE, self._held.append)
            if (yield from self._reader.sees("{")):
                self._begin(name)
                yield from self._read_braces(self._arguments)
                yield from self._reader.take_run(SPACE)

    def _read_objects(self, separator: str) -> Reading[bool]:
        """True if the last one was a call."""
        while (yield from self._read_object()):
            if not (yield from self._drop(separator)):
                return True
        return False

    def _read_object(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`, in either order. True if that began a call."""
        if not (yield from self._take("{")):
            return False
        name = arguments = None
        while (key := (yield from self._read_string())) and (yield from self._take(":")):
            yield from self._reader.take_run(SPACE, self._held.append)
            if key in ("arguments", "parameters") and (yield from self._reader.sees("{")):
                if name:
                    self._begin(name)
                    yield from self._read_braces(self._arguments)
                    return (yield from self._end_object())
                start = len(self._held)
                yield from self._read_braces(self._held.append)
                arguments = "".join(self._held[start:])
            elif (value := (yield from self._read_string())) is None:
                return False
            elif key in ("arguments", "parameters"):  # encoded twice, as in OpenAI's own replies
                arguments = value
            elif key == "name" and value in self._names:
                name = value
            elif key not in ("id", "type"):
                return False
            yield from self._reader.take_run(SPACE, self._held.append)
            if name and (arguments is not None or (yield from self._reader.sees("}"))):
                self._begin(name)
                self._arguments(arguments or "{}")
                return (yield from self._end_object())
            if not (yield from self._take(",")):
                break
        return False

    def _end_object(self) -> Reading[bool]:
        while (yield from self._take(",")):
            key = yield from self._read_string()
            known = key in ("id", "type") and (yield from self._take(":"))
            if not known or (yield from self._read_string()) is None:
                self._release()
                return True
            self._held.clear()
        yield from self._drop("}")
        return True

    def _read_braces(self, sink: Sink) -> Reading[None]:
        """Reads to the brace that closes the next one, or to a marker if the model left that out."""
        depth = 0
        while (character := (yield from self._reader.peek())) and not (yield from self._sees_marker()):
            yield from self._reader.take(character, sink)
            if character == '"':
                yield from self._read_to_quote(sink)
            depth += (character == "{") - (character == "}")
            if not depth:
                return
            yield from self._reader.take_run(_PLAIN_IN_OBJECT, sink)

    def _read_to_quote(self, sink: Sink) -> Reading[None]:
        while True:
            yield from self._reader.take_run(_PLAIN_IN_STRING, sink)
            if not (yield from self._reader.take("\\", sink)):
                yield from self._reader.take('"', sink)
                return
            yield from self._reader.take((yield from self._reader.peek()), sink)

    def _read_string(self) -> Reading[str | None]:
        if not (yield from self._take('"')):
            return None
        start = len(self._held) - 1
        yield from self._read_to_quote(self._held.append)
        try:
            return msgspec.json.decode("".join(self._held[start:]), type=str)
        except msgspec.DecodeError:
            return None

    def _read_name(self) -> Reading[str]:
        start = len(self._held)
        yield from self._reader.take_run(_NAME, self._held.append)
        return "".join(self._held[start:])

    def _sees_marker(self) -> Reading[bool]:
        for marker in self._format.markers:
            if (yield from self._reader.sees(marker)):
                return True
        return False

    def _take(self, literal: str) -> Reading[bool]:
        """Holds white space, and the literal if it follows."""
        yield from self._reader.take_run(SPACE, self._held.append)
        return (yield from self._reader.take(literal, self._held.append))

    def _drop(self, literal: str) -> Reading[bool]:
        """Skips syntax that follows a call."""
        found = yield from self._take(literal)
        self._held.clear()
        yield from self._reader.take_run(SPACE)
        return found

    def _begin(self, name: str) -> None:
        self._held.clear()
        self._ready.append(CallDelta(self.calls, id=self._format.new_call_id(), name=name))
        self.calls += 1

    def _arguments(self, text: str) -> None:
        self._ready.append(CallDelta(self.calls - 1, text))

    def _release(self) -> None:
        self._content("".join(self._held))
        self._held.clear()

    def _content(self, text: str) -> None:
        if visible := text.rstrip():
            self._ready.append("".join(self._space) + visible)
            self._space.clear()
        self._space.append(text[len(visible) :])
