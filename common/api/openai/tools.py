"""A chat's tools, and the ways in which this model marks calls and reasoning."""

import json
from typing import Any, Literal

from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.exact_json import encode_exactly
from ..parsers.reasoning import REASONING_FORMATS, ReasoningFormat, detect_reasoning_format
from ..parsers.tool_formats import HERMES, TOOL_FORMATS, ToolFormat, detect_tool_format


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
    return HERMES  # a grammar forces the call, so any format does


def reasoning_format_of(model: ServedModel) -> ReasoningFormat | None:
    name = model.options.reasoning_parser
    return REASONING_FORMATS.get(detect_reasoning_format(_template(model)) or "" if name == "auto" else name)


def _template(model: ServedModel) -> str:
    return model.options.chat_template or model.tokenizer.template_text
