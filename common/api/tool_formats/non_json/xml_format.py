"""The base class of the formats whose arguments are XML elements: Qwen3-Coder, GLM and DeepSeek V3.2.

It writes one call and builds the grammar for one call, from the format's `XmlSyntax`. A subclass adds the
tags around a list of calls.
"""

from typing import Any, ClassVar

import msgspec

from ...conversation.messages import Tool, ToolCall
from ...http.json_decoding import decode_exactly, encode_exactly
from ...structured_output.grammar import Constraint, non_json_arguments_constraint
from ...structured_output.lark import AddedTokens, literal, quoted
from ..base import ArgumentRules, ToolFormat
from .syntax import ArgumentSyntax
from .xml_parser import XmlCallParser


class XmlFormat(ToolFormat):
    """A format whose calls its parser's `syntax` describes."""

    parser_class: ClassVar[type[XmlCallParser]]
    tags_that_may_be_tokens: ClassVar[tuple[str, ...]]

    def arguments_constraint(
        self, tool: Tool, schema: dict[str, Any], rule: str, added_tokens: AddedTokens
    ) -> Constraint:
        tokens = {tag: added_tokens[tag] for tag in self.tags_that_may_be_tokens if tag in added_tokens}
        syntax = ArgumentSyntax(self.parser_class.syntax, tokens)
        return non_json_arguments_constraint(schema, tool.parameters_param, syntax, strict=tool.strict)

    def _call_rule(self, tools: ArgumentRules, added_tokens: AddedTokens) -> str:
        """Defines the rules `call`, and `call_rest` for the part of it that follows the name's opener."""
        syntax = self.parser_class.syntax
        opener, name_closer, closer = (
            literal(tag, added_tokens) for tag in (syntax.name_opener, syntax.name_closer, syntax.call_closer)
        )
        named = " | ".join(f"{quoted(name)} name_end {rule}" for name, rule in tools.items())
        rest = f'({named}) "\\n"? {closer}'
        return f'name_end: {name_closer} "\\n"?\ncall_rest: {rest}\ncall: {opener} call_rest\n'

    def _format_call(self, call: ToolCall, newline: str = "\n") -> str:
        """Writes one call, with `newline` after its name, after each key's tag and after each element."""
        syntax = self.parser_class.syntax
        lines = [f"{syntax.name_opener}{call.name}{syntax.name_closer}"]
        for key, value in arguments_object(call).items():
            opener = syntax.string_opener if isinstance(value, str) else syntax.json_opener
            text = (
                value
                if isinstance(value, str)
                else msgspec.json.format(encode_exactly(value).decode(), indent=0)
            )
            lines.append(
                f"{syntax.key_opener}{key}{syntax.key_closer}{newline if opener.startswith('<') else ''}"
                f"{opener}{syntax.padding}{text}{syntax.padding}{syntax.value_closer}"
            )
        return newline.join([*lines, syntax.call_closer])


def arguments_object(call: ToolCall) -> dict[str, Any]:
    """Returns a call's arguments as an object. Any other text is kept, under the key "arguments"."""
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        value = decode_exactly(call.arguments or "{}")
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": call.arguments}
