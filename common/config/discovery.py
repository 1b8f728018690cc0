"""Which Kubernetes pods a router takes for its workers."""

import re
from dataclasses import dataclass, fields
from typing import Literal

from ..errors import SetupError
from .base import Settings, flag_of, setting

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}=({_NAME})?", re.ASCII)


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
