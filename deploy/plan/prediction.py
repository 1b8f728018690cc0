"""Plays requests on a simulated cluster without faults, and notes when each token would reach its client."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from ...common.api.errors import ApiError
from ...common.config.engine import EngineSettings
from ...common.config.router import RouterSettings
from ...common.config.server import WorkerSettings
from ...common.protocol.engine import Sampling, Submit, TokenEvent
from ...common.protocol.registration import WorkerRole
from ...engine.scheduler.config import SchedulerConfig
from ...router.routing.placement import COLD_START_S
from ...transfer.protocol import Endpoint
from ...transfer.transports.interface import Channel
from ..bench.arrivals import Arrival
from ..bench.stream import Trace
from ..simulator.model import LAYOUT, VOCAB_SIZE, stand_in_specs
from ..simulator.ranks import RankPools
from ..simulator.router import History, SimulatedRouter
from ..simulator.run import logs_silenced
from ..simulator.scenario import Scenario, WorkerPlan
from ..simulator.transport import SimulatedTransport
from ..simulator.worker import Fleet, SimulatedWorker
from ..simulator.world import World
from .devices import Device, PacedLane, PacedLink
from .profile import Profile, Sharing
from .workload import BLOCK_TOKENS

_INSTANT_S = 1e-6  # what messages really take is in the profile's overhead
_LONGEST_LULL_S = 2.0  # with no request open; the rest of it would only play heartbeats
_UNSPLIT_PROMPT_TOKENS = 8192  # that short prompts may have together, under `--chunked-prefill-size -1`
_TOKEN_OF_BYTE = bytes(byte % VOCAB_SIZE for byte in range(256))


@dataclass(frozen=True)
class Layout:
    prefill: int  # with none, the others serve whole requests
    decode: int
    chunked_prefill_size: int | None = None  # in place of the profile's
    is_shared: bool = False  # one pair on one device

    @property
    def devices(self) -> int:
        return 1 if self.is_shared else self.prefill + self.decode

    def __str__(self) -> str:
        if self.prefill:
            return f"{self.prefill} prefill + {self.decode} decode" + " on one device" * self.is_shared
        chunks = f", chunks of {self.chunked_prefill_size}" if self.chunked_prefill_size else ""
        return f"{self.decode} unsplit{chunks}"


def predict(
    profile: Profile, layout: Layout, arrivals: Sequence[Arrival], link_bytes_per_s: float = math.inf
) -> list[Trace]:
    """A trace for each arrival, as `bench` would record it."""
    with logs_silenced():
        world, _, router = start_cluster(profile, layout, link_bytes_per_s)
        traces, due_s = [], world.now
        for number, arrival in enumerate(arrivals):
            due_s += (arrival.timestamp - arrivals[max(0, number - 1)].timestamp) / 1000
            while world.open_requests and due_s > world.now + _LONGEST_LULL_S:
                world.run(1.0)
            due_s = min(due_s, world.now + _LONGEST_LULL_S)
            traces.append(trace := Trace(due_s))
            world.at(due_s, partial(play, world, router, profile, number, arrival, trace))
            world.open_requests += 1
        while world.open_requests:
            world.run(1.0)
    return traces


def start_cluster(
    profile: Profile, layout: Layout, link_bytes_per_s: float = math.inf
) -> tuple[World, Fleet, SimulatedRouter]:
    world = _ExactWorld(0, None, _scenario(profile, layout))
    fleet = _PacedFleet(world, profile, layout, link_bytes_per_s)
    router = SimulatedRouter(fleet, "router")
    world.run(1.0 + COLD_START_S * (not layout.prefill))  # a router first waits for the other role
    return world, fleet, router


def play(
    world: World, router: SimulatedRouter, profile: Profile, number: int, arrival: Arrival, trace: Trace
) -> None:
    """Submits one request now. Its trace fills as the world runs."""
    name, overhead_s, times = str(number), 0.0, trace.token_times_s

    def end(error: str | None) -> None:
        trace.ended_s, trace.error = world.now + overhead_s, error
        trace.prompt_tokens, trace.output_tokens = arrival.input_length, len(times)
        world.open_requests -= 1
        del router.histories[name]

    def take(event: TokenEvent) -> None:
        if event.failure:
            end(event.failure.message)
            return
        times.append(world.now + overhead_s)
        if event.finish:
            trace.cached_tokens = event.cached_tokens
            end(None)

    history = router.histories[name] = History()
    try:
        router.dispatcher.submit(
            Submit(name, _prompt(number, arrival), Sampling(arrival.output_length)), take
        )
    except ApiError as error:
        end(str(error))
    overhead_s = profile.overhead_s(arrival.input_length, is_split=len(history.visited) > 1)


def _prompt(number: int, arrival: Arrival) -> list[int]:
    blocks = [Random(f"block {block}").randbytes(BLOCK_TOKENS) for block in arrival.hash_ids]
    own = Random(number).randbytes(arrival.input_length)
    return list(b"".join([*blocks, own])[: arrival.input_length].translate(_TOKEN_OF_BYTE))


def _scenario(profile: Profile, layout: Layout) -> Scenario:
    pages = profile.max_total_tokens // profile.page_size
    chunk_tokens = layout.chunked_prefill_size or profile.chunked_prefill_size
    limits = SchedulerConfig(
        kv_specs=stand_in_specs(page_size=profile.page_size),
        context_length=pages * profile.page_size,
        max_running=profile.max_running_requests,
        chunk_tokens=chunk_tokens if chunk_tokens > 0 else _UNSPLIT_PROMPT_TOKENS,
        growth_tokens=profile.num_reserved_decode_tokens,
        split_prompts=chunk_tokens > 0,
    )
    counts: dict[WorkerRole, int] = {"prefill": layout.prefill, "decode": layout.decode}
    workers = []
    for role, count in counts.items():
        engine = EngineSettings(model_path="stand-in")
        settings = WorkerSettings(engine=engine, disaggregation_mode=role, watchdog_timeout=math.inf)
        workers += [WorkerPlan(f"{role}-{index}", role, pages, 1, limits, settings) for index in range(count)]
    local = profile.local_prefill_tokens
    return Scenario(
        "mild",
        workers,
        routers=1,
        router_settings=RouterSettings() if local is None else RouterSettings(local_prefill_tokens=local),
        is_revocable=True,
        has_checksums=False,
        timeout_s=WorkerSettings.disaggregation_timeout,
        watchdog_s=math.inf,
        step_s=_INSTANT_S,
        message_s=_INSTANT_S,
        write_s=_INSTANT_S,
        job_s=_INSTANT_S,
    )


class _ExactWorld(World):
    moments_per_s = round(1 / _INSTANT_S)

    def about(self, duration_s: float) -> float:
        return duration_s


class _PacedFleet(Fleet):
    def __init__(self, world: World, profile: Profile, layout: Layout, link_bytes_per_s: float) -> None:
        self.profile = profile
        self.shared_device = Device(world) if layout.is_shared else None
        # The simulator's pages are smaller than the model's, so its bytes take longer.
        page_s = profile.kv_bytes_per_token * profile.page_size / link_bytes_per_s
        self.seconds_per_byte = page_s / LAYOUT.page_bytes
        super().__init__(world)

    def new_worker(self, plan: WorkerPlan, boot_id: str) -> SimulatedWorker:
        return _PacedWorker(self, plan, boot_id)


class _PacedWorker(SimulatedWorker):
    _fleet: _PacedFleet

    def _new_lane(self) -> PacedLane:
        fleet, sharing = self._fleet, self._fleet.profile.sharing or Sharing(1, [1])
        of_prefill = [sharing.prefill], sharing.prefill_wait_ms / 1000
        slowdowns, wait_s = of_prefill if self.plan.role == "prefill" else (sharing.decode, 0.0)
        return PacedLane(fleet.profile, fleet.shared_device or Device(self.world), slowdowns, wait_s, self)

    def _new_transport(self, pools: RankPools, rank: int) -> SimulatedTransport:
        transport = _PacedTransport(self, pools, rank, self.plan.pages, self._keeps, self._fleet.transports)
        transport.link = PacedLink(self, self._fleet.seconds_per_byte)
        return transport


class _PacedTransport(SimulatedTransport):
    link: PacedLink

    def open(self, endpoint: Endpoint) -> Channel:
        return self.link
