"""Renders a `Conversation` with the model's chat template. `turn.py` calls it."""

import json
from collections.abc import Sequence
from typing import Any

from ..backend import ServedModel
from ..errors import ApiError
from ..http.json_decoding import MAX_NESTING, encode_exactly, is_too_deep
from ..tool_formats.base import ToolFormat
from .messages import Conversation, Message, Tool, ToolCall


def template_source(model: ServedModel) -> str:
    """Returns the source of the model's chat template, from which its formats are detected."""
    return model.options.chat_template or model.tokenizer.template_text


def render_conversation(
    conversation: Conversation, model: ServedModel, tools: Sequence[Tool], tool_format: ToolFormat | None
) -> str:
    """Returns the prompt's text. The model is shown `tools`, and writes its calls in `tool_format`."""
    return model.tokenizer.render_chat(
        list(map(_template_message, conversation.messages)),
        template=model.options.chat_template,
        tools=json.loads(encode_exactly(list(map(_template_tool, tools)))) or None,
        continue_final_message=conversation.continues,
        add_generation_prompt=conversation.add_generation_prompt,
        variables=_template_variables(conversation, model),
    )


def _template_tool(tool: Tool) -> dict[str, Any]:
    """`strict` is shown only if it is true, because the APIs differ in whether they spell out false."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_none(function | {"strict": tool.strict or None})}


def _template_message(message: Message) -> dict[str, Any]:
    return _without_none(
        {
            "role": message.role,
            "content": message.text,
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": [_template_call(call, message.param) for call in message.calls] or None,
            "tool_call_id": message.call_id,
        }
    )


def _template_call(call: ToolCall, path: str) -> dict[str, Any]:
    arguments = _arguments(call.arguments)
    if isinstance(arguments, dict) and is_too_deep(arguments):
        param = f"{path}.tool_calls"
        raise ApiError(
            400, f"`{param}` has arguments nested deeper than the limit of {MAX_NESTING} levels", param
        )
    function = {"name": call.name, "arguments": arguments}
    return _without_none({"type": "function", "function": function, "id": call.id})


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


def _template_variables(conversation: Conversation, model: ServedModel) -> dict[str, Any]:
    """Returns the extra variables for the chat template. Raises a 400 for a reserved name."""
    variables = conversation.template_variables
    if reserved := min(variables.keys() & model.tokenizer.reserved_variables, default=None):
        param = f"chat_template_kwargs.{reserved}"
        raise ApiError(400, f"`{param}` is not supported: the chat template reserves that name", param)
    options = {"reasoning_effort": conversation.reasoning_effort, "enable_thinking": conversation.thinking}
    return {**_without_none(options), **variables}


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
