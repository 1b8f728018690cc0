"""The settings of a router."""

import re
from dataclasses import dataclass, field, fields
from typing import Literal

from ..errors import SetupError
from ..net.address import PortRange
from .base import Settings, flag_of, setting
from .server import ServerSettings
from .telemetry import SGLANG_PREFIX

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}=({_NAME})?", re.ASCII)
DEFAULT_LOCAL_PREFILL_TOKENS = 128
Policy = Literal["cache_aware", "power_of_two", "round_robin", "random"]


@dataclass(frozen=True, kw_only=True)
class DiscoverySettings(Settings):
    service_discovery: bool = setting("Take workers from the Kubernetes pods that the selectors match", False)
    prefill_selector: tuple[str, ...] = setting("The labels of prefill pods", ())
    decode_selector: tuple[str, ...] = setting("The labels of decode pods", ())
    selector: tuple[str, ...] = setting("Labels that the pods of both roles must also have", ())
    service_discovery_namespace: str | None = setting("The pods' namespace (default: all)", None)
    service_discovery_port: int = setting("The pods' HTTP port", 80, low=1, high=65535)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.service_discovery:
            for declared in fields(self):
                if getattr(self, declared.name) != declared.default:
                    raise SetupError(f"{flag_of(declared.name)} needs --service-discovery")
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
        """Each is `KEY=VALUE`. With none, that role is not looked for."""
        own = self._labels_in(f"{role}_selector")
        return own and own | self._labels_in("selector")

    def _labels_in(self, name: str) -> set[str]:
        labels = set(" ".join(getattr(self, name)).replace(",", " ").split())
        for label in labels:
            if not _LABEL.fullmatch(label):
                raise SetupError(f"{flag_of(name)} takes labels such as app=decode, not {label!r}")
        return labels


@dataclass(frozen=True, kw_only=True)
class WorkerUrl:
    url: str
    bootstrap_port: int | None = None  # None takes the one that the worker advertises


@dataclass(frozen=True, kw_only=True)
class RouterSettings(ServerSettings):
    port: PortRange = setting("The HTTP port, or a range; 0 picks a free one", PortRange(8000, 8000))
    prefill: tuple[WorkerUrl, ...] = setting("A prefill worker's URL and, optionally, its bootstrap port", ())
    decode: tuple[WorkerUrl, ...] = setting("A decode worker's URL", ())
    discovery: DiscoverySettings = field(default_factory=DiscoverySettings)
    policy: Policy = setting("How to choose among the healthy workers of a role", "cache_aware")
    prefill_policy: Policy | None = setting("The same for prefill workers alone (default: --policy)", None)
    decode_policy: Policy | None = setting("The same for decode workers alone (default: --policy)", None)
    local_prefill_tokens: int | None = setting(
        "A decode worker that lacks at most this many prompt tokens computes them itself; 0 always splits "
        f"(default: {DEFAULT_LOCAL_PREFILL_TOKENS})",
        None,
        low=0,
    )
    mini_lb: bool = setting(
        "Be a plain HTTP proxy, which can also front SGLang's workers; `cache_aware` is then `power_of_two`",
        False,
    )
    tokenizer_path: str | None = setting("Where the tokenizer is (default: where the workers say)", None)
    health_check_timeout_secs: float = setting(
        "Seconds of silence after which a worker is taken for dead", 5.0, low=1
    )
    retry_max_retries: int = setting(
        "Most tries in a row, the first included, in which a request gets no further", 5, low=1, high=16
    )
    disable_retries: bool = setting("Fail a request whose worker or hand-off fails", False)
    disable_single_role_fallback: bool = setting(
        "Let no worker serve whole requests because the other role is gone or out of reach", False
    )
    unsplit: bool = setting("Set by `up`: each of `decode` is a `serve` worker", False, has_flag=False)
    frozen_after_s: float = setting("Set by `up`: when it replaces a silent worker", 0.0, has_flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mini_lb and self.first_token_timeout_secs:
            raise SetupError("--mini-lb sees no tokens, so give --first-token-timeout-secs to the workers")
        if self.mini_lb and self.telemetry.metrics_prefix != SGLANG_PREFIX:
            raise SetupError("--mini-lb has no metrics of SGLang's, so give --metrics-prefix to the workers")
        if self.mini_lb and self.local_prefill_tokens:
            raise SetupError("--mini-lb sees no tokens, so it cannot honour --local-prefill-tokens")
        if self.local_prefill_tokens is None:
            tokens = 0 if self.mini_lb else DEFAULT_LOCAL_PREFILL_TOKENS
            object.__setattr__(self, "local_prefill_tokens", tokens)

    @property
    def tries(self) -> int:
        return 1 if self.disable_retries else self.retry_max_retries
