"""A simulated worker: the real scheduler, engine loop and hand-off, wired by `deploy/worker`'s builders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from msgspec.structs import replace

from ...common.config.server import WorkerSettings
from ...common.protocol.engine import EngineStats, FromEngine, ToEngine
from ...common.protocol.registration import WorkerRole
from ...engine.core import Engine, Executor
from ...engine.kv_cache.page_pool import PagePool
from ...engine.sampling.grammar import Grammars
from ...engine.scheduler.config import SchedulerConfig
from ...engine.scheduler.scheduler import Scheduler
from ...engine.token_socket import TokenSocket
from ..worker.build_engine import build_event_loop, describe_worker
from ..worker.build_handoff import Handoff
from .model import IDENTITY, VOCAB_SIZE
from .network import Node
from .timeline import do_nothing
from .world import PORT, World


@dataclass(frozen=True)
class WorkerSpec:
    """The configuration of one simulated worker. A restarted worker has the same."""

    host: str
    role: WorkerRole
    num_pages: int
    config: SchedulerConfig
    settings: WorkerSettings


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

    def __init__(self, world: World, spec: WorkerSpec) -> None:
        super().__init__(world, spec.host, world.new_boot_id(spec.host))
        self.spec = spec
        self.socket = SimulatedTokenSocket()
        self.scheduler = Scheduler(spec.config, PagePool(spec.num_pages), EngineStats(), world.clock)
        self._next_tick_at = -1.0

    def start(self, executor: Executor, handoff: Handoff, grammars: Grammars, first_tick_s: float) -> None:
        """Builds the engine loop, and lets routers and peers find this worker."""
        world, settings = self.world, self.spec.settings
        engine = Engine(self.scheduler, executor, world.clock)
        info = describe_worker(settings, self.boot_id, IDENTITY.fingerprint, self.scheduler, VOCAB_SIZE, PORT)
        info = replace(info, advertise_host=self.host)
        self.loop, self.info = build_event_loop(
            settings, info, engine, handoff, grammars, self.socket, self, world.clock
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
