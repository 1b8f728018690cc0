"""The pools of `up --ray`: the bodies of `/pools`, and the link between `up` and its router.

The link is a socket pair that `up` keeps through the router's restarts, so it needs no address and no key.
The router asks, and `up` answers each question with the pools as they are.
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

_MAX_MESSAGE_BYTES = 2**18  # beyond what the system lets a packet hold by default

T = TypeVar("T")


class Sizes(Struct, frozen=True, forbid_unknown_fields=True):
    """The body of `POST /pools`. A pool that is left out keeps its size."""

    prefill: int | None = None
    decode: int | None = None


class Member(Struct, frozen=True):
    name: str
    state: Literal["starting", "failing", "ready", "draining"]
    url: str | None  # once it serves
    problem: str | None  # why it has failed to start, or the router cannot use it


class Pool(Struct, frozen=True):
    size: int
    min: int
    max: int
    workers: list[Member]


class Pools(Struct, frozen=True):
    prefill: Pool
    decode: Pool

    def of(self, role: WorkerRole) -> Pool:
        return self.prefill if role == "prefill" else self.decode


class Sighting(Struct, frozen=True):
    """A worker as the router sees it, all its replicas together."""

    role: WorkerRole
    load: int
    problem: str | None
    was_removed: bool = False  # by `DELETE /workers/{id}`
    is_cordoned: bool = False
    queued_prompt_tokens: float = 0.0  # that wait for it alone. These two are means over its replicas
    kv_usage: float = 0.0

    @property
    def takes_requests(self) -> bool:
        return not (self.problem or self.is_cordoned)


class Traffic(Struct):
    """Since the router's last question. What is asked for counts, even if it is then refused."""

    requests: int = 0
    prompt_tokens: int = 0
    begun: int = 0  # requests that got their first token
    cached_tokens: int = 0  # of those
    output_tokens: int = 0
    longest_output: int = 0  # of one request so far, all its samples together


class Question(Struct, frozen=True):
    id: str
    seen: dict[str, Sighting]  # by URL
    traffic: Traffic
    sizes: Sizes | None = None


class Answer(Struct, frozen=True):
    id: str
    pools: Pools
    refusal: str | None = None


def open_link() -> tuple[socket.socket, socket.socket]:
    """Packets keep their bounds, so that a router that dies leaves no half of a message."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class LinkEnd:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock, self._sending = sock, asyncio.Lock()

    async def send(self, message: Question | Answer) -> None:
        async with self._sending:
            await asyncio.get_running_loop().sock_sendall(self._sock, msgspec.json.encode(message))

    async def receive(self, kind: type[T]) -> T:
        """Raises `ConnectionError` once the other end has closed."""
        if packet := await asyncio.get_running_loop().sock_recv(self._sock, _MAX_MESSAGE_BYTES):
            return msgspec.json.decode(packet, type=kind)
        raise ConnectionResetError
