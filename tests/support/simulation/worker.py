"""A simulated worker that can crash, freeze, drain and restart, and that runs the stand-in model."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from twostroke.common.page_hashes import extend_page_hashes, with_next_token
from twostroke.common.protocol.engine import Drain, FromEngine, Ping, Status, Submit, ToEngine, WorkerRole
from twostroke.deploy.simulator.model import IDENTITY, PAGE_SIZE
from twostroke.deploy.simulator.timeline import Pipe
from twostroke.deploy.simulator.worker import SimulatedTokenSocket, SimulatedWorker, WorkerSpec
from twostroke.engine.request import Request
from twostroke.engine.scheduler.images import ImageScheduler
from twostroke.transfer.protocol import Body
from twostroke.transfer.rank_agent import TOPIC

from .connectors import WatchedHandoff
from .dp_attention import CheckedGroup
from .draft_head import StandInHead
from .drafters import StandInDraftModel, StandInLookup, add_drafter
from .executor import TimedExecutor
from .grammar import StandInGrammars
from .images import StandInImages
from .links import FaultyControlClient
from .model import expected_tokens
from .oracle import Violation
from .ranks import RankPools, create_rank_agents
from .transport import FaultyTransport
from .world import FaultyProcess, FaultyWorld

_MAX_POISONED_WORKERS = 3
_API_CLIENT = b"api"
_DRAIN_POLL_S = 0.1
_EXIT_LAGS_S = (0.001, 0.02, 0.2)  # from the end of one attention rank to that of the next
_MAX_TURNS_AT_ONCE = 1000


@dataclass
class PoisonRequest:
    """A request that crashes every worker that computes its token at `position`."""

    request_id: str
    position: int
    num_victims: int = 0


class NanRequest:
    """A request for which the model gives NaN from `position` on, on every worker."""

    def __init__(self, request: Submit, position: int) -> None:
        """The request needs its own `hash_seed`, so that no other request shares its pages."""
        self.request_id = request.request_id
        self.position = position
        tokens, hashes = request.prompt + expected_tokens(request.prompt, request.sampling), []
        extend_page_hashes(hashes, tokens, PAGE_SIZE, len(tokens) // PAGE_SIZE, request.hash_seed)
        self.nan_page_hashes = hashes[position // PAGE_SIZE :]
        with_head = list(map(with_next_token, hashes, tokens[PAGE_SIZE::PAGE_SIZE]))
        self.nan_page_hashes += with_head[position // PAGE_SIZE :]


class Fleet:
    """Starts the scenario's workers, and holds the requests that make any of them misbehave."""

    def __init__(self, world: FaultyWorld) -> None:
        self.world = world
        self.poison_request: PoisonRequest | None = None
        self.nan_request: NanRequest | None = None
        specs = world.scenario.workers
        for index, spec in enumerate(specs):
            if not spec.dp_rank:
                self.start(specs[index : index + spec.settings.engine.attn_dp_size])

    def start(self, specs: list[WorkerSpec]) -> None:
        """Starts one worker, given the spec of each of its attention ranks."""
        group, ranks = CheckedGroup(self.world, len(specs)) if len(specs) > 1 else None, []
        ranks += (FaultyWorker(self, spec, group, ranks) for spec in specs)


def api_request_id(worker_request_id: str) -> str:
    """Returns the id that the client gave, without the suffix that the router adds for workers."""
    return worker_request_id.partition("/")[0]


def open_requests(worker: SimulatedWorker) -> Iterator[Request]:
    """Yields every request that the worker still holds anywhere. A request may come more than once."""
    scheduler = worker.scheduler
    queues = scheduler.waiting_for_grammar, scheduler.waiting, scheduler.prefilled, scheduler.running
    return chain(worker.loop._requests.live.values(), *queues)


class _Crash(Exception):
    """Ends the worker from inside its loop."""


class _WatchedTokenSocket(SimulatedTokenSocket):
    def __init__(self) -> None:
        super().__init__()
        self.failed_clients: set[bytes] = set()  # those to which a send has failed since the last check

    def send(self, client: bytes, message: FromEngine) -> bool:
        if not (is_sent := super().send(client, message)):
            self.failed_clients.add(client)
        return is_sent


