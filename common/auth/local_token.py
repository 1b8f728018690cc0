"""A secret file by which a worker or command proves to a router on loopback that it runs as the same user.

The API key alone must not register a worker or resize a pool, because every client has it. The token lets
`--pdlb-url` and `scale` do so on a machine where no admin key is set.
"""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from ..errors import SetupError
from ..net.address import is_loopback
from .signed_http import Headers

_HEADER = "Twostroke-Local-Token"


def local_token_headers(router_host: str) -> dict[str, str]:
    """Returns the token's header for a router on loopback, and no header for any other.

    The first call creates the token's file.
    """
    if not is_loopback(router_host):
        return {}
    try:
        path = _token_path()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # The file has mode 0600, and is linked only when complete, since workers may start together.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
                file.write(secrets.token_hex(32))
                file.flush()
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, path)
        return {_HEADER: path.read_text().strip()}
    except (OSError, RuntimeError) as error:
        raise SetupError(f"cannot use the local token ({error}); set --admin-api-key instead") from None


def has_local_token(headers: Headers) -> bool:
    """Returns whether a request carries this user's token."""
    if not (given := headers.get(_HEADER)):
        return False
    try:
        return hmac.compare_digest(given.encode(errors="replace"), _token_path().read_bytes().strip())
    except (OSError, RuntimeError):
        return False


def _token_path() -> Path:
    """Returns the token file's path. Raises `RuntimeError` for a user without a home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twostroke" / "local-token"
