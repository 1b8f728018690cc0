"""Server-sent events. Those in the middle of a stream are most of the API's work, and come from templates."""

from typing import Any

import msgspec

DONE = b"data: [DONE]\n\n"
HOLE = msgspec.Raw(b"\0")  # JSON has no bare NUL, so nothing else in an event looks like this

to_json = msgspec.json.encode


def event(body: bytes) -> bytes:
    return b"data: %b\n\n" % body


def template(body: dict[str, Any]) -> bytes:
    """An event with a `%b` for each hole."""
    return event(to_json(body)).replace(b"%", b"%%").replace(b"\0", b"%b")
