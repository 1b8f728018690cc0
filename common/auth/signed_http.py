"""Authenticates one HTTP exchange with the cluster key.

The client sends a fresh nonce and its HMACs of nonce, path and body. The server signs the same with its own
body, so a recorded reply is of no use. It always signs, so that a client without a key can tell what it
lacks.
"""

import secrets
from collections.abc import Mapping

from ..errors import SetupError
from .cluster_key import KEY_VARIABLE, Trust

_NONCE = "Twostroke-Nonce"
_SIGNATURES = "Twostroke-Signatures"

Headers = Mapping[str, str]


class Challenge:
    """The client's side. Send `headers` with one request, and then `check` the reply."""

    def __init__(self, trust: Trust, path: str, body: bytes = b"") -> None:
        self._trust, self._path = trust, path.encode()
        nonce = secrets.token_hex(16)
        self._nonce = nonce.encode()
        self.headers = {_NONCE: nonce} | _signed(trust, b"request", self._path, self._nonce, body)

    def check(self, reply: Headers, body: bytes) -> None:
        if reason := _mismatch(self._trust, reply, b"reply", self._path, self._nonce, body):
            raise SetupError(reason)


def refusal(trust: Trust, path: str, request: Headers, body: bytes = b"") -> str | None:
    """Why the client is not one of this cluster. A recorded request passes, so this guards no secret."""
    return _mismatch(trust, request, b"request", path.encode(), _nonce_of(request), body)


def is_signed(request: Headers) -> bool:
    return _SIGNATURES in request


def reply_headers(trust: Trust, path: str, request: Headers, body: bytes) -> dict[str, str]:
    return _signed(trust, b"reply", path.encode(), _nonce_of(request), body)


def _nonce_of(request: Headers) -> bytes:
    return request.get(_NONCE, "").encode(errors="replace")


def _signed(trust: Trust, *parts: bytes) -> dict[str, str]:
    return {_SIGNATURES: ",".join(trust.sign(*parts))} if trust.keys else {}


def _mismatch(trust: Trust, headers: Headers, *parts: bytes) -> str | None:
    signatures = headers.get(_SIGNATURES)
    if not trust.keys:
        problem = signatures and "it has a cluster key, and this process has none"
    elif not signatures:
        problem = "it has no cluster key, and this process has one"
    elif trust.verify(signatures.split(",")[:2], *parts):
        problem = None
    else:
        problem = "its cluster key differs from this process's"
    return f"{problem}; give both the same {KEY_VARIABLE}" if problem else None
