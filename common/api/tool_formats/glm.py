"""The tool call format of GLM-4.5 and later.

A call is `<tool_call>f<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>`. GLM-4.5 and 4.6 begin
a new line after the name and after each element, and GLM-4.7 and 5 do not. vLLM has one parser for both, so
its users give either name for either model. The parser and the grammar therefore allow both layouts.
"""

from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..structured_output.lark import AddedTokens, literal
from .base import ArgumentRules, call_list
from .non_json.syntax import XmlSyntax
from .non_json.xml_format import XmlFormat
from .non_json.xml_parser import XmlCallParser

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class _GlmParser(XmlCallParser):
    syntax = XmlSyntax(
        name_opener="",
        name_closer="",
        key_opener=_KEY,
        key_closer=_END_KEY,
        string_opener=_VALUE,
        json_opener=_VALUE,
        value_closer=_END_VALUE,
        call_closer=_CLOSER,
        after_call=(_OPENER,),
    )

    def _read_calls(self) -> Parse[None]:
        yield from self._read_xml_call()


class GlmFormat(XmlFormat):
    """`newline` is what the model's template writes between the tags of a call: a newline, or nothing."""

    markers = (_OPENER, _CLOSER, _KEY, _END_KEY, _VALUE, _END_VALUE)
    parser_class = _GlmParser
    tags_that_may_be_tokens = markers
    end_of_turn = ("<|observation|>",)

    def __init__(self, newline: str) -> None:
        self._newline = newline

    def matches_template(self, template: str) -> bool:
        is_one_line = _END_KEY + _VALUE in template
        return _OPENER in template and _KEY in template and is_one_line == (not self._newline)

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return self._newline.join(_OPENER + self._format_call(call, self._newline) for call in calls)

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        calls = call_list("call", f'"\\n"? {literal(_OPENER, added_tokens)}', parallel)
        return f"{self._call_rule(tools, added_tokens)}calls: {calls}\n"
