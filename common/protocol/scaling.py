"""The messages for scaling the worker pools of `up --ray`: the bodies of `/pools`, and the link to `up`.

`up` owns the workers and the autoscaler, and the router sees the load. The router sends a `Question` several
times a second, and `up` replies to each with an `Answer`. The link is a socket pair that `up` keeps open
across restarts of the router, so it needs no address and no key.
"""

import asyncio
import socket
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from .registration import WorkerRole

ROLES: tuple[WorkerRole, ...] = ("prefill", "decode")
NOT_ON_RAY = (
    "only the pools of `twostroke up --ray` can be scaled from here, and this router's are not on Ray. "
    "On Kubernetes use `kubectl scale`; elsewhere, start workers with --pdlb-url and stop them with SIGTERM"
)

_MAX_MESSAGE_BYTES = 2**18  # more than the kernel's default limit on a packet

T = TypeVar("T")


class Sizes(Struct, frozen=True, forbid_unknown_fields=True):
    """Admin to router: the body of `POST /pools`, with worker counts. A pool left out keeps its size."""

    prefill: int | None = None
    decode: int | None = None


class Member(Struct, frozen=True):
    """One worker of a pool, as `up` sees it."""

    name: str
    state: Literal["starting", "failing", "ready", "draining"]
    url: str | None  # None until the worker serves
    problem: str | None  # why the worker failed to start, or why the router cannot use it


class Pool(Struct, frozen=True):
    """The workers of one role."""

    size: int  # the number of workers that the pool should have
    min: int  # the bounds within which the pool can be scaled
    max: int
    workers: list[Member]


class Pools(Struct, frozen=True):
    """Router to admin: the body of the reply to `GET /pools` and `POST /pools`."""

    prefill: Pool
    decode: Pool

    def of(self, role: WorkerRole) -> Pool:
        return self.prefill if role == "prefill" else self.decode


class Sighting(Struct, frozen=True):
    """The router's report on one worker's health and load, with all of its replicas combined."""

    role: WorkerRole
    load: int  # the router's open requests on the worker
    problem: str | None  # why the router cannot use the worker, or None if it is healthy
    was_removed: bool = False  # an admin removed the worker with `DELETE /workers/{id}`
    is_cordoned: bool = False
    # The prompt tokens that wait for this worker alone, as a mean over its replicas.
    queued_prompt_tokens: float = 0.0
    kv_usage: float = 0.0  # the held share of the KV pool, as a mean over its replicas

    @property
    def takes_requests(self) -> bool:
        return not (self.problem or self.is_cordoned)


class Traffic(Struct):
    """The router's traffic since its previous `Question`. Requests count even if they are then refused."""

    requests: int = 0
    prompt_tokens: int = 0
    begun: int = 0  # the requests that got their first token
    cached_tokens: int = 0  # the prompt tokens of those requests that were found in a prefix cache
    output_tokens: int = 0
    longest_output: int = 0  # the most output tokens of one request so far, over all of its samples


class Question(Struct, frozen=True):
    """Router to `up`: reports the workers and the traffic, and asks for the state of the pools."""

    id: str  # the `Answer` repeats it
    seen: dict[str, Sighting]  # keyed by the worker's URL
    traffic: Traffic
    sizes: Sizes | None = None  # set if an admin has asked for new sizes


class Answer(Struct, frozen=True):
    """`up` to router: the reply to one `Question`."""

    id: str
    pools: Pools
    refusal: str | None = None  # why the requested sizes were not applied


def open_link() -> tuple[socket.socket, socket.socket]:
    """Returns the link's two sockets. They carry whole packets, so a dying router leaves no half message."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class LinkEnd:
    """One end of the link between `up` and its router. Each packet is one JSON message."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock, self._sending = sock, asyncio.Lock()

    async def send(self, message: Question | Answer) -> None:
        async with self._sending:
            await asyncio.get_running_loop().sock_sendall(self._sock, msgspec.json.encode(message))

    async def receive(self, kind: type[T]) -> T:
        """Returns the next message. Raises `ConnectionError` once the other end has closed."""
        if packet := await asyncio.get_running_loop().sock_recv(self._sock, _MAX_MESSAGE_BYTES):
            return msgspec.json.decode(packet, type=kind)
        raise ConnectionResetError
