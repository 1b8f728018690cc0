"""Chooses the id that a response returns in `X-Request-Id`, and that the request's log line records.

`middleware.py` calls it on routers and workers, and `router/mini_lb/app.py` calls it under `--mini-lb`.
"""

import secrets
import string
from urllib.parse import quote_from_bytes

from ..errors import is_messages_path

REQUEST_ID_HEADER = "x-request-id"
MAX_REQUEST_ID_CHARS = 256

_KEPT_CHARACTERS = string.punctuation + " "  # besides ASCII letters and digits


def choose_request_id(sent: bytes) -> str:
    """Returns the value of the client's header, or a random id if that is empty.

    Bytes outside printable ASCII are percent-encoded and a long value is cut, so that the id is harmless in
    a header and in a log. The function leaves its own result unchanged, so a proxy and its workers agree.
    """
    text = quote_from_bytes(sent.strip()[:MAX_REQUEST_ID_CHARS], _KEPT_CHARACTERS)
    return text[:MAX_REQUEST_ID_CHARS].rstrip() or secrets.token_hex(16)


def request_id_headers(path: str, request_id: str) -> dict[str, str]:
    """Returns the response headers that carry the id. Anthropic's clients read it from `request-id`."""
    anthropic = {"request-id": request_id} if is_messages_path(path) else {}
    return {REQUEST_ID_HEADER: request_id} | anthropic
