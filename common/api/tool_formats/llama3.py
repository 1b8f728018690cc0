"""The tool call format of Llama 3.1 and later.

Calls are JSON objects with semicolons between them: `<|python_tag|>{"name": "f", "parameters": {}}; {...}`.
At the start of an answer, the model may leave the tag out.
"""

from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..parsers.tool_calls import ToolCallParser
from ..structured_output.lark import AddedTokens, text_through
from .base import ArgumentRules, ToolFormat, call_list, json_call, json_call_rule

_OPENER = "<|python_tag|>"
_TEXT_WITHOUT_LEADING_BRACE = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


class _Llama3Parser(ToolCallParser):
    def _read_answer(self) -> Parse[None]:
        yield from self._read_calls()
        self._release_held()
        yield from super()._read_answer()

    def _read_calls(self) -> Parse[None]:
        yield from self._read_json_calls(";")


class Llama3Format(ToolFormat):
    markers = (_OPENER,)
    parser_class = _Llama3Parser
    end_of_turn = ("<|eom_id|>",)

    def matches_template(self, template: str) -> bool:
        is_llama = _OPENER in template or ("<|start_header_id|>" in template and '"parameters"' in template)
        return is_llama and "<tool_call>" not in template  # some fine-tunes of Llama use such tags instead

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(json_call(call, "parameters") for call in calls)

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        calls = call_list("call", '";" " "?', parallel)
        return f"{json_call_rule(tools, 'parameters')}calls: {calls}\n"

    def forced_calls(self, added_tokens: AddedTokens) -> str:
        return f"{self.opened_calls(added_tokens)} | calls"

    def optional_calls(self, added_tokens: AddedTokens) -> tuple[str, str]:
        """An answer that begins with `{` must be a call, because llguidance's lexer cannot try both."""
        text = _TEXT_WITHOUT_LEADING_BRACE
        return f"{text} | preamble calls | calls", text_through("preamble", _OPENER, added_tokens, text)
