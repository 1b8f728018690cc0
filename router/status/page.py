"""Assembles the status page from the files in `static/`.

The page holds no data, so it is served without a key. Its script fetches `/status.json` with the user's key.
"""

import base64
import hashlib
from importlib.resources import files


def _source(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _source("status.css"), _source("status.js")

PAGE = _source("status.html").replace("/*style*/", _STYLE).replace("/*script*/", _SCRIPT).encode()
PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    # Even if text from a worker were ever treated as markup, it could neither run nor fetch anything.
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
}
