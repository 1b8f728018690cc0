"""What the router knows of each worker."""

import math
import uuid
from dataclasses import dataclass, field
from typing import ClassVar, Self

from ...common.api.backend import ServedModel
from ...common.config.router import RouterSettings, WorkerUrl
from ...common.errors import SetupError
from ...common.net.address import Address, reachable_host
from ...common.net.http_client import Origin
from ...common.protocol.engine import Status
from ...common.protocol.registration import WorkerRole
from ...common.protocol.worker_info import WorkerInfo

# The fields of a worker that change all the time, and say nothing of whether it can serve or with whom.
_LOAD_FIELDS = frozenset(
    {
        "load",
        "pending_prompt_tokens",
        "full_at_load",
        "full_until",
        "is_failing",
        "last_chosen",
        "status",
        "status_at",
    }
)


@dataclass(frozen=True)
class ServedName:
    """What a worker says that it serves, as far as routing by name needs it."""

    name: str
    is_explicit: bool  # it was set with --served-model-name, and is not just the model's path
    fingerprint: str = ""  # SGLang's workers have none
    adapters: frozenset[str] = frozenset()
    text_handling: bytes = b""  # under --mini-lb, where it is equal on workers that tokenise and sample alike

    @classmethod
    def of(cls, info: WorkerInfo) -> Self:
        return cls(info.served_model_name, info.is_name_explicit, info.fingerprint, frozenset(info.adapters))


@dataclass(frozen=True)
class Boot:
    """One run of a worker, from its start to its end."""

    info: WorkerInfo
    model: ServedModel
    own_model: ServedModel | None = None  # with the worker's tokenizer, if --tokenizer-path replaces that


@dataclass(eq=False)
class Worker:
    """One engine. A worker with `--dp-size` is one of these for each replica, all at one HTTP address."""

    changes: ClassVar[int] = 0  # grows when any worker's standing does, which outdates every line-up

    role: WorkerRole
    http: Origin
    given_bootstrap_port: int | None = None
    dp_rank: int = 0
    boot: Boot | None = None  # the latest that was found
    reported_name: ServedName | None = None  # known before `life` is, and under --mini-lb too
    problem: str | None = "it has not answered yet"  # None only while `life` can take requests
    load: int = 0  # requests dispatched to it that it has not finished
    pending_prompt_tokens: int = 0  # prompt tokens that it has yet to compute for them, as was estimated
    cache_bit: int = 0  # stands for it in the cache index
    full_at_load: int = 0  # with this many of ours, it last refused one for its full queue
    full_until: float = 0.0  # after which that says nothing
    is_failing: bool = False  # it has failed one of ours, and has served none since
    last_chosen: int = 0  # grows with each choice that falls on it
    api_key: str | None = field(default=None, repr=False)  # if it differs from the router's
    found_bootstrap_port: int | None = None  # under --mini-lb, which has no `life`, or after a switch
    is_leaving: bool = False  # it gets no new requests, and is dropped when its last has ended
    is_draining: bool = False  # it has said that it is about to stop
    is_cordoned: bool = False
    has_switched: bool = False  # so it may be listed under either role, and come back with either
    status: Status | None = field(default=None, repr=False)  # the latest
    status_at: float = math.inf  # when that came

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _LOAD_FIELDS and getattr(self, name, None) != value:
            Worker.changes += 1
        object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return f"{self.role} worker {self.name}"

    @property
    def name(self) -> str:
        return f"{self.http}@{self.dp_rank}" if self.dp_rank else str(self.http)

    @property
    def unavailable_reason(self) -> str | None:
        """Why it gets no new requests."""
        if self.is_leaving:
            return "it is leaving"
        if self.problem or self.is_draining:
            return self.problem or "it is draining"
        return "it is cordoned" if self.is_cordoned else None

    @property
    def is_at_itl_limit(self) -> bool:
        """It has streams, ours or another router's, beside which a prompt would be slow."""
        status = self.status
        return status is not None and status.pressed and bool(self.load or status.stats.num_running_reqs)

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.name))

    @property
    def info(self) -> WorkerInfo:
        assert self.boot
        return self.boot.info

    @property
    def model(self) -> ServedModel:
        assert self.boot
        return self.boot.model

    @property
    def served(self) -> ServedName | None:
        """None until the worker has said what it serves."""
        return self.reported_name or (ServedName.of(self.info) if self.boot else None)

    @property
    def bootstrap_port(self) -> int | None:
        if self.role != "prefill":
            return None
        advertised = self.boot.info.disaggregation_bootstrap_port if self.boot else None
        return self.given_bootstrap_port or advertised or self.found_bootstrap_port

    def describe(self) -> dict[str, object]:
        return {
            "id": self.id,
            "url": str(self.http),
            "dp_rank": self.dp_rank,
            "model_id": self.served.name if self.served else "unknown",
            "adapters": self.info.adapters if self.boot else {},
            "worker_type": self.role,
            "is_healthy": not self.unavailable_reason,
            "is_cordoned": self.is_cordoned,
            "load": self.load,
            "bootstrap_port": self.bootstrap_port,
            "problem": self.unavailable_reason,
        }

    def address(self, port: int) -> Address:
        """Where one of the worker's other listeners is reached."""
        return Address(reachable_host(self.info.advertise_host, self.http.host), port)


def workers_from(settings: RouterSettings) -> list[Worker]:
    workers = [_worker("prefill", given) for given in settings.prefill]
    workers += [_worker("decode", given) for given in settings.decode]
    origins = [worker.http for worker in workers]
    for origin in origins:
        if origins.count(origin) > 1:
            raise SetupError(f"the worker {origin} is given more than once")
    return workers


def _worker(role: WorkerRole, given: WorkerUrl) -> Worker:
    if given.bootstrap_port is not None and not 1 <= given.bootstrap_port <= 65535:
        raise SetupError(f"a bootstrap port must be from 1 to 65535, not {given.bootstrap_port}")
    return Worker(role, Origin.parse(given.url, f"--{role}"), given.bootstrap_port)
