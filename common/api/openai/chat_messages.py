"""A chat's messages, from OpenAI's shapes to those that chat templates expect.

A chat's tools, and the ways in which this model marks calls and reasoning.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.json_decoding import MAX_NESTING, encode_exactly, is_too_deep
from ..parsers.reasoning import REASONING_FORMATS, ReasoningFormat, detect_reasoning_format
from ..tool_formats.base import ToolFormat
from ..tool_formats.registry import DEFAULT_TOOL_FORMAT, TOOL_FORMATS, detect_tool_format

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class TextPart(Fields):
    type: Literal["text"]
    text: str

    without_effect: ClassVar[frozenset[str]] = frozenset({"cache_control"})


class CalledFunction(Fields):
    name: Name
    arguments: str | dict[str, Any] = "{}"

    without_effect: ClassVar[frozenset[str]] = frozenset({"parsed_arguments"})  # the `openai` client's
    holds_json: ClassVar[frozenset[str]] = frozenset({"arguments"})


class ToolCall(Fields):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] = "function"

    without_effect: ClassVar[frozenset[str]] = frozenset({"index"})


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    without_effect: ClassVar[frozenset[str]] = frozenset({"parsed"})
    only_as: ClassVar[Mapping[str, object]] = {"annotations": []}


def template_message(message: Message, path: str) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"`{path}.content` is required", f"{path}.content")
    fields = {
        "role": "system" if message.role == "developer" else message.role,  # templates know only the old name
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content or ()),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_template_call(call, path) for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _template_call(call: ToolCall, path: str) -> dict[str, Any]:
    arguments = _arguments(call.function.arguments)
    if isinstance(arguments, dict) and is_too_deep(arguments):
        param = f"{path}.tool_calls"
        raise ApiError(
            400, f"`{param}` has arguments nested deeper than the limit of {MAX_NESTING} levels", param
        )
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({} if call.id is None else {"id": call.id})


def _arguments(given: str | dict[str, Any]) -> object:
    """Templates write an object out as JSON. Other text, as from a call that was cut off, stays text."""
    if isinstance(given, dict):
        return given
    try:
        value = json.loads(given or "{}")
        json.dumps(value, ensure_ascii=False).encode()  # an escape may stand for a lone surrogate
    except (ValueError, RecursionError):
        return given
    return value if isinstance(value, dict) else given


class Function(Fields, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Fields, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Fields):
    name: str


class NamedChoice(Fields, kw_only=True):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedChoice


def offered_tools(tools: list[FunctionTool], choice: ToolChoice) -> list[dict[str, Any]]:
    """Those that the model may call, as templates take them."""
    if isinstance(choice, NamedChoice):
        tools = [tool for tool in tools if tool.function.name == choice.function.name]
    return [] if choice == "none" else json.loads(encode_exactly(tools))


def tool_format_of(model: ServedModel, choice: ToolChoice) -> ToolFormat:
    name: str | None = model.options.tool_call_parser
    if name == "auto":
        name = detect_tool_format(_template(model))
    if name in TOOL_FORMATS:
        return TOOL_FORMATS[name]
    if choice == "auto":
        raise ApiError(
            400,
            '`tools` is not supported with a `tool_choice` of "auto", because it is not known how this model '
            "writes calls; start the workers with --tool-call-parser",
            "tools",
        )
    return DEFAULT_TOOL_FORMAT  # a grammar forces the call, so any format does


def reasoning_format_of(model: ServedModel) -> ReasoningFormat | None:
    name = model.options.reasoning_parser
    return REASONING_FORMATS.get(detect_reasoning_format(_template(model)) or "" if name == "auto" else name)


def _template(model: ServedModel) -> str:
    return model.options.chat_template or model.tokenizer.template_text
