"""The settings of `twostroke status`."""

from dataclasses import dataclass

from ...common.config.base import ClientSettings, Group
from ...common.config.server import API_KEY_VARIABLE


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    url: str = Group.API.setting("The router's URL", "http://127.0.0.1:8000")
    api_key: str | None = Group.SECURITY.setting("The router's API key", None, secret_in=API_KEY_VARIABLE)
    json: bool = Group.OUTPUT.setting("Print the router's `/status.json` instead of tables", False)
