"""The settings of a router, including its discovery of workers on Kubernetes."""

import re
from dataclasses import dataclass, field
from typing import Literal

from ..errors import SetupError
from ..net.address import PortRange
from .base import Group, Settings, flag_of
from .server import ServerSettings
from .telemetry import SGLANG_PREFIX

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}=({_NAME})?", re.ASCII)
DEFAULT_LOCAL_PREFILL_TOKENS = 128
Policy = Literal["cache_aware", "power_of_two", "round_robin", "random"]


@dataclass(frozen=True, kw_only=True)
class DiscoverySettings(Settings):
    """Selects the Kubernetes pods that a router uses as workers."""

    service_discovery: bool = Group.DISCOVERY.setting(
        "Discover workers from the Kubernetes pods that match the selectors", False
    )
    prefill_selector: tuple[str, ...] = Group.DISCOVERY.setting("The labels that select prefill pods", ())
    decode_selector: tuple[str, ...] = Group.DISCOVERY.setting("The labels that select decode pods", ())
    selector: tuple[str, ...] = Group.DISCOVERY.setting(
        "Further labels that the pods of both roles must have", ()
    )
    service_discovery_namespace: str | None = Group.DISCOVERY.setting(
        "The namespace to watch (default: all namespaces)", None
    )
    service_discovery_port: int = Group.DISCOVERY.setting(
        "The HTTP port of the worker pods", 80, low=1, high=65535
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.service_discovery:
            if names := self.non_default_names():
                raise SetupError(f"{flag_of(names[0])} needs --service-discovery")
            return
        if (namespace := self.service_discovery_namespace) and not re.fullmatch(_DNS_LABEL, namespace):
            raise SetupError(f"--service-discovery-namespace {namespace!r} cannot be a namespace's name")
        prefill, decode = self.labels_of("prefill"), self.labels_of("decode")
        if not (prefill or decode):
            raise SetupError("--service-discovery needs --prefill-selector or --decode-selector")
        if prefill and decode and (prefill <= decode or decode <= prefill):
            raise SetupError(
                "--prefill-selector and --decode-selector would match the same pods; "
                "give each a label that the other lacks"
            )

    def labels_of(self, role: Literal["prefill", "decode"]) -> set[str]:
        """Returns the `KEY=VALUE` labels that this role's pods must have. Without any, it is not watched."""
        role_labels = self._labels_in(f"{role}_selector")
        return role_labels and role_labels | self._labels_in("selector")

    def _labels_in(self, name: str) -> set[str]:
        labels = set(" ".join(getattr(self, name)).replace(",", " ").split())
        for label in labels:
            if not _LABEL.fullmatch(label):
                raise SetupError(f"{flag_of(name)} takes labels such as app=decode, not {label!r}")
        return labels


@dataclass(frozen=True, kw_only=True)
class WorkerUrl:
    """One value of `--prefill` or `--decode`."""

    url: str
    bootstrap_port: int | None = None  # None means the port that the worker advertises.


@dataclass(frozen=True, kw_only=True)
class RouterSettings(ServerSettings):
    """The flags of `twostroke router`."""

    port: PortRange = Group.API.setting(
        "The HTTP port, or a range to choose from; 0 picks a free port", PortRange(8000, 8000)
    )
    prefill: tuple[WorkerUrl, ...] = Group.ROUTING.setting(
        "A prefill worker's URL, then optionally its bootstrap port; repeat the flag for each worker", ()
    )
    decode: tuple[WorkerUrl, ...] = Group.ROUTING.setting(
        "A decode worker's URL; repeat the flag for each worker", ()
    )
    discovery: DiscoverySettings = field(default_factory=DiscoverySettings)
    policy: Policy = Group.ROUTING.setting("The load-balancing policy for each pool", "cache_aware")
    prefill_policy: Policy | None = Group.ROUTING.setting(
        "The load-balancing policy for the prefill pool (default: --policy)", None
    )
    decode_policy: Policy | None = Group.ROUTING.setting(
        "The load-balancing policy for the decode pool (default: --policy)", None
    )
    local_prefill_tokens: int | None = Group.ROUTING.setting(
        "Prefill on the decode worker if at most this many prompt tokens miss its prefix cache; 0 always "
        f"disaggregates (default: {DEFAULT_LOCAL_PREFILL_TOKENS})",
        None,
        low=0,
    )
    mini_lb: bool = Group.ROUTING.setting(
        "Run as a plain HTTP proxy, also for SGLang workers; `cache_aware` becomes `power_of_two`", False
    )
    tokenizer_path: str | None = Group.API.setting(
        "The tokenizer's name or folder (default: the one that the workers report)", None
    )
    health_check_timeout_secs: float = Group.TIMEOUTS.setting(
        "Seconds without a reply after which the router considers a worker dead", 5.0, low=1
    )
    retry_max_retries: int = Group.TIMEOUTS.setting(
        "The maximum number of consecutive attempts without progress, including the first", 5, low=1, high=16
    )
    disable_retries: bool = Group.TIMEOUTS.setting("Fail a request when its worker or hand-off fails", False)
    disable_single_role_fallback: bool = Group.ROUTING.setting(
        "Never run both phases on one worker because the other pool is empty or unreachable", False
    )
    # These two have no flags. `up` sets them for the router that it starts.
    unsplit: bool = Group.ROUTING.setting("Whether `decode` lists colocated workers", False, has_flag=False)
    frozen_after_s: float = Group.ROUTING.setting("How long a frozen worker is kept", 0.0, has_flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mini_lb and self.first_token_timeout_secs:
            raise SetupError("--mini-lb sees no tokens, so give --first-token-timeout-secs to the workers")
        if self.mini_lb and self.telemetry.metrics_prefix != SGLANG_PREFIX:
            raise SetupError("--mini-lb exports no SGLang metrics, so give --metrics-prefix to the workers")
        if self.mini_lb and self.local_prefill_tokens:
            raise SetupError("--mini-lb sees no tokens, so it cannot honour --local-prefill-tokens")
        if self.local_prefill_tokens is None:
            tokens = 0 if self.mini_lb else DEFAULT_LOCAL_PREFILL_TOKENS
            object.__setattr__(self, "local_prefill_tokens", tokens)

    @property
    def tries(self) -> int:
        """The number of consecutive attempts without progress after which a request fails."""
        return 1 if self.disable_retries else self.retry_max_retries
