"""The base class of the streaming tool call parsers, which turn an answer's text into text and calls.

Each format in `tool_formats/` subclasses `ToolCallParser` with its own syntax. A parser reads the text that
follows the reasoning.
"""

import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence

import msgspec

from ..conversation.messages import Tool
from ..conversation.parts import CallArguments, CallStart, Part, Text
from .stream_parser import StreamParser
from .text_reader import SPACE, Parse, Sink

TOOL_NAME_CHARACTER = r"[\w.:/-]"

_NAME = re.compile(f"{TOOL_NAME_CHARACTER}*")
_PLAIN_IN_STRING = re.compile(r'[^"\\]*')
_PLAIN_IN_OBJECT = re.compile(r'[^"{}<\[]*')  # `<` and `[` could begin a marker


class ToolCallParser(StreamParser):
    """Parses one answer into content (`Text` parts) and calls, in the order of the text.

    Text that may be a call is held back until the name of an offered tool and the start of its arguments have
    been read. If parsing fails before that, the held text becomes content, exactly as it was written. After
    that the arguments are passed on as they arrive, so those of a call that was cut off are incomplete JSON.
    White space around calls is dropped.

    A subclass implements `_read_calls`. The `_read_json_*` methods serve the formats that use JSON.
    """

    def __init__(
        self, markers: tuple[str, ...], tools: Sequence[Tool], new_id: Callable[[str, int], str]
    ) -> None:
        super().__init__()
        self.num_calls = 0  # the calls that have begun so far
        self._markers = markers
        self._tool_list = tools
        self._new_id = new_id
        self._held: list[str] = []  # this text is dropped if it proves to be a call's syntax
        self._trailing_space: list[str] = []  # follows the content so far, and is dropped if no more follows

    @functools.cached_property
    def _tools(self) -> dict[str, Tool]:
        """The offered tools by name. It is built late, since a request creates all its parsers at once."""
        return {tool.name: tool for tool in self._tool_list}

    def release_space(self) -> list[Part]:
        space = "".join(self._trailing_space)
        self._trailing_space.clear()
        return [Text(space)] if space else []

    def _read_answer(self) -> Parse[None]:
        opener = self._markers[0]
        while (yield from self._reader.read_until(opener, self._emit_content)):
            yield from self._hold(opener)
            yield from self._read_calls()
            self._release_held()
        self._end_content()

    @abstractmethod
    def _read_calls(self) -> Parse[None]:
        """Reads the calls that follow one opener. Any text that is still held afterwards becomes content."""

    def _read_call(self, name: str, *ends: str) -> Parse[bool]:
        """Emits a call of the named tool, if it is offered and its JSON arguments follow. Returns whether so.

        The call has no arguments if one of `ends` follows instead, or if the model ends its turn.
        """
        if name not in self._tools:
            return False
        yield from self._hold_space()
        character = yield from self._reader.peek()
        if character == "{":
            self._emit_call(name)
            yield from self._read_json_object(self._emit_arguments)
        elif (yield from self._reader.sees_any(ends)) or not (character or self._is_cut_off):
            self._emit_call(name)
            self._emit_arguments("{}")
        else:
            return False
        return True

    def _read_json_calls(self, separator: str) -> Parse[bool]:
        """Reads a list of JSON calls. Returns whether its last item was a call."""
        while (yield from self._read_json_call()):
            if not (yield from self._skip(separator)):
                return True
        return False

    def _read_json_call(self) -> Parse[bool]:
        """Reads `{"name": ..., "arguments": ...}`, in either order. Returns whether it emitted a call."""
        if not (yield from self._hold("{")):
            return False
        name = arguments = None
        while (key := (yield from self._read_json_string())) and (yield from self._hold(":")):
            yield from self._hold_space()
            if key in ("arguments", "parameters") and (yield from self._reader.sees("{")):
                if name:
                    self._emit_call(name)
                    yield from self._read_json_object(self._emit_arguments)
                    return (yield from self._finish_json_call())
                start = len(self._held)
                yield from self._read_json_object(self._held.append)
                arguments = "".join(self._held[start:])
            elif key in ("arguments", "parameters") and (yield from self._hold("null")):
                arguments = ""
            elif (value := (yield from self._read_json_string())) is None:
                return False
            elif key in ("arguments", "parameters"):  # a string of JSON, as in OpenAI's own replies
                arguments = value
            elif key == "name" and value in self._tools:
                name = value
            elif key not in ("id", "type"):
                return False
            yield from self._hold_space()
            if name and (arguments is not None or (yield from self._reader.sees("}"))):
                self._emit_call(name)
                self._emit_arguments(arguments if arguments and not arguments.isspace() else "{}")
                return (yield from self._finish_json_call())
            if not (yield from self._hold(",")):
                break
        return False

    def _finish_json_call(self) -> Parse[bool]:
        """Skips an `id`, a `type` and the closing brace after the arguments. Any other key is content."""
        while (yield from self._hold(",")):
            key = yield from self._read_json_string()
            is_known = key in ("id", "type") and (yield from self._hold(":"))
            if not is_known or (yield from self._read_json_string()) is None:
                self._release_held()
                return True
            self._held.clear()
        yield from self._skip("}")
        return True

    def _read_json_object(self, sink: Sink) -> Parse[None]:
        """Reads from an opening brace to the one that closes it, or to a marker if the model omitted that."""
        depth = 0
        while (character := (yield from self._reader.peek())) and not (
            yield from self._reader.sees_any(self._markers)
        ):
            yield from self._reader.read(character, sink)
            if character == '"':
                yield from self._read_to_closing_quote(sink)
            depth += (character == "{") - (character == "}")
            if not depth:
                return
            yield from self._reader.read_run(_PLAIN_IN_OBJECT, sink)

    def _read_json_string(self) -> Parse[str | None]:
        """Holds a JSON string and returns its value, or None if no valid string comes next."""
        if not (yield from self._hold('"')):
            return None
        start = len(self._held) - 1
        yield from self._read_to_closing_quote(self._held.append)
        try:
            return msgspec.json.decode("".join(self._held[start:]), type=str)
        except msgspec.DecodeError:
            return None

    def _read_to_closing_quote(self, sink: Sink) -> Parse[None]:
        while True:
            yield from self._reader.read_run(_PLAIN_IN_STRING, sink)
            if not (yield from self._reader.read("\\", sink)):
                yield from self._reader.read('"', sink)
                return
            yield from self._reader.read((yield from self._reader.peek()), sink)

    def _hold_name(self) -> Parse[str]:
        """Holds any white space and the characters of a tool's name that follow it, and returns the name."""
        yield from self._hold_space()
        start = len(self._held)
        yield from self._reader.read_run(_NAME, self._held.append)
        return "".join(self._held[start:])

    def _hold_space(self) -> Parse[None]:
        return self._reader.read_run(SPACE, self._held.append)

    def _hold(self, literal: str) -> Parse[bool]:
        """Holds any white space, and the literal if it follows. Returns whether it did follow."""
        yield from self._hold_space()
        return (yield from self._reader.read(literal, self._held.append))

    def _skip(self, literal: str) -> Parse[bool]:
        """Drops a literal after a call, and the white space around it. Returns whether it was there."""
        found = yield from self._hold(literal)
        self._held.clear()
        yield from self._reader.read_run(SPACE)
        return found

    def _emit_call(self, name: str) -> None:
        self._held.clear()
        self._output.append(CallStart(self.num_calls, self._new_id(name, self.num_calls), name))
        self.num_calls += 1

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._output.append(CallArguments(text))

    def _release_held(self) -> None:
        self._emit_content("".join(self._held))
        self._held.clear()

    def _emit_content(self, text: str) -> None:
        if not (visible := text.rstrip()):
            self._trailing_space.append(text)
        elif self._trailing_space or len(visible) < len(text):
            self._output.append(Text("".join(self._trailing_space) + visible))
            self._trailing_space = [text[len(visible) :]] if len(visible) < len(text) else []
        else:
            self._output.append(Text(text))

    def _end_content(self) -> None:
        if not self.num_calls:
            self._output += self.release_space()
