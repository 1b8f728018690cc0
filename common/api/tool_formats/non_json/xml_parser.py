"""The base class of the parsers for Qwen3-Coder, GLM and DeepSeek V3.2, which turns XML arguments into JSON.

A string is passed on while the model writes it. Any other value is held back until it ends, because only then
is it known to be valid JSON. If it is not, it becomes a string, so no text is lost.
"""

import functools
import json
import re
from collections.abc import Callable, Container
from typing import ClassVar

from ...parsers.text_reader import SPACE, Parse, Sink
from ...parsers.tool_calls import ToolCallParser
from .syntax import XmlSyntax
from .value_types import NOT_STRING, ONLY_STRING, PYTHON_LITERALS, ArgumentTypes, ValueTypes

_PLAIN_IN_VALUE = re.compile(r'[^<"]*')
_PLAIN_IN_JSON_STRING = re.compile(r'[^"\\\n]*')
_PLAIN_IN_KEY = re.compile(r'[^<>"\n]*')
_NUMBER_CHARACTERS = re.compile(r"[0-9.eE+-]*")
_WORDS = (*PYTHON_LITERALS, *PYTHON_LITERALS.values())

json_string: Callable[[str], str] = json.JSONEncoder(ensure_ascii=False).encode


class _ValueConverter:
    """Takes the text of one value piece by piece, and emits its JSON as early as that is certain."""

    def __init__(self, types: ValueTypes, syntax: XmlSyntax, emit: Sink) -> None:
        self._types, self._syntax, self._emit = types, syntax, emit
        self._undecided: list[str] = []  # the text so far, while it may be something other than a string
        self._start = ""  # the first few characters of that text, without leading white space
        self._last_visible = ""
        self._is_string = False
        self._padding = ""  # a final newline, which belongs to the format if the value ends after it

    @property
    def may_open_json_string(self) -> bool:
        """Whether a quote here would open a string inside an array or an object. That may hold any tag."""
        return not self._is_string and self._start[:1] in ("{", "[") and self._last_visible in "{[,:"

    def add(self, piece: str) -> None:
        padded = self._padding + piece
        text = padded.removesuffix(self._syntax.padding)
        self._padding = padded[len(text) :]
        if self._is_string:
            self._emit(json_string(text)[1:-1])
        elif text:
            self._undecided.append(text)
            self._start = (self._start + text if self._start else text.lstrip())[:6]
            self._last_visible = text.rstrip()[-1:] or self._last_visible
            if not self._may_be_json(text):
                self._begin_string()

    def _begin_string(self) -> None:
        if not self._is_string:
            self._is_string = True
            self._emit(json_string("".join(self._undecided))[:-1])

    def finish(self) -> None:
        text = "".join(self._undecided)
        if not self._is_string and (value := self._types.as_json(text, self._syntax.python_literals)):
            self._emit(value)
        else:
            self._begin_string()
            self._emit('"')

    def cut_off(self) -> None:
        """Emits what is still held back of a value that the model could not finish."""
        if "string" in self._types:
            self._begin_string()
        else:
            self._emit("".join(self._undecided))

    def _may_be_json(self, newest: str) -> bool:
        """Returns whether further text could make the value a non-string. It reads each piece only once."""
        types, first = self._types, self._undecided[0][0]
        if "string" not in types or types.allows_container(first):
            return True
        if first in "-0123456789":
            return types.has_numbers and bool(_NUMBER_CHARACTERS.fullmatch(newest))
        return not first.isspace() and any(word.startswith(self._start) for word in _WORDS)


