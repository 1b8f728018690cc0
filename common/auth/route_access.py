"""Who may call which HTTP route. Pure, so that every kind of server asks the same question."""

import hmac

from ..api.errors import ApiError
from ..config.server import ServerSettings
from ..net.address import is_loopback
from . import signed_http
from .cluster_key import KEY_VARIABLE, Trust
from .cross_site import is_cross_site
from .local_token import has_local_token
from .signed_http import Headers

_OPEN_PATHS = frozenset(
    {"/health", "/health_generate", "/liveness", "/readiness", "/ready", "/metrics", "/status"}
)
_ADMIN_PATHS = frozenset({"/flush_cache", "/abort_request"})
_ROUTER_PATHS = frozenset({"/server_info", "/tokenizer"})  # which a signature with the cluster key opens too
_JOIN_PATHS = frozenset({"/register", "/workers"})


class Guard:
    """Each check raises a 401 or a 403 that says which key is wanted."""

    def __init__(self, settings: ServerSettings, trust: Trust) -> None:
        self._api_key, self._admin_key, self._trust = settings.api_key, settings.admin_api_key, trust
        # Where the server listens decides, and not who calls: a proxy on this host makes any caller local.
        self._host, self._is_on_loopback = settings.host, is_loopback(settings.host)
        self._users_are_admins = settings.allow_unauthenticated_admin

    def check(self, method: str, path: str, headers: Headers) -> None:
        """Lets a worker's joining pass, which its route puts to `check_join` with the body."""
        if not path.isprintable():  # a route's pattern may match before a final newline, and our sets do not
            raise ApiError(400, f"the path {path[:200]!r} has a character that is not printable")
        if path in _OPEN_PATHS or (method == "POST" and path in _JOIN_PATHS):
            return
        if path in _ADMIN_PATHS or (method != "GET" and path.startswith(("/workers", "/pools"))):
            self._check_admin(headers)
        elif not (path in _ROUTER_PATHS and self._is_signed(path, headers)):
            self._check_user(headers)

    def check_join(self, path: str, headers: Headers, body: bytes) -> None:
        if not self._trust.keys:
            self._check_admin(headers)
        elif not _bears(headers, self._admin_key) and not self._is_signed(path, headers, body):
            cause = "another cluster key" if signed_http.is_signed(headers) else "no cluster key"
            raise ApiError(
                403,
                f"the caller has {cause}; give a worker the router's {KEY_VARIABLE}, or start the router "
                "with --admin-api-key and send that key",
            )

    def _check_user(self, headers: Headers) -> None:
        if self._api_key and not (_bears(headers, self._api_key) or _bears(headers, self._admin_key)):
            raise ApiError(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`")

    def _check_admin(self, headers: Headers) -> None:
        if self._admin_key:
            if not _bears(headers, self._admin_key):
                status = 403 if _bears(headers, self._api_key) else 401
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
        return bool(self._trust.keys) and signed_http.refusal(self._trust, path, headers, body) is None


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _bears(headers: Headers, key: str | None) -> bool:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    if key is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
