"""Mistral's two tool call formats.

Older models write one JSON array: `[TOOL_CALLS][{"name": "f", "arguments": {}}, {...}]`. Newer ones write
`[TOOL_CALLS]f[ARGS]{}` for each call, and some of them put `[CALL_ID]` and an id after the name.
"""

import re
from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import SPACE, Parse
from ..parsers.tool_calls import ToolCallParser
from ..structured_output.lark import AddedTokens, literal, quoted
from .base import (
    ArgumentRules,
    ToolFormat,
    call_list,
    json_arguments,
    json_call_rule,
    random_id,
)

_OPENER, _ARGUMENTS, _CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's chat templates refuse any other id


class _MistralParser(ToolCallParser):
    def _read_calls(self) -> Parse[None]:
        yield from self._hold_space()
        if (yield from self._reader.sees(_OPENER)):  # its `[` does not begin an array
            return
        if not (yield from self._hold("[")):
            yield from self._read_named_call()
        elif (yield from self._read_json_calls(",")):
            yield from self._skip("]")

    def _read_named_call(self) -> Parse[None]:
        name = yield from self._hold_name()
        if (yield from self._hold(_CALL_ID)):
            yield from self._hold_name()  # the reply gets a new id, so the model's is not kept
        yield from self._hold(_ARGUMENTS)
        if (yield from self._read_call(name, _OPENER)):
            yield from self._reader.read_run(SPACE)


class MistralFormat(ToolFormat):
    markers = (_OPENER, _ARGUMENTS, _CALL_ID)
    parser_class = _MistralParser

    def matches_template(self, template: str) -> bool:
        return _OPENER in template

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{_OPENER}{call.name}{_ARGUMENTS}{json_arguments(call)}" for call in calls)

    def new_call_id(self, name: str, position: int) -> str:
        return random_id(9)

    def prompt_call_id(self, given: str | None, name: str, position: int) -> str:
        return given if given and _ID.fullmatch(given) else f"{position:09d}"

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        opener, arguments, call_id = (literal(marker, added_tokens) for marker in self.markers)
        lacks_call_id = _ARGUMENTS in added_tokens and _CALL_ID not in added_tokens
        call_id = "" if lacks_call_id else f"({call_id} /{_ID.pattern}/)?"
        named = " | ".join(f"{quoted(name)} {call_id} {arguments} {rule}" for name, rule in tools.items())
        calls = call_list("named", opener, parallel)
        if _ARGUMENTS not in added_tokens:  # only the newer models have this token
            calls += ' | " "? "[" ' + call_list("call", '"," " "?', parallel) + ' "]"'
        return f"{json_call_rule(tools)}named: {named}\ncalls: {calls}\n"
