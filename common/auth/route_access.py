"""Decides which key each HTTP route needs. It uses no web framework, so every server applies the same rules.

Health checks, metrics and the status page are open. Admin routes need the admin key, or without one a server
on loopback. Registering a worker needs the cluster key or an admin's rights. All other routes need the API
key, if one is set. A client sends it as a bearer token or, as Anthropic's clients do, in `x-api-key`.
"""

import hmac

from ..api.errors import ApiError
from ..config.server import ServerSettings
from ..net.address import is_loopback
from . import signed_http
from .cluster_key import KEY_VARIABLE, ClusterKeys
from .cross_site import is_cross_site
from .local_token import has_local_token
from .signed_http import Headers

_OPEN_PATHS = frozenset(
    {"/health", "/health_generate", "/liveness", "/readiness", "/ready", "/metrics", "/status"}
)
_ADMIN_PATHS = frozenset({"/flush_cache", "/abort_request"})
_ROUTER_PATHS = frozenset({"/server_info", "/tokenizer"})  # a cluster key signature also opens these
_JOIN_PATHS = frozenset({"/register", "/workers"})


class AccessPolicy:
    """Checks a request's credentials. A failed check raises a 401 or 403 that names the required key."""

    def __init__(self, settings: ServerSettings, cluster_keys: ClusterKeys) -> None:
        self._api_key, self._admin_key, self._cluster_keys = (
            settings.api_key,
            settings.admin_api_key,
            cluster_keys,
        )
        # The bind address counts and not the caller's, because a proxy on this host makes any caller local.
        self._host, self._is_on_loopback = settings.host, is_loopback(settings.host)
        self._users_are_admins = settings.allow_unauthenticated_admin

    def check(self, method: str, path: str, headers: Headers) -> None:
        """Checks a request before its body is read. A registration passes; its route calls `check_join`."""
        if not path.isprintable():  # a route's pattern may match before a final newline, and our sets do not
            raise ApiError(400, f"the path {path[:200]!r} has a character that is not printable")
        if path in _OPEN_PATHS or (method == "POST" and path in _JOIN_PATHS):
            return
        if path in _ADMIN_PATHS or (method != "GET" and path.startswith(("/workers", "/pools"))):
            self._check_admin(headers)
        elif not (path in _ROUTER_PATHS and self._is_signed(path, headers)):
            self._check_user(headers)

    def check_join(self, path: str, headers: Headers, body: bytes) -> None:
        """Checks a request that adds a worker. It needs the body, because the signature covers that."""
        if not self._cluster_keys.keys:
            self._check_admin(headers)
        elif not _has_bearer_key(headers, self._admin_key) and not self._is_signed(path, headers, body):
            cause = "another cluster key" if signed_http.is_signed(headers) else "no cluster key"
            raise ApiError(
                403,
                f"the caller has {cause}; give a worker the router's {KEY_VARIABLE}, or start the router "
                "with --admin-api-key and send that key",
            )

    def _check_user(self, headers: Headers) -> None:
        if self._api_key and not (_has_key(headers, self._api_key) or _has_key(headers, self._admin_key)):
            raise ApiError(
                401,
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            )

    def _check_admin(self, headers: Headers) -> None:
        if self._admin_key:
            if not _has_bearer_key(headers, self._admin_key):
                status = 403 if _has_key(headers, self._api_key) else 401
                raise ApiError(status, "this route needs the admin key, as `Authorization: Bearer KEY`")
        elif not (self._is_on_loopback or self._users_are_admins):
            raise ApiError(
                403, "this route is closed beyond loopback; start the server with --admin-api-key to use it"
            )
        elif self._api_key:
            self._check_user(headers)
            if not (self._users_are_admins or has_local_token(headers)):
                raise ApiError(
                    403,
                    "the API key does not open admin routes; start the server with --admin-api-key, and "
                    "send that key",
                )
        elif is_cross_site(headers, self._host):
            raise ApiError(
                403,
                "this route is closed to pages of other sites; to call it from a browser, start the server "
                "with --admin-api-key, and send that key",
            )

    def _is_signed(self, path: str, headers: Headers, body: bytes = b"") -> bool:
        return (
            bool(self._cluster_keys.keys)
            and signed_http.refusal(self._cluster_keys, path, headers, body) is None
        )


def bearer(key: str | None) -> dict[str, str]:
    """Returns the `Authorization` header for a key, or no header without one."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def _has_key(headers: Headers, key: str | None) -> bool:
    """Returns whether either header has the key. Some clients put a placeholder into the other one."""
    return _has_bearer_key(headers, key) or _is_key(headers.get("X-Api-Key", ""), key)


def _has_bearer_key(headers: Headers, key: str | None) -> bool:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and _is_key(given, key)


def _is_key(given: str, key: str | None) -> bool:
    if not key:  # a missing header must not match an empty key
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
