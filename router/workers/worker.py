"""Defines `Worker`, the router's record of one engine: its address, role, model, health and load."""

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

# These fields change with every request. They do not affect whether or with whom a worker can serve, so they
# do not advance `Worker.changes`.
_LOAD_FIELDS = {"load", "pending_prompt_tokens", "full_at_load", "full_until", "is_failing", "last_chosen"}
_VOLATILE_FIELDS = frozenset({*_LOAD_FIELDS, "status", "status_at"})


@dataclass(frozen=True)
class ServedName:
    """The part of a worker's description that routing by model name needs."""

    name: str
    is_explicit: bool  # the name was set with --served-model-name, and is not the model's path
    fingerprint: str = ""  # SGLang's workers have none
    adapters: frozenset[str] = frozenset()
    text_handling: bytes = b""  # under --mini-lb, this is equal on workers that tokenise and sample alike

    @classmethod
    def of(cls, info: WorkerInfo) -> Self:
        return cls(info.served_model_name, info.is_name_explicit, info.fingerprint, frozenset(info.adapters))


@dataclass(frozen=True)
class Boot:
    """What a worker serves between one start and its next restart, that is, under one boot id."""

    info: WorkerInfo
    model: ServedModel
    own_model: ServedModel | None = None  # has the worker's tokenizer, if --tokenizer-path overrides it


@dataclass(eq=False)
class Worker:
    """One engine. A worker has one `Worker` for each of its replicas or attention ranks, all at one URL."""

    changes: ClassVar[int] = 0  # grows when any worker changes, which invalidates the cached serving sets

    role: WorkerRole
    http: Origin
    given_bootstrap_port: int | None = None
    dp_rank: int = 0
    # With DP attention, all the ranks at this URL, including this one. They run every step together.
    attention_ranks: tuple["Worker", ...] = field(default=(), repr=False)
    boot: Boot | None = None  # the most recent one
    reported_name: ServedName | None = None  # is known before `boot`, and under --mini-lb too
    problem: str | None = "it has not answered yet"  # is None only while the engine is reachable and stepping
    load: int = 0  # this router's unfinished requests on it
    pending_prompt_tokens: int = 0  # an estimate of the tokens that it still has to prefill for them
    cache_bit: int = 0  # its bit in the prefix index's masks
    full_at_load: int = 0  # its load when it last answered 429
    full_until: float = 0.0  # the time until which that 429 counts
    is_failing: bool = False  # it has failed a request, and has served none since
    last_chosen: int = 0  # orders the workers for round-robin
    api_key: str | None = field(default=None, repr=False)  # is set if it differs from the router's
    found_bootstrap_port: int | None = None  # is learnt under --mini-lb, or after a role switch
    is_leaving: bool = False  # it was removed, and is dropped when its last request has ended
    is_draining: bool = False  # it has announced that it is about to stop
    is_cordoned: bool = False
    has_switched: bool = False  # it has switched roles, so it may be listed or restart under either
    status: Status | None = field(default=None, repr=False)  # the most recent one
    status_at: float = math.inf  # when `status` arrived

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _VOLATILE_FIELDS and getattr(self, name, None) != value:
            Worker.changes += 1
        object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return f"{self.role} worker {self.name}"

    @property
    def name(self) -> str:
        return f"{self.http}@{self.dp_rank}" if self.dp_rank else str(self.http)

    @property
    def unavailable_reason(self) -> str | None:
        """Why the worker gets no new requests, or None if it does."""
        if self.is_leaving:
            return "it is leaving"
        if self.problem or self.is_draining:
            return self.problem or "it is draining"
        for rank in self.attention_ranks:
            if rank.problem:  # No step can end without that rank, so a request here would stall.
                return f"its attention rank {rank.dp_rank} is unreachable"
        return "it is cordoned" if self.is_cordoned else None

    @property
    def is_at_itl_limit(self) -> bool:
        """Whether its decode requests, from any router, leave too little of the ITL target for a prefill.

        A prefill on one attention rank lengthens the step of all, so the other ranks' requests count too.
        """
        for rank in self.attention_ranks or (self,):
            if (status := rank.status) and status.pressed and (rank.load or status.stats.num_running_reqs):
                return True
        return False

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
        """The worker's served name, or None until it has reported one."""
        return self.reported_name or (ServedName.of(self.info) if self.boot else None)

    @property
    def bootstrap_port(self) -> int | None:
        if self.role != "prefill":
            return None
        advertised = self.boot.info.disaggregation_bootstrap_port if self.boot else None
        return self.given_bootstrap_port or advertised or self.found_bootstrap_port

    def describe(self) -> dict[str, object]:
        """Returns the worker's entry in `GET /workers`."""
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
        """Returns the address of another of the worker's ports."""
        return Address(reachable_host(self.info.advertise_host, self.http.host), port)


def workers_from(settings: RouterSettings) -> list[Worker]:
    """Returns the workers that `--prefill` and `--decode` list."""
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
