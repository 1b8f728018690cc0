"""What the router knows of each worker."""

import uuid
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from ..common.address import Address, reachable_host
from ..common.api.backend import ServedModel
from ..common.errors import SetupError
from ..common.messages import WorkerInfo
from ..common.settings import RouterSettings, WorkerUrl

WorkerRole = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Life:
    """One run of a worker, from its start to its end."""

    info: WorkerInfo
    model: ServedModel


@dataclass(eq=False)
class Worker:
    """One engine. A worker with `--dp-size` is one of these for each replica, all at one HTTP address."""

    role: WorkerRole
    http: Address
    given_bootstrap_port: int | None = None
    dp_rank: int = 0
    life: Life | None = None  # the latest that was found
    problem: str | None = "it has not answered yet"  # None only while `life` can take requests
    load: int = 0  # requests dispatched to it that it has not finished

    def __str__(self) -> str:
        return f"{self.role} worker {self.name}"

    @property
    def name(self) -> str:
        return f"{self.http.url}@{self.dp_rank}" if self.dp_rank else self.http.url

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.name))

    @property
    def info(self) -> WorkerInfo:
        assert self.life
        return self.life.info

    @property
    def model(self) -> ServedModel:
        assert self.life
        return self.life.model

    @property
    def bootstrap_port(self) -> int | None:
        advertised = self.life.info.disaggregation_bootstrap_port if self.life else None
        return self.given_bootstrap_port or advertised

    def address(self, port: int) -> Address:
        """Where one of the worker's other listeners is reached."""
        return Address(reachable_host(self.info.advertise_host, self.http.host), port)


def workers_from(settings: RouterSettings) -> list[Worker]:
    workers = [_worker("prefill", given) for given in settings.prefill]
    workers += [_worker("decode", given) for given in settings.decode]
    addresses = [worker.http for worker in workers]
    for address in addresses:
        if addresses.count(address) > 1:
            raise SetupError(f"the worker {address.url} is given more than once")
    return workers


def _worker(role: WorkerRole, given: WorkerUrl) -> Worker:
    invalid = SetupError(f"--{role} needs a URL such as http://127.0.0.1:30000, not {given.url!r}")
    try:
        url = urlsplit(given.url if "://" in given.url else f"http://{given.url}")
        port = 80 if url.port is None else url.port
    except ValueError:
        raise invalid from None
    if url.scheme != "http" or not url.hostname or url.username or url.path.strip("/") or url.query:
        raise invalid
    if url.hostname.isdigit() or not port:  # a bare port or count would be dialled as an IPv4 address
        raise invalid
    if given.bootstrap_port is not None and not 1 <= given.bootstrap_port <= 65535:
        raise SetupError(f"a bootstrap port must be from 1 to 65535, not {given.bootstrap_port}")
    return Worker(role, Address(url.hostname, port), given.bootstrap_port)
