"""A simulated worker: the real scheduler, engine loop and hand-off, wired by `deploy/worker`'s builders."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, cast

from msgspec.structs import replace

from ...common.config.server import WorkerSettings
from ...common.protocol.engine import EngineStats, FromEngine, ToEngine
from ...common.protocol.registration import WorkerRole
from ...engine.core import Engine, Executor
from ...engine.data_parallel.engine import DpAttentionEngine
from ...engine.kv_cache.page_pool import PagePool
from ...engine.sampling.grammar import Grammars
from ...engine.scheduler.config import SchedulerConfig
from ...engine.scheduler.scheduler import Scheduler
from ...engine.token_socket import TokenSocket
from ..worker.build_engine import build_event_loop, describe_worker
from ..worker.build_handoff import Handoff
from .attention_group import AttentionGroup
from .model import IDENTITY, VOCAB_SIZE
from .network import Node
from .timeline import do_nothing
from .world import PORT, World


@dataclasses.dataclass(frozen=True)
class WorkerSpec:
    """The configuration of one simulated worker or attention rank. A restarted worker has the same."""

    host: str
    role: WorkerRole
    num_pages: int
    config: SchedulerConfig
    settings: WorkerSettings
    dp_rank: int = 0

    def divided(self, size: int) -> list["WorkerSpec"]:
        """Returns the attention ranks of a worker that has `size` of them, each with this configuration."""
        engine = self.settings.engine
        engine = dataclasses.replace(engine, tp_size=engine.tp_size * size, attn_dp_size=size)
        settings = dataclasses.replace(self.settings, engine=engine)
        return [
            dataclasses.replace(self, host=host_of_rank(self.host, rank), settings=settings, dp_rank=rank)
            for rank in range(size)
        ]


def host_of_rank(worker_host: str, dp_rank: int) -> str:
    """Returns the host of one attention rank of the worker whose URL names `worker_host`."""
    return f"{worker_host}-rank-{dp_rank}" if dp_rank else worker_host


class SimulatedTokenSocket(TokenSocket):
    """The engine's end of the token socket. Each connected client has a callback in `clients`."""

    def __init__(self) -> None:
        self.sock = cast(Any, None)
        self.clients: dict[bytes, Callable[[FromEngine], None]] = {}
        self.received: tuple[bytes, ToEngine]  # the message that the loop is about to read

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        yield self.received

    def send(self, client: bytes, message: FromEngine) -> bool:
        if deliver := self.clients.get(client):
            deliver(message)
        return deliver is not None

    def tick(self) -> None:
        pass


class SimulatedWorker(Node):
    """One run of a worker. It is the engine loop's reactor, and does nothing until `start` is called."""

    def __init__(self, world: World, spec: WorkerSpec, group: AttentionGroup[Any] | None = None) -> None:
        """With a `group`, this is one attention rank of a worker."""
        super().__init__(world, spec.host, world.new_boot_id(spec.host))
        self.spec = spec
        self.group = group
        self.socket = SimulatedTokenSocket()
        self.scheduler = Scheduler(spec.config, PagePool(spec.num_pages), EngineStats(), world.clock)
        self._next_tick_at = -1.0

    def start(self, executor: Executor, handoff: Handoff, grammars: Grammars, first_tick_s: float) -> None:
        """Builds the engine loop, and lets routers and peers find this worker."""
        world, settings = self.world, self.spec.settings
        self.engine = Engine(self.scheduler, executor, world.clock)
        if self.group:
            agreement = self.group.join(self.spec.dp_rank, self)
            self.engine = DpAttentionEngine(self.scheduler, executor, world.clock, agreement)
        info = describe_worker(settings, self.boot_id, IDENTITY.fingerprint, self.scheduler, VOCAB_SIZE, PORT)
        info = replace(info, advertise_host=self.host, dp_size=info.attn_dp_size, dp_rank=self.spec.dp_rank)
        self.loop, self.info = build_event_loop(
            settings, info, self.engine, handoff, grammars, self.socket, self, world.clock
        )
        world.workers_by_host[self.host] = world.workers_by_boot_id[self.boot_id] = self
        self.later(first_tick_s, do_nothing)

    def watch(self, source: object, read: Callable[[], None]) -> None:
        self._read_token_socket = read

    def on_client_message(self, client: bytes, message: ToEngine) -> None:
        self.socket.received = client, message
        self._read_token_socket()

    def run_until_idle(self) -> None:
        while self._turn():
            pass
        if self.loop._next_tick != self._next_tick_at:  # A real loop would wake from its poll then.
            self._next_tick_at = self.loop._next_tick
            self.at(self._next_tick_at, do_nothing)

    def _turn(self) -> bool:
        """Runs one turn of the engine loop, and returns whether the engine made progress."""
        self.loop.run_once()
        return self.loop._made_progress
