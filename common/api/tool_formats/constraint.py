"""Turns `tools`, `tool_choice` and `parallel_tool_calls` into a structured output constraint.

`conversation/turn.py` calls `tool_constraint`. This module checks the tools and decides what the answer may
hold, and the model's `ToolFormat` supplies the rules for each tool's arguments and for the calls around them.
"""

import re
from collections.abc import Sequence
from typing import Any

from ..conversation.messages import Tool, ToolChoice
from ..errors import ApiError
from ..parsers.tool_calls import TOOL_NAME_CHARACTER
from ..structured_output.grammar import Constraint, collect_parts, invalid
from ..structured_output.lark import ANY_TEXT, AddedTokens, quoted
from .base import ToolFormat

MAX_TOOLS = 512
MAX_NAME_CHARS = 128
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "additionalProperties": False}


def tool_constraint(
    tool_format: ToolFormat,
    tools: Sequence[Tool],
    choice: ToolChoice,
    added_tokens: AddedTokens,
    otherwise: Constraint | None = None,
) -> Constraint | None:
    """Returns the constraint on the answer, or None if there is none. The tools have passed `check_tools`.

    `otherwise` is the request's constraint, such as `response_format`, on an answer that calls no tool.
    With `tool_choice: "auto"`, calls are constrained only if the request needs that: it has a strict tool,
    forbids parallel calls, allows only some tools, or has `otherwise`.
    """
    if not (allowed := allowed_tools(tools, choice)):
        return otherwise
    if otherwise and choice.mode != "auto":
        message = f"`{otherwise.field}` cannot apply, because `tool_choice` forces a call; give one of them"
        raise ApiError(400, message, otherwise.field)
    if (
        choice.mode == "auto"
        and choice.parallel
        and not (len(allowed) < len(tools) or otherwise or any(tool.strict for tool in tools))
    ):
        return None
    offered = {f"arguments_{i}": tool for i, tool in enumerate(allowed)}
    arguments = (
        tool_format.arguments_constraint(tool, _arguments_schema(tool), rule, added_tokens)
        for rule, tool in offered.items()
    )
    parts = collect_parts(arguments, "tools")
    rules = "".join(f"{rule}: {p.expression}\n{p.rules}" for rule, p in zip(offered, parts, strict=True))
    argument_rules = {tool.name: rule for rule, tool in offered.items()}
    rules += tool_format.call_rules(argument_rules, added_tokens, choice.parallel and choice.mode != "named")
    if choice.mode != "auto":
        return Constraint("tools", tool_format.forced_calls(added_tokens), rules, parts=parts)
    if otherwise:
        expression = f"{tool_format.opened_calls(added_tokens)} | {otherwise.expression}"
        parts += (*otherwise.parts, otherwise)
        return Constraint(otherwise.field, expression, rules + otherwise.rules, otherwise.nested, parts)
    expression, text_rules = tool_format.optional_calls(added_tokens)
    return Constraint("tools", expression, rules + text_rules, parts=parts)


def no_calls_constraint(tool_format: ToolFormat) -> Constraint:
    """Returns the constraint for text that opens no call, for a model that sees tools but may call none."""
    rule = f"TEXT_WITHOUT_CALLS: {ANY_TEXT} & ~({ANY_TEXT} {quoted(tool_format.opener)} {ANY_TEXT})\n"
    return Constraint("tool_choice", "TEXT_WITHOUT_CALLS", rule)


def allowed_tools(tools: Sequence[Tool], choice: ToolChoice) -> list[Tool]:
    """Returns the tools that the model may call, which may be fewer than the prompt shows."""
    if choice.mode == "none":
        return []
    names = None if choice.names is None else set(choice.names)
    return [tool for tool in tools if names is None or tool.name in names]


def check_tools(tools: Sequence[Tool], choice: ToolChoice) -> None:
    """Raises a 400 for too many tools, for an invalid name, or for a choice that no tool can satisfy."""
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"it has {len(tools)} tools, and the limit is {MAX_TOOLS}")
    names = set()
    for tool in tools:
        field = tool.name_param
        if not re.fullmatch(f"{TOOL_NAME_CHARACTER}{{1,{MAX_NAME_CHARS}}}", tool.name):
            raise invalid(field, f"a name has 1 to {MAX_NAME_CHARS} letters, digits or `_-.:/`")
        if tool.name in names:
            raise invalid(field, f"an earlier tool is also named {tool.name!r}")
        names.add(tool.name)
    for name in choice.names or ():
        if name not in names:
            raise invalid("tool_choice", f"no tool is named {name!r}")
    if choice.mode == "required" and not allowed_tools(tools, choice):
        raise invalid("tool_choice", "it forces a call, so the model must be offered at least one tool")


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """Returns a tool's parameters as a schema document of their own, so that `$ref`s keep their meaning."""
    return _NO_PARAMETERS if tool.parameters is None else tool.parameters
