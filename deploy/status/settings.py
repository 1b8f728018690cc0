"""The settings of `twostroke status`."""

from dataclasses import dataclass

from ...common.config.base import Settings, setting
from ...common.config.server import API_KEY_VARIABLE


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    url: str = setting("The router", "http://127.0.0.1:8000")
    api_key: str | None = setting("The router's API key", None, secret_in=API_KEY_VARIABLE)
    ssl_ca_certs: str | None = setting(
        "PEM certificates to trust at an https URL (default: the system's)", None
    )
    json: bool = setting("Print the router's `/status.json` in place of tables", False)
