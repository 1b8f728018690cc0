"""The base classes of the formats that put all the calls of a reply into one section, with JSON arguments.

DeepSeek V3, DeepSeek V3.1 and Kimi K2 share this layout, and differ in their markers and in a call's head:

    SECTION_BEGIN  CALL_BEGIN head {arguments} CALL_END  CALL_BEGIN ... CALL_END  SECTION_END
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ..conversation.messages import ToolCall
from ..parsers.text_reader import Parse
from ..parsers.tool_calls import ToolCallParser
from ..structured_output.lark import AddedTokens, literal
from .base import ArgumentRules, ToolFormat, call_list, json_arguments


class CallSectionParser(ToolCallParser):
    """Reads a section. A call that cannot be parsed becomes text, and the calls after it still count."""

    def _read_calls(self) -> Parse[None]:
        _, section_end, call_begin, call_end, _ = self._markers
        num_calls_before = self.num_calls
        while (yield from self._hold(call_begin)):
            if (yield from self._read_head_and_arguments()):
                yield from self._skip(call_end)
            else:
                self._release_held()
                yield from self._reader.read_until_any(self._markers[:4], self._emit_content)
                yield from self._reader.read(call_end, self._emit_content)
        if self.num_calls > num_calls_before:
            yield from self._skip(section_end)

    @abstractmethod
    def _read_head_and_arguments(self) -> Parse[bool]:
        """Reads what stands between a call's two markers. Returns whether it emitted a call."""


class CallSectionFormat(ToolFormat):
    """Its five `markers` begin and end the section, begin and end a call, and divide a call's head."""

    after_arguments: ClassVar[str] = ""
    between_calls: ClassVar[str] = ""

    @abstractmethod
    def _head(self, call: ToolCall) -> str:
        """Writes what stands between the start of a call and its arguments."""

    def _head_expression(self, name: str, added_tokens: AddedTokens) -> str:
        """Returns the Lark expression for the head of any call of this tool."""
        return literal(self._head(ToolCall(name, {})), added_tokens)

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        section_begin, section_end, call_begin, call_end, _ = self.markers
        written = (
            f"{call_begin}{self._head(call)}{json_arguments(call)}{self.after_arguments}{call_end}"
            for call in calls
        )
        return f"{section_begin}{self.between_calls.join(written)}{section_end}"

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        _, section_end, call_begin, call_end, _ = self.markers
        # A vocabulary may have thousands of added tokens, and `literal` searches each head for all of them.
        tokens = {marker: added_tokens[marker] for marker in self.markers if marker in added_tokens}
        bodies = " | ".join(f"{self._head_expression(name, tokens)} {rule}" for name, rule in tools.items())
        end = literal(self.after_arguments + call_end, tokens)
        calls = call_list("call", literal(self.between_calls, tokens), parallel)
        call = f"{literal(call_begin, tokens)} ({bodies}) {end}"
        return f"call: {call}\ncalls: {calls} {literal(section_end, tokens)}\n"
