"""Describes a route's body for OpenAPI. Routes read their bodies themselves, so FastAPI cannot."""

from typing import Any

import msgspec

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": "integer"},
            },
        }
    },
}


def takes(schema: type, example: object, *, streams: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    (root,), definitions = msgspec.json.schema_components([schema], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inlined, node))
        if not isinstance(node, dict):
            return node
        node = definitions[node["$ref"]] if "$ref" in node else node
        return {name: inlined(value) for name, value in node.items()}

    def error(description: str) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": _ERROR}}}

    body = {"required": True, "content": {"application/json": {"schema": inlined(root), "example": example}}}
    responses = {"4XX": error("The request is refused"), "5XX": error("It cannot be served now")}
    if streams:
        responses["200"] = {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
    return {"requestBody": body, "responses": responses}
