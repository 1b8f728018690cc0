"""The tool call format of DeepSeek V3.1 and V3.2-Exp.

It has the markers of DeepSeek V3, and a shorter call:
`<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>`.
"""

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from .call_section import CallSectionFormat, CallSectionParser
from .deepseek_v3 import CALL_END, MARKERS, SEPARATOR, DeepSeekV3Format


class _DeepSeekV31Parser(CallSectionParser):
    def _read_head_and_arguments(self) -> Parse[bool]:
        name = yield from self._hold_name()
        yield from self._hold(SEPARATOR)
        return (yield from self._read_call(name, CALL_END))


class DeepSeekV31Format(CallSectionFormat):
    markers = MARKERS
    parser_class = _DeepSeekV31Parser

    def matches_template(self, template: str) -> bool:
        return SEPARATOR in template and not DeepSeekV3Format().matches_template(template)

    def _head(self, call: ToolCall) -> str:
        return f"{call.name}{SEPARATOR}"
