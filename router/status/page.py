"""The status page. It holds no figures, so it needs no key; its script asks for `/status.json` with one."""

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
    # Even if a worker's words were ever taken for markup, they could run and fetch nothing.
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
}
