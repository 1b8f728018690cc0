"""Formats one page of a stored response's input items, for `GET /v1/responses/{id}/input_items`.

A client may leave out an item's id, type and status, and may give its content as a string. A listed item has
all those fields, and its content is a list of parts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ...errors import ApiError
from ...http.json_encoding import to_json

DEFAULT_PAGE_ITEMS = 20
MAX_PAGE_ITEMS = 100
_TEXT_PART_TYPES = ("text", "input_text", "output_text")


def list_items(response_id: str, stored: Sequence[bytes], query: Mapping[str, str]) -> bytes:
    """Returns the page that the query's `order`, `after` and `limit` select."""
    order, limit = query.get("order", "desc"), query.get("limit", str(DEFAULT_PAGE_ITEMS))
    if order not in ("asc", "desc"):
        raise ApiError(400, '`order` must be "asc" or "desc"', "order")
    if not (limit.isascii() and limit.isdigit() and len(limit) <= 3 and 1 <= int(limit) <= MAX_PAGE_ITEMS):
        raise ApiError(400, f"`limit` must be from 1 to {MAX_PAGE_ITEMS}", "limit")

    items: dict[str, dict[str, Any]] = {}
    for index, data in enumerate(stored):
        item = msgspec.json.decode(data)
        # A repeated id would send a client's paging in a circle, so such an item gets a new id too.
        has_own_id = isinstance(item.get("id"), str) and item["id"] and item["id"] not in items
        items[item["id"] if has_own_id else f"item_{response_id.removeprefix('resp_')}-{index}"] = item
    ids = list(items if order == "asc" else reversed(items))
    if (after := query.get("after")) is not None:
        if after not in items:
            raise ApiError(
                400, f"`after` is {after[:128]!r}, which is not an input item of the response", "after"
            )
        ids = ids[ids.index(after) + 1 :]
    page = ids[: int(limit)]
    return to_json(
        {
            "object": "list",
            "data": [_complete_item(items[item_id]) | {"id": item_id} for item_id in page],
            "first_id": page[0] if page else "",
            "last_id": page[-1] if page else "",
            "has_more": len(ids) > len(page),
        }
    )


def _complete_item(given: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored item with the fields that a client may leave out, but that a listed item must have."""
    item: dict[str, Any] = {"type": "message", "status": "completed"}
    item |= {name: value for name, value in given.items() if value is not None}
    if item["type"] == "message":
        content = item.get("content", "")
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        item["content"] = [_complete_part(part, item.get("role") == "assistant") for part in parts]
    elif item["type"] == "function_call_output" and isinstance(item.get("output"), list):
        item["output"] = [_complete_part(part, is_from_assistant=False) for part in item["output"]]
    elif item["type"] == "reasoning":
        item.setdefault("summary", [])
    return item


def _complete_part(part: Any, is_from_assistant: bool) -> Any:
    if not (isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES):
        return part
    if is_from_assistant:
        return {"type": "output_text", "text": part.get("text"), "annotations": []}
    return {"type": "input_text", "text": part.get("text")}
