"""The Hermes tool call format, which Qwen2.5 and Qwen3 also use.

Each call is a JSON object between two tags: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`.
"""

from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..parsers.tool_calls import ToolCallParser
from ..structured_output.lark import AddedTokens, literal
from .base import ArgumentRules, ToolFormat, call_list, json_call, json_call_rule

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"


class _HermesParser(ToolCallParser):
    def _read_calls(self) -> Parse[None]:
        if (yield from self._read_json_call()):
            yield from self._skip(_CLOSER)


class HermesFormat(ToolFormat):
    markers = (_OPENER, _CLOSER)
    parser_class = _HermesParser

    def matches_template(self, template: str) -> bool:
        # Qwen3-Coder and GLM put XML between the same tags.
        return _OPENER in template and "<function=" not in template and "<arg_key>" not in template

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{_OPENER}\n{json_call(call)}\n{_CLOSER}" for call in calls)

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        tagged = f'"\\n"? call "\\n"? {literal(_CLOSER, added_tokens)}'
        calls = call_list("tagged", f'"\\n"? {literal(_OPENER, added_tokens)}', parallel)
        return f"{json_call_rule(tools)}tagged: {tagged}\ncalls: {calls}\n"
