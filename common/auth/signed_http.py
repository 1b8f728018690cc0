"""Authenticates an HTTP request and its reply with the cluster key.

The client sends a fresh nonce, and HMACs of the nonce, the path and its body. The server signs the same nonce
and path with the reply's body, so a recorded reply cannot be replayed. A server with a key signs every reply,
so that a client without a key can report what it lacks.
"""

import secrets
from collections.abc import Mapping

from ..errors import SetupError
from .cluster_key import KEY_VARIABLE, ClusterKeys

_NONCE = "Twostroke-Nonce"
_SIGNATURES = "Twostroke-Signatures"

Headers = Mapping[str, str]


class Challenge:
    """The client's side of one signed call. Send `headers` with the request, and then `check` the reply."""

    def __init__(self, cluster_keys: ClusterKeys, path: str, body: bytes = b"") -> None:
        self._cluster_keys, self._path = cluster_keys, path.encode()
        nonce = secrets.token_hex(16)
        self._nonce = nonce.encode()
        self.headers = {_NONCE: nonce} | _signed(cluster_keys, b"request", self._path, self._nonce, body)

    def check(self, reply: Headers, body: bytes) -> None:
        """Raises `SetupError` unless the reply is signed with one of our keys, or neither side has one."""
        if reason := _mismatch(self._cluster_keys, reply, b"reply", self._path, self._nonce, body):
            raise SetupError(reason)


def refusal(cluster_keys: ClusterKeys, path: str, request: Headers, body: bytes = b"") -> str | None:
    """Returns why a request does not come from this cluster, or None if it does.

    A replayed request passes, so this check alone must not protect a secret.
    """
    return _mismatch(cluster_keys, request, b"request", path.encode(), _nonce_of(request), body)


def is_signed(request: Headers) -> bool:
    return _SIGNATURES in request


def reply_headers(cluster_keys: ClusterKeys, path: str, request: Headers, body: bytes) -> dict[str, str]:
    """Returns the headers that sign the server's reply to a request."""
    return _signed(cluster_keys, b"reply", path.encode(), _nonce_of(request), body)


def _nonce_of(request: Headers) -> bytes:
    return request.get(_NONCE, "").encode(errors="replace")


def _signed(cluster_keys: ClusterKeys, *parts: bytes) -> dict[str, str]:
    return {_SIGNATURES: ",".join(cluster_keys.sign(*parts))} if cluster_keys.keys else {}


def _mismatch(cluster_keys: ClusterKeys, headers: Headers, *parts: bytes) -> str | None:
    """Returns what is wrong with the peer's signatures, or None if they are valid or nobody has a key."""
    signatures = headers.get(_SIGNATURES)
    if not cluster_keys.keys:
        problem = signatures and "it has a cluster key, and this process has none"
    elif not signatures:
        problem = "it has no cluster key, and this process has one"
    elif cluster_keys.verify(signatures.split(",")[:2], *parts):
        problem = None
    else:
        problem = "its cluster key differs from this process's"
    return f"{problem}; give both the same {KEY_VARIABLE}" if problem else None
