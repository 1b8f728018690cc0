"""The tool call format of DeepSeek V3, V3-0324 and R1, and of the models distilled from R1.

A section (`call_section.py`) holds the calls, and each call has its arguments in a Markdown code block:
`<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\\n```json\\n{}\\n```<｜tool▁call▁end｜>`.
"""

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from .call_section import CallSectionFormat, CallSectionParser

CALL_END, SEPARATOR = "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
MARKERS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", CALL_END, SEPARATOR)
_FENCE = "```"


class _DeepSeekV3Parser(CallSectionParser):
    def _read_head_and_arguments(self) -> Parse[bool]:
        if not ((yield from self._hold("function")) and (yield from self._hold(SEPARATOR))):
            return False
        name = yield from self._hold_name()
        if (yield from self._hold(_FENCE)):
            yield from self._hold("json")
        if not (yield from self._read_call(name, _FENCE, CALL_END)):
            return False
        yield from self._skip(_FENCE)
        return True


class DeepSeekV3Format(CallSectionFormat):
    markers = MARKERS
    parser_class = _DeepSeekV3Parser
    after_arguments = f"\n{_FENCE}"
    between_calls = "\n"

    def matches_template(self, template: str) -> bool:
        return SEPARATOR in template and f"{_FENCE}json" in template

    def _head(self, call: ToolCall) -> str:
        return f"function{SEPARATOR}{call.name}\n{_FENCE}json\n"
