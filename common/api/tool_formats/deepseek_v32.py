"""The tool call format of DeepSeek V3.2, which DeepSeek calls DSML.

    <｜DSML｜function_calls>
    <｜DSML｜invoke name="f">
    <｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜function_calls>

With `string="false"` the value is JSON. Only `｜DSML｜` is a token, and the rest of each tag is plain text.
"""

from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..structured_output.lark import ANY_TEXT, AddedTokens, literal
from .base import ArgumentRules, call_list
from .non_json.syntax import XmlSyntax
from .non_json.xml_format import XmlFormat
from .non_json.xml_parser import XmlCallParser

_DSML = "｜DSML｜"
_OPENER, _CLOSER = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"
_INVOKE = f'<{_DSML}invoke name="'


class _DeepSeekV32Parser(XmlCallParser):
    syntax = XmlSyntax(
        name_opener=_INVOKE,
        name_closer='">',
        key_opener=f'<{_DSML}parameter name="',
        key_closer='"',
        string_opener=' string="true">',
        json_opener=' string="false">',
        value_closer=f"</{_DSML}parameter>",
        call_closer=f"</{_DSML}invoke>",
        after_call=(_INVOKE, _CLOSER),
    )

    def _read_calls(self) -> Parse[None]:
        """A call of an unknown tool becomes content, and the section's later calls are still read."""
        calls_before = self.num_calls
        yield from self._hold_space()
        while (yield from self._reader.sees(_INVOKE)):
            if not (yield from self._read_xml_call()):
                self._release_held()
                yield from self._reader.read_until_any((_INVOKE, _CLOSER), self._emit_content)
        if self.num_calls > calls_before:
            yield from self._skip(_CLOSER)


class DeepSeekV32Format(XmlFormat):
    markers = (_OPENER, _CLOSER, _DSML)
    parser_class = _DeepSeekV32Parser
    tags_that_may_be_tokens = (_DSML,)

    def matches_template(self, template: str) -> bool:
        return _DSML in template and "function_calls" in template

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        """DeepSeek's encoder leaves an empty line in a call that has no arguments."""
        written = (self._format_call(call) for call in calls)
        bodies = (text.replace("\n", "\n\n") if text.count("\n") == 1 else text for text in written)
        return "\n".join([_OPENER, *bodies, _CLOSER])

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        calls = call_list("call", '"\\n"?', parallel)
        closer = literal(_CLOSER, added_tokens)
        return f'{self._call_rule(tools, added_tokens)}calls: "\\n"? {calls} "\\n"? {closer}\n'

    def optional_calls(self, added_tokens: AddedTokens) -> tuple[str, str]:
        """Free text cannot hold a special token, so the opener needs a rule in which `｜DSML｜` is one."""
        expression, rules = super().optional_calls(added_tokens)
        if _DSML not in added_tokens:
            return expression, rules
        rest = literal(_OPENER.removeprefix("<"), added_tokens)
        return f"{expression} | TEXT_TO_TAG {rest} calls", f'{rules}TEXT_TO_TAG: {ANY_TEXT} "<"\n'
