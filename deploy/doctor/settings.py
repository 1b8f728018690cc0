"""The settings of `twostroke doctor`."""

from dataclasses import dataclass

from ...common.config.base import Settings, setting
from ...common.config.router import WorkerUrl
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    prefill: tuple[WorkerUrl, ...] = setting("A prefill worker's URL and, optionally, its bootstrap port", ())
    decode: tuple[WorkerUrl, ...] = setting("A decode worker's URL", ())
    api_key: str | None = setting(
        "The workers' API key, if they have no cluster key", None, secret_in=API_KEY_VARIABLE
    )
    ssl_ca_certs: str | None = setting(
        "PEM certificates to trust at an https URL (default: the system's)", None
    )
    tokens: int = setting("The length of the test prompt, cut to the workers' limit", 2048, low=1, high=2**20)
    timeout_s: float = setting("Seconds that one test prompt may take", 120.0, low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (len(self.prefill), len(self.decode)) not in ((0, 0), (1, 1)):
            raise SetupError(
                "give one --prefill and one --decode to check a pair, or neither to check this host"
            )
