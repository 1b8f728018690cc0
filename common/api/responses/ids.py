"""Makes the ids of responses and of their items.

A response's id is the only thing that protects it from other clients, so it is random, and no field of a
request can choose it. An item's id contains the random part, so that an `item_reference` needs no index.
"""

import re
import secrets

_RANDOM_BYTES = 24
_ITEM_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{2 * _RANDOM_BYTES}}})[0-9a-f]+")


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_RANDOM_BYTES)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns the id of the item at `index` in a response's output."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:02x}"


def response_id_of(item: str) -> str | None:
    """Returns the id of the response that made the item with this id, or None for an id of another form."""
    match = _ITEM_ID.fullmatch(item)
    return match and f"resp_{match[1]}"
