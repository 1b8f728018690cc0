"""Makes sure that the model sees the whole definition of every tool.

`render.py` calls `present_tools`. Most templates print a tool as JSON, and need no help. Those of gpt-oss and
Gemma 4 translate its schema into a notation that lacks most keywords, and fail on some schemas. Such a tool
gets its JSON Schema appended to its description. Tools that a template does not show at all are described in
the system prompt.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..conversation.messages import Tool, ToolCall
from ..http.json_decoding import encode_exactly
from .probe import FIRST_SENTINEL, ChatTemplate, Json

_MAX_CACHED_TOOLS = 4096
_SENTINEL = re.compile(rf"{str(FIRST_SENTINEL)[:5]}\d{{7}}")
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")
# A template that shows this tool whole prints schemas as they are, so a request's tools need no check.
_DEMANDING_TOOL = {
    "name": "f",
    "parameters": {
        "$defs": {"d": {"enum": [1]}},
        "properties": {
            "a": False,
            "b": {"type": ["string", "null"], "name": "b", "anyOf": [{"$ref": "#/$defs/d"}]},
        },
    },
}


class PresentedTools(NamedTuple):
    """The `tools` variable for the template, and the text to append to the system prompt."""

    definitions: list[Json] | None
    instructions: str


def present_tools(tools: Sequence[Tool], template: ChatTemplate) -> PresentedTools:
    if not tools:
        return PresentedTools(None, "")
    functions: list[Json] = json.loads(encode_exactly(list(map(_function, tools))))
    if _first_shown_form(_DEMANDING_TOOL, template) == 0 == _first_shown_form({"name": "f"}, template):
        return PresentedTools(list(map(_definition, functions)), "")
    definitions, hidden = [], []
    for function in functions:
        index = _first_shown_form(function, template)
        if index == len(_FORMS):
            hidden.append(function)
        definitions.append(_definition(function if index == len(_FORMS) else _FORMS[index](function)))
    return PresentedTools(definitions, _instructions(hidden, template) if hidden else "")


def _function(tool: Tool) -> Json:
    """`strict` is shown only if it is true, because the APIs differ in whether they spell out false."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {
        key: value for key, value in (fields | {"strict": tool.strict or None}).items() if value is not None
    }


def _definition(function: Json) -> Json:
    return {"type": "function", "function": function}


def _instructions(functions: list[Json], template: ChatTemplate) -> str:
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = template.tool_format.format_calls([ToolCall("function_name", {"argument_name": "value"}, "0")])
    return (
        "# Tools\n\n"
        "You can call these functions. Each line defines one, with a JSON Schema for its arguments:\n"
        f"{listing}\n\n"
        "To call a function, write the call exactly in this form, and then wait for the result:\n"
        f"{example.strip()}"
    )


def _unchanged(function: Json) -> Json:
    return function


def _with_all_fields(function: Json) -> Json:
    return {
        "name": function["name"],
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    } | function


def _with_schema_in_description(function: Json) -> Json:
    function = _with_all_fields(function)
    note = (
        f"The full JSON Schema of the arguments is {json.dumps(function['parameters'], ensure_ascii=False)}"
    )
    return function | {"description": f"{function['description']} {note}".lstrip()}


def _with_plain_parameters(function: Json) -> Json:
    """Leaves the template only the arguments' names and simple types, for a schema on which it fails."""
    function = _with_schema_in_description(function)
    given, required = (function["parameters"].get(key) for key in ("properties", "required"))
    properties = {
        name: {"type": schema["type"]}
        if isinstance(schema, dict) and schema.get("type") in _PLAIN_TYPES
        else {}
        for name, schema in (given.items() if isinstance(given, dict) else ())
    }
    names = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    return function | {"parameters": {"type": "object", "properties": properties, "required": names}}


# The forms in which a template may get a function, from the least changed to the most.
_FORMS: tuple[Callable[[Json], Json], ...] = (
    _unchanged,
    _with_all_fields,
    _with_schema_in_description,
    _with_plain_parameters,
)


def _first_shown_form(function: Json, template: ChatTemplate) -> int:
    """Returns the index of the first of `_FORMS` that the template shows whole, or their number if none."""
    cache, digest = template.tool_findings, hashlib.sha256(json.dumps(function).encode()).digest()
    if (index := cache.get(digest)) is not None:
        return index
    writer = _SentinelWriter()
    marked = writer.mark_function(function)

    def is_shown(form: Callable[[Json], Json]) -> bool:
        found = _SENTINEL.findall(template.render_question({}, _definition(form(marked))))
        return writer.used <= set(found) and bool(template.render_question({}, _definition(form(function))))

    # A template that shows not even a name is spared the rendering of every tool.
    is_hopeless = len(function) > 1 and _first_shown_form({"name": "f"}, template) == len(_FORMS)
    shown = (index for index, form in enumerate(_FORMS) if not is_hopeless and is_shown(form))
    index = next(shown, len(_FORMS))
    if len(cache) >= _MAX_CACHED_TOOLS:
        cache.clear()
    cache[digest] = index
    return index


class _SentinelWriter:
    """Copies a function's definition, with a unique number in each value that the prompt must show.

    Templates spell simple types, `required` and a closed list of arguments in a notation of their own, so
    these get no number.
    """

    def __init__(self) -> None:
        self.used: set[str] = set()

    def mark_function(self, function: Json) -> Json:
        texts = {key: self._value(function[key]) for key in ("name", "description") if function.get(key)}
        schema = {"parameters": self._schema(function["parameters"])} if "parameters" in function else {}
        return function | texts | schema

    def _schema(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if schema is True else self._value(schema)
        properties = schema.get("properties")
        names = {name: self._value(name) for name in properties} if isinstance(properties, dict) else {}
        marked: Json = {}
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                marked[key] = {names[name]: self._schema(each) for name, each in value.items()}
            elif key == "required" and isinstance(value, list):
                marked[key] = [names.get(name) or self._value(name) for name in map(str, value)]
            elif key == "items":
                marked[key] = self._schema(value)
            elif (
                key == "$schema"
                or (key == "type" and value in _PLAIN_TYPES)
                or (key == "additionalProperties" and value is False)
            ):
                marked[key] = value
            else:
                marked[key] = self._value(value)
        return marked

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict) and value:
            return {key: self._value(each) for key, each in value.items()}
        if isinstance(value, list) and value:
            return list(map(self._value, value))
        number = FIRST_SENTINEL + 1000 + len(self.used)  # the sample question has the first numbers
        self.used.add(str(number))
        return f"{value}_{number}" if isinstance(value, str) else number
