"""How a worker wants its model's text handled. It tells its routers, so that they answer as it would."""

from dataclasses import dataclass

from msgspec import Struct

from .setting import Settings


@dataclass(frozen=True, kw_only=True)
class ApiSettings(Settings):
    pass


class ApiOptions(Struct, frozen=True):
    """With the contents of the files that the settings name."""


def read_api_options(settings: ApiSettings, model_path: str) -> ApiOptions:
    return ApiOptions()
