"""The tool call format of Qwen3-Coder, and of Qwen3.5 and later.

    <tool_call>
    <function=f>
    <parameter=city>
    Paris
    </parameter>
    </function>
    </tool_call>

Qwen3-Coder often leaves out `<tool_call>` after some text, so `<function=` begins a call too.
"""

from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..structured_output.lark import AddedTokens, literal, text_through
from .base import ArgumentRules
from .non_json.syntax import XmlSyntax
from .non_json.xml_format import XmlFormat
from .non_json.xml_parser import XmlCallParser

_OPENER, _CLOSER, _FUNCTION = "<tool_call>", "</tool_call>", "<function="


class _Qwen3CoderParser(XmlCallParser):
    syntax = XmlSyntax(
        name_opener=_FUNCTION,
        name_closer=">",
        key_opener="<parameter=",
        key_closer=">",
        value_closer="</parameter>",
        call_closer="</function>",
        after_call=(_CLOSER, _OPENER, _FUNCTION),
        padding="\n",
        python_literals=True,
    )

    def _read_answer(self) -> Parse[None]:
        while (yield from self._reader.read_until_any((_OPENER, _FUNCTION), self._emit_content)):
            yield from self._hold(_OPENER)
            yield from self._read_calls()
            self._release_held()
        self._end_content()

    def _read_calls(self) -> Parse[None]:
        while (yield from self._read_xml_call()):
            if (yield from self._skip(_CLOSER)):
                return


class Qwen3CoderFormat(XmlFormat):
    markers = (_OPENER, _CLOSER)
    parser_class = _Qwen3CoderParser
    tags_that_may_be_tokens = ()

    def matches_template(self, template: str) -> bool:
        return _OPENER in template and _FUNCTION in template and "<parameter=" in template

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{_OPENER}\n{self._format_call(call)}\n{_CLOSER}" for call in calls)

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        opener, closer = (literal(marker, added_tokens) for marker in self.markers)
        more = f'("\\n"? {opener} "\\n"? call "\\n"? {closer})*' if parallel else ""
        rules = f'after_first_call: "\\n"? {closer} {more}\ncalls: "\\n"? call after_first_call\n'
        return self._call_rule(tools, added_tokens) + rules

    def optional_calls(self, added_tokens: AddedTokens) -> tuple[str, str]:
        """A call without its opener is constrained too, because the parser reads it as a call."""
        expression, rules = super().optional_calls(added_tokens)
        bare_call = "bare_preamble call_rest after_first_call?"
        return f"{expression} | {bare_call}", rules + text_through("bare_preamble", _FUNCTION, added_tokens)
