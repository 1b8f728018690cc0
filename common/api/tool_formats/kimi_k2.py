"""The tool call format of Kimi K2.

A section (`call_section.py`) holds the calls, and each call names its tool through its id:
`<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>`. The number counts the calls
of the whole conversation. The model calls tools unreliably if earlier calls have ids of another form.
"""

import re
from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..structured_output.lark import AddedTokens, literal, quoted
from .call_section import CallSectionFormat, CallSectionParser

_SECTION_BEGIN, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL_BEGIN, _CALL_END, _ARGUMENTS = (
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
)
_NUMBER = "[0-9]{1,9}"
_ID = re.compile(rf"(?:functions\.)?(.+):({_NUMBER})")


class _KimiK2Parser(CallSectionParser):
    def _read_head_and_arguments(self) -> Parse[bool]:
        written = yield from self._hold_name()
        yield from self._hold(_ARGUMENTS)
        # The model's own number is not kept, because it may repeat that of an earlier call.
        name = match[1] if (match := _ID.fullmatch(written)) else written.removeprefix("functions.")
        return (yield from self._read_call(name, _CALL_END))


class KimiK2Format(CallSectionFormat):
    markers = (_SECTION_BEGIN, _SECTION_END, _CALL_BEGIN, _CALL_END, _ARGUMENTS)
    parser_class = _KimiK2Parser

    def matches_template(self, template: str) -> bool:
        return _SECTION_BEGIN in template

    def new_call_id(self, name: str, position: int) -> str:
        return f"functions.{name}:{position}"

    def prompt_call_id(self, given: str | None, name: str, position: int) -> str:
        return self.new_call_id(name, position)

    def next_call_position(self, earlier: Sequence[ToolCall]) -> int:
        """A client may have dropped its oldest messages, so the remaining ids can exceed their count."""
        ids = (_ID.fullmatch(call.id) for call in earlier if call.id)
        return max([len(earlier), *(int(match[2]) + 1 for match in ids if match)])

    def _head(self, call: ToolCall) -> str:
        return f"{call.id or self.new_call_id(call.name, 0)}{_ARGUMENTS}"

    def _head_expression(self, name: str, added_tokens: AddedTokens) -> str:
        return f"{quoted(f'functions.{name}:')} /{_NUMBER}/ {literal(_ARGUMENTS, added_tokens)}"
