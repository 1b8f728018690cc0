"""Defines `JsonStyle`: vLLM's options that narrow the JSON which a schema allows.

`../vllm_fields.py` reads the options from a request, and `../grammar.py` applies them.
"""

from typing import Any, NamedTuple

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
# Conditions such as `not` and `if` are left out, because closing an object there would allow more values.
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


class JsonStyle(NamedTuple):
    """The options of one request. The default changes nothing."""

    whitespace_pattern: str | None = None  # a regex that any white space between tokens must also match
    closes_objects: bool = False  # see `with_closed_objects`


DEFAULT_STYLE = JsonStyle()


def with_closed_objects(schema: Any) -> Any:
    """Copies a schema, with `additionalProperties` false by default in each object that lists properties."""
    if isinstance(schema, list):
        return list(map(with_closed_objects, schema))
    if not isinstance(schema, dict):
        return schema
    copy = schema | {key: with_closed_objects(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in _SCHEMA_MAPS:
        if isinstance(schema.get(key), dict):
            copy[key] = {name: with_closed_objects(each) for name, each in schema[key].items()}
    if "properties" in schema or "patternProperties" in schema:
        copy.setdefault("additionalProperties", False)
    return copy