class XmlCallParser(ToolCallParser):
    """Reads calls in the format that `syntax` describes. A subclass reads the tags around a list of calls.

    A key that the model repeats is repeated in the JSON.
    """

    syntax: ClassVar[XmlSyntax]

    @functools.cached_property
    def _argument_types(self) -> Callable[[str], ArgumentTypes]:
        """Returns the types of a tool's arguments by the tool's name, and finds them once for each tool."""
        tools = self._tools
        return functools.cache(lambda name: ArgumentTypes(tools[name].parameters))

    def _read_xml_call(self) -> Parse[bool]:
        """Reads one call, through its closing tag. Returns whether it emitted a call."""
        syntax = self.syntax
        if not (yield from self._hold(syntax.name_opener)):
            return False
        name = yield from self._hold_name()
        if name not in self._tools or not (yield from self._hold(syntax.name_closer)):
            return False
        yield from self._hold_space()
        is_followed = yield from self._reader.sees_any(
            (syntax.key_opener, syntax.call_closer, *syntax.after_call)
        )
        if not is_followed and (self._is_cut_off or (yield from self._reader.peek())):
            return False
        self._emit_call(name)
        yield from self._read_arguments(self._argument_types(name))
        yield from self._skip(syntax.call_closer)
        return True

    def _read_arguments(self, types: ArgumentTypes) -> Parse[None]:
        self._emit_arguments("{")
        used: set[str] = set()
        separator, key = "", None
        while key is not None or (yield from self._reader.read(self.syntax.key_opener)):
            if key is None:
                key = yield from self._read_key()
                yield from self._reader.read(self.syntax.key_closer)
                if self._is_cut_off:  # the key may be incomplete
                    return
            used.add(key)
            self._emit_arguments(f"{separator}{json_string(key)}: ")
            separator, key = ", ", (yield from self._read_value(types.of(key), types.listed_keys, used))
        if not self._is_cut_off:
            self._emit_arguments("}")

    def _read_key(self) -> Parse[str]:
        """Reads up to the key's closer, or to the end of the line if the model omitted that."""
        pieces: list[str] = []
        while True:
            yield from self._reader.read_run(_PLAIN_IN_KEY, pieces.append)
            character = yield from self._reader.peek()
            if character in ("", "\n") or (yield from self._reader.sees(self.syntax.key_closer)):
                return "".join(pieces)
            yield from self._reader.read(character, pieces.append)

    def _read_value(
        self, types: ValueTypes, listed: Container[str], used: Container[str]
    ) -> Parse[str | None]:
        """Reads a value and its tags.

        If the model omits the closing tag and goes on to a key that is `listed` in the schema and not yet
        `used`, this returns that key.
        """
        syntax, reader = self.syntax, self._reader
        value = _ValueConverter((yield from self._read_value_opener(types)), syntax, self._emit_arguments)
        if self._is_cut_off:  # what is left can only be the start of a tag
            yield from reader.read_rest(lambda _: None)
            return None
        while character := (yield from reader.peek()):
            if character == '"' and value.may_open_json_string:
                yield from self._read_string_in_json(value.add)
            elif character != "<":
                yield from reader.read(character, value.add)
            elif (yield from reader.read(syntax.key_opener)):
                pieces: list[str] = []
                yield from reader.read_run(_PLAIN_IN_KEY, pieces.append)
                key = "".join(pieces)
                if key in listed and key not in used and (yield from reader.read(syntax.key_closer)):
                    value.finish()
                    return key
                value.add(syntax.key_opener + key)
            elif (yield from self._read_value_ending(value.add)):
                break
            yield from reader.read_run(_PLAIN_IN_VALUE, value.add)
        if character or not self._is_cut_off:
            value.finish()
        else:
            value.cut_off()
        return None

    def _read_value_opener(self, types: ValueTypes) -> Parse[ValueTypes]:
        """Returns how to read the value. A type in the tag holds unless the schema rules that type out."""
        syntax, reader = self.syntax, self._reader
        if syntax.string_opener:
            yield from reader.read_run(SPACE)
        is_string = yield from reader.read(syntax.string_opener.lstrip())
        yield from reader.read(syntax.padding)
        if not syntax.declares_types:
            return types
        if is_string:
            return ONLY_STRING if "string" in types else types
        if (yield from reader.read(syntax.json_opener.lstrip())):
            return types if types == ONLY_STRING else NOT_STRING
        yield from reader.read(">")
        return types

    def _read_value_ending(self, sink: Sink) -> Parse[bool]:
        """Reads what begins with a `<`, and returns whether it ends the value. If not, `sink` gets it."""
        endings = self.syntax.value_endings
        tag = yield from self._reader.sees_any(endings)
        pieces: list[str] = []
        yield from self._reader.read(tag or "<", pieces.append)
        if tag:
            yield from self._reader.read_run(SPACE, pieces.append)
            is_followed = not (yield from self._reader.peek()) or (
                yield from self._reader.sees_any(endings[tag])
            )
            if is_followed or self._is_cut_off:  # the answer may be cut off inside the following tag
                return True
        sink("".join(pieces))
        return False

    def _read_string_in_json(self, sink: Sink) -> Parse[None]:
        """Reads a JSON string from its opening quote. One that lacks its closing quote ends with its line."""
        yield from self._reader.read('"', sink)
        yield from self._reader.read_run(_PLAIN_IN_JSON_STRING, sink)
        while (yield from self._reader.read("\\", sink)):
            yield from self._reader.read((yield from self._reader.peek()), sink)
            yield from self._reader.read_run(_PLAIN_IN_JSON_STRING, sink)
        yield from self._reader.read('"', sink)
