"""The tool call format of Gemma 4.

A call is `<|tool_call>call:f{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>`. The arguments are like JSON, but
keys are sorted and have no quotes, and a string is raw text between two `<|"|>`. The parser needs no schema.
"""

import re
from collections.abc import Sequence
from typing import Any

from ..conversation.messages import Tool, ToolCall
from ..http.json_decoding import encode_exactly
from ..parsers.text_reader import SPACE, Parse, Sink
from ..parsers.tool_calls import ToolCallParser
from ..structured_output.grammar import Constraint, non_json_arguments_constraint
from ..structured_output.lark import AddedTokens, literal, quoted
from .base import ArgumentRules, ToolFormat, call_list
from .non_json.syntax import AFTER_GEMMA_STRING, GEMMA_QUOTE, ArgumentSyntax
from .non_json.value_types import NOT_STRING
from .non_json.xml_format import arguments_object
from .non_json.xml_parser import json_string

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"
_SEPARATORS = re.compile(r"[ \t\r\n,]*")
_PLAIN_IN_KEY = re.compile(r"[^:}<]*")
_PLAIN_IN_WORD = re.compile(r"[^,{}\[\]<]*")
_CLOSING_BRACKETS = {"{": "}", "[": "]"}


class _Gemma4Parser(ToolCallParser):
    """Passes the arguments on as JSON while the model writes them, and makes valid JSON of any text.

    Missing brackets and commas are supplied, and a word that is no JSON value becomes a string.
    """

    def _read_calls(self) -> Parse[None]:
        if not (yield from self._hold("call:")):
            return
        name = yield from self._hold_name()
        if name in self._tools and (yield from self._hold("{")):
            self._emit_call(name)
            yield from self._read_arguments()
            yield from self._skip(_CLOSER)

    def _read_arguments(self) -> Parse[None]:
        reader, emit = self._reader, self._emit_arguments
        emit("{")
        unclosed, separator = ["}"], ""
        while unclosed:
            yield from reader.read_run(_SEPARATORS)
            character = yield from reader.peek()
            if not character or (yield from self._reader.sees_any((_OPENER, _CLOSER))):
                emit("" if self._is_cut_off else "".join(reversed(unclosed)))
                return
            if character in "}]":
                yield from reader.read(character)
                emit(unclosed.pop())
                separator = ", "
                continue
            emit(separator)
            word = yield from (self._read_key() if unclosed[-1] == "}" else self._read_word())
            if bracket := (yield from self._read_value(word)):
                unclosed.append(_CLOSING_BRACKETS[bracket])
            separator = "" if bracket else ", "

    def _read_key(self) -> Parse[str]:
        """Emits a key and its colon. Returns the unquoted word that follows them, which may be empty."""
        pieces: list[str] = []
        if is_quoted := (yield from self._reader.read(GEMMA_QUOTE)):
            yield from self._read_string(pieces.append)
            yield from self._reader.read_run(SPACE)
        else:
            yield from self._read_bare(_PLAIN_IN_KEY, pieces.append)
        key = "".join(pieces)
        if self._is_cut_off:  # the key may be incomplete
            return ""
        word = (yield from self._read_word()) if (yield from self._reader.read(":")) else ""
        if not is_quoted:
            # The template does not quote even a key that has a colon in it, as in `xml:lang:1`.
            rest, colon, value = word.rpartition(":")
            if colon and (not value or NOT_STRING.as_json(value, python_literals=True)):
                key, word = f"{key}:{rest}", value
            key = key.strip()
        is_json = not is_quoted and key.startswith('"') and NOT_STRING.as_json(key, python_literals=False)
        self._emit_arguments(f"{key if is_json else json_string(key)}: ")
        return word

    def _read_word(self) -> Parse[str]:
        """Reads text without `<|"|>`s: a number, a literal, or a string that the model quoted as in JSON."""
        pieces: list[str] = []
        yield from self._reader.read_run(SPACE)
        if (yield from self._reader.read('"', pieces.append)):
            yield from self._read_to_closing_quote(pieces.append)
        else:
            yield from self._read_bare(_PLAIN_IN_WORD, pieces.append)
        return "".join(pieces).strip()

    def _read_value(self, word: str) -> Parse[str | None]:
        """Emits the word, or else the value that comes next. Of an array or object it returns the bracket."""
        emit = self._emit_arguments
        if self._is_cut_off:  # the word may be incomplete, or the start of a marker
            emit(word.partition("<")[0])
        elif word:
            emit(NOT_STRING.as_json(word, python_literals=True) or json_string(word))
        elif bracket := (yield from self._reader.sees_any(_CLOSING_BRACKETS)):
            yield from self._reader.read(bracket, emit)
            return bracket
        elif (yield from self._reader.read(GEMMA_QUOTE)):
            emit('"')
            if (
                yield from self._read_string(lambda text: emit(json_string(text)[1:-1]))
            ) or not self._is_cut_off:
                emit('"')
        else:
            emit("null")
        return None

    def _read_string(self, sink: Sink) -> Parse[bool]:
        """Reads the rest of a string and its closing quote. Returns False if the text ends without one."""
        while (yield from self._reader.read_until(GEMMA_QUOTE, sink)):
            pieces: list[str] = []
            yield from self._reader.read(GEMMA_QUOTE, pieces.append)
            yield from self._reader.read_run(SPACE, pieces.append)
            if not (yield from self._reader.peek()) or (yield from self._reader.sees_any(AFTER_GEMMA_STRING)):
                return True
            sink("".join(pieces))
        return False

    def _read_bare(self, characters: re.Pattern[str], sink: Sink) -> Parse[None]:
        """Reads a run of the characters, and of each `<` that begins no marker."""
        yield from self._reader.read_run(characters, sink)
        while not (yield from self._reader.sees_any(self._markers)) and (
            yield from self._reader.read("<", sink)
        ):
            yield from self._reader.read_run(characters, sink)


class Gemma4Format(ToolFormat):
    markers = (_OPENER, _CLOSER, GEMMA_QUOTE)
    parser_class = _Gemma4Parser
    end_of_turn = ("<|tool_response>",)

    def matches_template(self, template: str) -> bool:
        return _OPENER in template and GEMMA_QUOTE in template

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return "".join(
            f"{_OPENER}call:{each.name}{_written(arguments_object(each))}{_CLOSER}" for each in calls
        )

    def arguments_constraint(
        self, tool: Tool, schema: dict[str, Any], rule: str, added_tokens: AddedTokens
    ) -> Constraint:
        syntax = ArgumentSyntax(None, {tag: added_tokens[tag] for tag in self.markers if tag in added_tokens})
        return non_json_arguments_constraint(schema, tool.parameters_param, syntax, strict=tool.strict)

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        named = " | ".join(f"{quoted(name)} {rule}" for name, rule in tools.items())
        calls = call_list("call", literal(_OPENER, added_tokens), parallel)
        return f'call: "call:" ({named}) {literal(_CLOSER, added_tokens)}\ncalls: {calls}\n'


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    return encode_exactly(value).decode()
