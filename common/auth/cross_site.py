"""Detects cross-site requests, so that a web page cannot use a browser to call admin routes on loopback."""

from urllib.parse import urlsplit

from ..net.address import parse_ip
from .signed_http import Headers


def is_cross_site(headers: Headers, listen_host: str) -> bool:
    """Returns whether a browser sent the request, and not provably from one of this server's own pages.

    Other clients pass whatever their `Host` header is, so curl works through any proxy.
    """
    fetch_site = headers.get("Sec-Fetch-Site")
    if fetch_site not in (None, "same-origin", "none"):
        return True
    page = headers.get("Origin", headers.get("Referer"))
    if page is None and fetch_site is None:
        # Over plain HTTP, an <img> that hides its referrer is marked only by the browser's name.
        agent = headers.get("User-Agent", "")
        return agent.startswith("Mozilla/") and "PowerShell/" not in agent
    host = headers.get("Host", "")
    try:
        url = urlsplit(f"http://{host}" if page is None else page)
    except ValueError:
        return True
    if fetch_site is None and url.netloc not in (host, headers.get("X-Forwarded-Host")):
        return True
    # With DNS rebinding, another site's name resolves to this server, and its page counts as same-origin.
    # That site cannot do so over HTTPS, since this server has no certificate for the name.
    is_ip = parse_ip(url.hostname or "") is not None
    return not (url.scheme == "https" or url.hostname in ("localhost", listen_host) or is_ip)