class FaultyWorker(FaultyProcess, SimulatedWorker):
    """It starts when it is constructed. After it is killed, a new one starts on the same host.

    With DP attention it is one of the worker's `ranks`, which drain, end and restart together.
    """

    def __init__(
        self, fleet: Fleet, spec: WorkerSpec, group: CheckedGroup | None, ranks: list["FaultyWorker"]
    ) -> None:
        super().__init__(world := fleet.world, spec, group)
        self.ranks = ranks
        self.is_draining = self._is_drained = False
        self.on_kill: list[Callable[[], None]] = []
        self.socket = _WatchedTokenSocket()
        self.socket.clients[_API_CLIENT] = self._on_message_to_api
        self._fleet = fleet
        self._num_turns = 0
        executor = TimedExecutor(self, self._crash_if_poisoned, self._is_nan)
        if spec.config.has_draft_head:
            add_drafter(self.scheduler, [executor], StandInHead(executor), world.clock)
        elif spec.config.draft_tokens:
            config = replace(spec.config, kv_specs=spec.config.kv_specs.paged)
            drafter = (
                StandInDraftModel(config, spec.num_pages) if spec.config.max_running % 2 else StandInLookup()
            )
            add_drafter(self.scheduler, [executor], drafter, world.clock)
        if limits := spec.config.images:
            executor.images = StandInImages(
                limits, lambda call: self.later(world.jitter(world.scenario.job_s), call)
            )
            self.scheduler.images = ImageScheduler(self.scheduler, limits, executor.images)
        self._images = executor.images
        pools = RankPools(executor, spec.settings.engine.attn_tp_size)
        self.transports = [FaultyTransport(self, pools, rank) for rank in range(pools.size)]
        self._handoff = self._build_handoff(pools)
        # The first tick is jittered, or all workers would tick together.
        self.start(executor, self._handoff, StandInGrammars(self), world.jitter(0.25))
        world.log(self, "starts")

    @property
    def role(self) -> WorkerRole:
        return self.loop._role_controller.duty.role

    def create_control_client(self, reactor) -> FaultyControlClient:
        return FaultyControlClient(self)

    def send(self, peer: str, body: Body) -> bool:
        connection = self.connections.get(peer)
        return connection is not None and connection.client.is_alive and super().send(peer, body)

    def send_from_api(self, message: ToEngine) -> None:
        """Sends the engine a message as the worker's own API process."""
        self.post(partial(self.on_client_message, _API_CLIENT, message))

    def run_until_idle(self) -> None:
        self._num_turns = 0
        if self.group and self.engine.step_age_s >= self.spec.settings.watchdog_timeout:
            self._end_stalled_worker()
            return
        try:
            super().run_until_idle()
        except _Crash:
            self.kill()
            return
        if failed := self.socket.failed_clients:
            if any(request.client in failed for request in open_requests(self)):
                raise Violation(f"{self} still works for a router that has gone")
            failed.clear()

    def kill(self) -> None:
        if not self.is_alive:
            return
        super().kill()
        self.world.log(self, "ends")
        for call in self.on_kill:
            call()
        if survivor := next((rank for rank in self.ranks if rank.is_alive), None):
            self.world.later(self.world.jitter(self.world.random.choice(_EXIT_LAGS_S)), survivor.kill)
            return
        self.world.expect_effects_for(delay_s := self.world.draw_outage_s())
        self.world.later(delay_s, partial(self._fleet.start, [rank.spec for rank in self.ranks]))

    def drain(self, deadline_s: float) -> None:
        """Drains the worker, which ends when it has drained or at the deadline."""
        for rank in self.ranks:
            rank.is_draining = True
            rank.send_from_api(Drain())
        self.later(deadline_s, self._crash)
        self.world.expect_effects_for(deadline_s)

    def holds_page(self, ticket: int, page: int) -> bool:
        """Returns whether the worker still holds the page for the KV writes under this ticket."""
        is_held = any(each.holds_page(ticket, page) for each in self._handoff.watchers)
        return is_held and self.scheduler.pool._owners[page] > 0

    def leftovers(self) -> dict[str, Sized]:
        """Returns the collections that must be empty when the worker is idle, by description."""
        scheduler, loop, nan_request = self.scheduler, self.loop, self._fleet.nan_request
        nan_page_hashes = nan_request.nan_page_hashes if nan_request else []
        return {
            "requests": [*open_requests(self), *scheduler._in_flight],
            "steps that have not ended": [self.engine] * self.engine.busy,
            "requests in a stage": [*chain(*scheduler.stages.entered_at.values())],
            "cached pages that hold NaN": [*filter(scheduler.pool.has, nan_page_hashes)],
            "decoded images": self._images.files if self._images else (),
            "pages held": range(scheduler.pool.held),
            "rows held": range(scheduler.config.max_running - len(scheduler._free_rows)),
            "clients that have gone": {*loop._heard_at, *loop._unread_events} - self.socket.clients.keys(),
            "hand-offs in quarantine": self._handoff._accounting._quarantine,
            "commands to ranks": self._handoff._coordinator._pending,
            "tickets": [ticket for transport in self.transports for ticket in transport.tickets],
            **dict(chain(*(each.leftovers().items() for each in self._handoff.watchers))),
        }

    def _build_handoff(self, pools: RankPools) -> WatchedHandoff:
        """Builds the real hand-off of every rank, and returns rank 0's."""
        world, to_leader = self.world, Pipe(self.world, self)

        def after_a_job(call):
            to_leader.send(world.jitter(world.scenario.job_s), call)

        def carry(sender_rank, topic, deliver):
            if topic == TOPIC and sender_rank:
                after_a_job(deliver)
            else:
                deliver()  # A rank reads its commands before any step that was sent after them.

        agents = create_rank_agents(pools, self.transports, carry, after_a_job, self.post)
        # Rank 0 comes last, so that its `gather` finds the values of the other ranks.
        *followers, leader = (
            WatchedHandoff(self.spec.settings, IDENTITY, agent, transport, self, self, world.clock)
            for agent, transport in zip(agents[::-1], self.transports[::-1], strict=True)
        )
        for follower in followers:
            follower.start_follower()
        return leader

    def _turn(self) -> bool:
        self._num_turns += 1
        if self._num_turns > _MAX_TURNS_AT_ONCE:
            raise Violation(f"the loop of {self} spins")
        return super()._turn()

    def _on_message_to_api(self, message: FromEngine) -> None:
        if not isinstance(message, Status):
            return
        self._is_drained = message.drained
        if all(rank._is_drained for rank in self.ranks):
            self.world.later(0, self.kill)
        elif message.draining:
            self.later(_DRAIN_POLL_S, partial(self.on_client_message, _API_CLIENT, Ping()))

    def _end_stalled_worker(self) -> None:
        """Does what `end_worker_if_stalled` does. That must not hide a deadlock, so a stall needs a fault."""
        began = self.world.now - self.engine.step_age_s
        was_frozen = any(rank.frozen_until > began or not rank.is_alive for rank in self.ranks)
        if not was_frozen and self.group.step_ends_at < began + self.spec.settings.watchdog_timeout / 2:
            raise Violation(f"stuck: {self} has stalled without a fault")
        self.world.stats.effects["workers ended by a stalled rank"] += 1
        self.kill()

    def _crash(self) -> None:
        raise _Crash

    def _is_nan(self, row: int, length: int) -> bool:
        """Whether the oldest batch computes NaN for the first `length` tokens of this row."""
        if (nan_request := self._fleet.nan_request) is None or length <= nan_request.position:
            return False
        owner = next(request for span, request in self.scheduler._in_flight[0].spans() if span.row == row)
        return api_request_id(owner.request_id) == nan_request.request_id

    def _crash_if_poisoned(self) -> None:
        if (poison := self._fleet.poison_request) is None:
            return
        for span, request in self.scheduler._in_flight[0].spans():
            is_poison = api_request_id(request.request_id) == poison.request_id
            if is_poison and span.start + len(span.tokens) > poison.position:
                self.world.record_fault("worker poisoned", self)
                poison.num_victims += not self.is_draining  # A draining worker was leaving anyway.
                if poison.num_victims > _MAX_POISONED_WORKERS:
                    raise Violation(
                        f"the poison request {poison.request_id} took {poison.num_victims} workers"
                    )
                raise _Crash
