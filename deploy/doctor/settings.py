"""The settings of `twostroke doctor`."""

from dataclasses import dataclass

from ...common.config.base import ClientSettings, Group
from ...common.config.router import WorkerUrl
from ...common.config.server import API_KEY_VARIABLE
from ...common.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(ClientSettings):
    """The flags of `twostroke doctor`.

    With one prefill and one decode worker, `doctor` checks that pair. Otherwise it checks this host.
    """

    prefill: tuple[WorkerUrl, ...] = Group.DISAGGREGATION.setting(
        "The URL of the prefill worker to check, then optionally its bootstrap port", ()
    )
    decode: tuple[WorkerUrl, ...] = Group.DISAGGREGATION.setting("The URL of the decode worker to check", ())
    api_key: str | None = Group.SECURITY.setting(
        "The workers' API key, if they have no cluster key", None, secret_in=API_KEY_VARIABLE
    )
    tokens: int = Group.WORKLOAD.setting(
        "The length of the test prompt, capped at the workers' context length", 2048, low=1, high=2**20
    )
    timeout_s: float = Group.TIMEOUTS.setting("Seconds that one test hand-off may take", 120.0, low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (len(self.prefill), len(self.decode)) not in ((0, 0), (1, 1)):
            raise SetupError("give one --prefill and one --decode for a pair, or neither for this host")
