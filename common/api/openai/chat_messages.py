"""The schemas of a chat's messages and tools, and their conversion to the form that chat templates expect.

It also finds the formats in which a model writes tool calls and reasoning. `chat.py` is its only caller.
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

    without_effect: ClassVar[frozenset[str]] = frozenset({"parsed_arguments"})  # the `openai` client adds it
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
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"annotations": []}


def template_message(message: Message, path: str) -> dict[str, Any]:
    """Converts a message to the dict that a chat template takes. `path` locates it, for errors."""
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"`{path}.content` is required", f"{path}.content")
    fields = {
        "role": "system" if message.role == "developer" else message.role,  # templates know only `system`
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
    """Parses a call's arguments, since templates expect an object. Text that is no JSON object stays text."""
    if isinstance(given, dict):
        return given
    try:
        value = json.loads(given or "{}")
        json.dumps(value, ensure_ascii=False).encode()  # fails if an escape was a lone surrogate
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
    """Returns the tools that the model may call, in the form that chat templates take."""
    if isinstance(choice, NamedChoice):
        tools = [tool for tool in tools if tool.function.name == choice.function.name]
    return [] if choice == "none" else json.loads(encode_exactly(tools))


def tool_format_of(model: ServedModel, choice: ToolChoice) -> ToolFormat:
    """Returns the format of the model's tool calls, from `--tool-call-parser` or from its chat template."""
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
    return DEFAULT_TOOL_FORMAT  # a grammar forces the call, so any format works


def reasoning_format_of(model: ServedModel) -> ReasoningFormat | None:
    """Returns the model's reasoning format, from `--reasoning-parser` or from its chat template."""
    name = model.options.reasoning_parser
    return REASONING_FORMATS.get(detect_reasoning_format(_template(model)) or "" if name == "auto" else name)


def _template(model: ServedModel) -> str:
    return model.options.chat_template or model.tokenizer.template_text
