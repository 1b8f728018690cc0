"""Workers, each put together as `engine_wiring.py` does it, and their restarts."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, cast

from ...common.page_hashes import extend_page_hashes
from ...common.protocol.engine import (
    Drain,
    EngineStats,
    FromEngine,
    Ping,
    Status,
    Submit,
    ToEngine,
    WorkerRole,
)
from ...engine.core import Engine
from ...engine.event_loop import EngineLoop
from ...engine.kv_cache.page_pool import PagePool
from ...engine.request import Request
from ...engine.sampling.seeding import NO_TOKEN
from ...engine.scheduler.output import RunnerOutput
from ...engine.scheduler.scheduler import Scheduler
from ...engine.token_socket import TokenSocket
from ...transfer.protocol import Endpoint
from ..worker.role_switch import RoleSwitch
from .device import StandInGrammars, TimedLane
from .drafting import add_draft_model
from .handoff import SimulatedHandoff
from .lane import StandInLane
from .model import PAGE_SIZE, VOCAB_SIZE, expected_tokens
from .network import Node, SimulatedDialer
from .oracle import Violation
from .ranks import RankPools, shards_over
from .scenario import WorkerPlan
from .timeline import Pipe, nothing
from .transport import SimulatedTransport
from .world import World

MOST_VICTIMS = 3

_API = b"api"
_DRAIN_POLL_S = 0.1
_MOST_TURNS_AT_ONCE = 1000


@dataclass
class Poison:
    """A request that kills each worker which computes its token at some position."""

    request_id: str
    position: int
    victims: int = 0


class NanRequest:
    """A request for which the model gives NaN from one position on, on every worker."""

    def __init__(self, request: Submit, position: int) -> None:
        """The request needs a `hash_seed` of its own, so that no other shares its pages."""
        self.request_id = request.request_id
        self.position = position
        tokens, hashes = request.prompt + expected_tokens(request.prompt, request.sampling), list[bytes]()
        extend_page_hashes(hashes, tokens, PAGE_SIZE, len(tokens) // PAGE_SIZE, request.hash_seed)
        self.spoilt_page_hashes = hashes[position // PAGE_SIZE :]


class _Crash(Exception):
    pass


def api_id(name: str) -> str:
    """Of the request that workers know by this name."""
    return name.partition("/")[0]


class Fleet:
    def __init__(self, world: World) -> None:
        self.world = world
        self.poison: Poison | None = None
        self.nan_request: NanRequest | None = None
        self.lives: dict[str, SimulatedWorker] = {}  # all that there have been, by boot id
        self.latest: dict[str, SimulatedWorker] = {}  # by host
        self.transports: dict[Endpoint, SimulatedTransport] = {}
        for plan in world.scenario.workers:
            self.start(plan)

    def start(self, plan: WorkerPlan) -> None:
        worker = self.new_worker(plan, f"{plan.host}#{len(self.lives)}")
        self.lives[worker.boot_id] = self.latest[plan.host] = worker
        self.world.note(worker, "starts")

    def new_worker(self, plan: WorkerPlan, boot_id: str) -> "SimulatedWorker":
        return SimulatedWorker(self, plan, boot_id)


class _Socket(TokenSocket):
    def __init__(self) -> None:
        self.sock = cast(Any, None)
        self.clients: dict[bytes, Callable[[FromEngine], None]] = {}
        self.gone: set[bytes] = set()  # that a send has failed for in this turn
        self.arrived: tuple[bytes, ToEngine]

    def receive(self) -> Iterator[tuple[bytes, ToEngine]]:
        yield self.arrived

    def send(self, client: bytes, message: FromEngine) -> bool:
        if carry := self.clients.get(client):
            carry(message)
        else:
            self.gone.add(client)
        return carry is not None

    def tick(self) -> None:
        pass


class SimulatedWorker(Node):
    def __init__(self, fleet: Fleet, plan: WorkerPlan, boot_id: str) -> None:
        super().__init__(world := fleet.world, plan.host, boot_id)
        self.plan = plan
        self.is_draining = False
        self.on_kill: list[Callable[[], None]] = []
        self.socket = _Socket()
        self.scheduler = Scheduler(plan.limits, PagePool(plan.pages), EngineStats(), world.clock)
        self._fleet = fleet
        self._ticks_at = -1.0
        lane = self._new_lane()
        if plan.limits.draft_tokens:
            add_draft_model(self.scheduler, lane, plan.pages, world.clock)
        self._handoff = self._start_sides(RankPools(lane, plan.ranks))
        self._roster = RoleSwitch(self._handoff, plan.role)
        self._loop = EngineLoop(
            Engine(self.scheduler, lane, world.clock),
            self._handoff.sides,
            StandInGrammars(self),
            self.socket,
            self,
            world.clock,
            plan.settings,
            boot_id,
            VOCAB_SIZE,
            self._roster,
        )
        self.socket.clients[_API] = self._hear_as_api
        self.later(world.about(0.25), nothing)  # or all workers would tick together

    @property
    def role(self) -> WorkerRole:
        return self._roster.duty.role

    def watch(self, source: object, read: Callable[[], None]) -> None:
        self._read = read

    def take(self, client: bytes, message: ToEngine) -> None:
        self.socket.arrived = client, message
        self._read()

    def tell(self, message: ToEngine) -> None:
        """As the worker's own API."""
        self.post(partial(self.take, _API, message))

    def work(self) -> None:
        loop = self._loop
        try:
            for _ in range(_MOST_TURNS_AT_ONCE):
                loop.run_once()
                if not loop._made_progress:
                    break
            else:
                raise Violation(f"{self} spins")
        except _Crash:
            self.kill()
            return
        if gone := self.socket.gone:
            if any(request.client in gone for request in self.requests()):
                raise Violation(f"{self} still works for a router that has gone")
            gone.clear()
        if loop._next_tick != self._ticks_at:
            self._ticks_at = loop._next_tick
            self.at(self._ticks_at, nothing)

    def kill(self) -> None:
        """It is started again after a while."""
        if not self.is_alive:
            return
        super().kill()
        self.world.note(self, "ends")
        for call in self.on_kill:
            call()
        self.world.disturb(delay_s := self.world.outage_s())
        self.world.later(delay_s, partial(self._fleet.start, self.plan))

    def drain(self, deadline_s: float) -> None:
        self.is_draining = True
        self.tell(Drain())
        self.later(deadline_s, self._time_out)
        self.world.disturb(deadline_s)

    def requests(self) -> Iterator[Request]:
        scheduler = self.scheduler
        queues = scheduler.waiting_for_grammar, scheduler.waiting, scheduler.prefilled, scheduler.running
        return chain(self._loop._requests.live.values(), *queues)

    def tables(self) -> dict[str, Sized]:
        """All are empty when it is idle."""
        scheduler, loop, nan_request = self.scheduler, self._loop, self._fleet.nan_request
        spoilt = nan_request.spoilt_page_hashes if nan_request else []
        return {
            "requests": [*self.requests(), *scheduler._in_flight],
            "requests in a stage": [*chain(*scheduler.stages.entered_at.values())],
            "cached pages that hold NaN": [*filter(scheduler.pool.has, spoilt)],
            "pages held": range(scheduler.pool.held),
            "rows held": range(scheduler.config.max_running - len(scheduler._free_rows)),
            "clients that have gone": {*loop._heard_at, *loop._unread_events} - self.socket.clients.keys(),
            "commands to ranks": self._shards._pending,
            "tickets": [ticket for transport in self._transports for ticket in transport.tickets],
            **dict(chain(*(side.tables().items() for side in self._handoff.sides.values()))),
        }

    def _new_lane(self) -> StandInLane:
        return TimedLane(self.plan.pages, self.plan.limits.kv_specs, self, self._taste, self._turn_nan)

    def _new_transport(self, pools: RankPools, rank: int) -> SimulatedTransport:
        return SimulatedTransport(self, pools, rank, self.plan.pages, self._keeps, self._fleet.transports)

    def _start_sides(self, pools: RankPools) -> SimulatedHandoff:
        world, fleet, results = self.world, self._fleet, Pipe(self.world, self)
        self._transports = [self._new_transport(pools, rank) for rank in range(self.plan.ranks)]
        self._shards = shards_over(
            pools,
            self._transports,
            down=lambda call: call(),  # a rank reads its commands before any step that follows them
            up=lambda call: results.send(world.about(world.scenario.job_s), call),
            post=self.post,
        )
        dialer = SimulatedDialer(self, fleet.latest.__getitem__, fleet.lives.__getitem__)
        endpoints = [transport.endpoint for transport in self._transports]
        return SimulatedHandoff(self, self.plan, self.scheduler, self._shards, endpoints, dialer)

    def _keeps(self, ticket: int, page: int) -> bool:
        is_kept = any(side.keeps(ticket, page) for side in self._handoff.sides.values())
        return is_kept and self.scheduler.pool._owners[page] > 0

    def _hear_as_api(self, message: FromEngine) -> None:
        if isinstance(message, Status) and message.drained:
            self.world.later(0, self.kill)
        elif isinstance(message, Status) and message.draining:
            self.later(_DRAIN_POLL_S, partial(self.take, _API, Ping()))

    def _time_out(self) -> None:
        raise _Crash

    def _turn_nan(self, outcome: RunnerOutput) -> None:
        """Marks the outcome of the oldest step as a real runner would, for the spans of the NaN request."""
        if (nan_request := self._fleet.nan_request) is None:
            return
        step, sampled = self.scheduler._in_flight[0], 0
        rows = {span.row for span, each in step.spans() if api_id(each.request_id) == nan_request.request_id}
        for span in step.output.spans:
            if span.row in rows and span.start + len(span.tokens) > nan_request.position:
                if span.sampling is None:
                    outcome.details[span.row].has_nan_states = True
                else:
                    outcome.tokens[sampled] = NO_TOKEN
            sampled += span.sampling is not None

    def _taste(self) -> None:
        if (poison := self._fleet.poison) is None:
            return
        step = self.scheduler._in_flight[0]
        for span, request in step.spans():
            if (
                span.start + len(span.tokens) > poison.position
                and api_id(request.request_id) == poison.request_id
            ):
                self.world.count_fault("worker poisoned", self)
                poison.victims += not self.is_draining  # which had left the pool already
                if poison.victims > MOST_VICTIMS:
                    raise Violation(f"the poison request {poison.request_id} took {poison.victims} workers")
                raise _Crash
