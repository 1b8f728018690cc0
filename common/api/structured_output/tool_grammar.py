"""The constraint that `tools`, `tool_choice` and `parallel_tool_calls` put on an answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import ApiError
from ..parsers.tool_formats import (
    HERMES,
    HERMES_CLOSER,
    LLAMA3,
    MISTRAL,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALL_ID,
    NAME_CHARACTER,
    ToolFormat,
)
from .grammar import Constraint, collect_parts, invalid, json_schema_constraint
from .lark import ANY_TEXT, AddedTokens, literal, quoted, text_through

MAX_TOOLS = 512
MAX_NAME_CHARS = 128
_NO_PARAMETERS = {"additionalProperties": False}
_TEXT_WITHOUT_LEADING_BRACE = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool = False


@dataclass(frozen=True)
class Named:
    """The `tool_choice` that asks for one call of this function."""

    name: str


def tool_constraint(
    tool_format: ToolFormat,
    tools: Sequence[Tool],
    choice: Literal["none", "auto", "required"] | Named,
    added_tokens: AddedTokens,
    *,
    parallel: bool = True,
    otherwise: Constraint | None = None,
) -> Constraint | None:
    """Checks the tools and the choice. None leaves the model free.

    `otherwise` is what the request asks of an answer that calls no tool.
    """
    _check(tools, choice)
    if choice == "none" or not tools:
        return otherwise
    if otherwise and choice != "auto":
        message = f"`{otherwise.field}` cannot apply, because `tool_choice` forces a call; give one of them"
        raise ApiError(400, message, otherwise.field)
    if choice == "auto" and parallel and not otherwise and not any(tool.strict for tool in tools):
        return None
    offered = {i: tool for i, tool in enumerate(tools) if isinstance(choice, str) or tool.name == choice.name}
    parts = collect_parts((_arguments(tool, i) for i, tool in offered.items()), "tools")
    rules = "".join(f"arguments_{i}: {part.expression}\n" for i, part in zip(offered, parts, strict=True))
    rules += _calls(tool_format, offered, added_tokens, parallel and isinstance(choice, str))
    opened = f"{literal(tool_format.opener, added_tokens)} calls"
    if choice != "auto":
        expression = f"{opened} | calls" if tool_format is LLAMA3 else opened
        return Constraint("tools", expression, rules, parts=parts)
    if otherwise:  # without Llama's tag, the lexer could not tell a call from a JSON answer
        expression = f"{opened} | {otherwise.expression}"
        parts += (*otherwise.parts, otherwise)
        return Constraint(otherwise.field, expression, rules + otherwise.rules, otherwise.nested, parts)
    text, bare = (_TEXT_WITHOUT_LEADING_BRACE, " | calls") if tool_format is LLAMA3 else (ANY_TEXT, "")
    rules += text_through("preamble", tool_format.opener, added_tokens, text)
    return Constraint("tools", f"{text} | preamble calls{bare}", rules, parts=parts)


def _check(tools: Sequence[Tool], choice: str | Named) -> None:
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"it has {len(tools)} tools, and the limit is {MAX_TOOLS}")
    names = set()
    for index, tool in enumerate(tools):
        field = f"tools[{index}].function.name"
        if not re.fullmatch(f"{NAME_CHARACTER}{{1,{MAX_NAME_CHARS}}}", tool.name):
            raise invalid(field, f"a name has 1 to {MAX_NAME_CHARS} letters, digits or `_-.:/`")
        if tool.name in names:
            raise invalid(field, f"an earlier tool is also named {tool.name!r}")
        names.add(tool.name)
    if isinstance(choice, Named) and choice.name not in names:
        raise invalid("tool_choice", f"no tool is named {choice.name!r}")
    if choice == "required" and not tools:
        raise invalid("tool_choice", '"required" needs at least one tool')


def _arguments(tool: Tool, index: int) -> Constraint:
    """Each schema stays a document of its own, so that its `$ref`s keep their meaning."""
    field = f"tools[{index}].function.parameters"
    schema = {"type": "object"} | (_NO_PARAMETERS if tool.parameters is None else tool.parameters)
    if schema["type"] != "object":
        raise invalid(field, 'its `type` must be "object"')
    return json_schema_constraint(schema, field, strict=tool.strict)


def _calls(tool_format: ToolFormat, tools: dict[int, Tool], added_tokens: AddedTokens, many: bool) -> str:
    """Defines `calls`, all that follows the first opener, laid out as the models' templates do it."""

    def series(item: str, separator: str) -> str:
        return f"{item} ({separator} {item})*" if many else item

    def marker(text: str) -> str:
        return literal(text, added_tokens)

    heads = {i: f'{{"name": "{tool.name}", "{tool_format.arguments_key}": ' for i, tool in tools.items()}
    objects = " | ".join(f'{quoted(head)} arguments_{i} "}}"' for i, head in heads.items())
    rules = f"call: {objects}\n"
    if tool_format is HERMES:
        rules += f'tagged: "\\n"? call "\\n"? {marker(HERMES_CLOSER)}\n'
        return rules + "calls: " + series("tagged", f'"\\n"? {marker(HERMES.opener)}') + "\n"
    if tool_format is LLAMA3:
        return rules + "calls: " + series("call", '";" " "?') + "\n"
    call_id = f"({marker(MISTRAL_CALL_ID)} /[A-Za-z0-9]{{9}}/)?" if MISTRAL_CALL_ID in added_tokens else ""
    named = " | ".join(
        f"{quoted(tool.name)} {call_id} {marker(MISTRAL_ARGUMENTS)} arguments_{i}"
        for i, tool in tools.items()
    )
    newer = f"named: {named}\ncalls: {series('named', marker(MISTRAL.opener))}"
    if MISTRAL_ARGUMENTS in added_tokens:  # only the newer models have this token
        return newer + "\n"
    return rules + newer + ' | " "? "[" ' + series("call", '"," " "?') + ' "]"\n'
