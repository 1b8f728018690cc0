"""Predicts when each token of a workload reaches its client, by replaying it on a simulated cluster.

`search.py` calls `predict` for each layout that it tries. The cluster has no faults, and its steps and KV
transfers take the times of a profile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import cast

from ...common.api.errors import ApiError
from ...common.config.engine import EngineSettings
from ...common.config.router import RouterSettings
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.protocol.engine import Sampling, Submit, ToEngine, TokenEvent
from ...common.protocol.registration import WorkerRole
from ...engine.sampling.grammar import Grammars
from ...engine.scheduler.config import SchedulerConfig
from ...router.routing.placement import COLD_START_S
from ...router.workers.worker import Worker
from ...transfer.rank_agent import Checksummer, RankAgent
from ..bench.results import Trace
from ..bench.workload import Arrival
from ..simulator.attention_group import AttentionGroup
from ..simulator.model import IDENTITY, LAYOUT, MODEL_NAME, VOCAB_SIZE, stand_in_specs
from ..simulator.router import SimulatedRouter
from ..simulator.timeline import Process
from ..simulator.worker import SimulatedWorker, WorkerSpec
from ..simulator.world import World, logs_silenced
from ..worker.build_handoff import Handoff
from .devices import Device, ProfiledExecutor, ProfiledTransport
from .dp_attention import DpAttention, StepWork
from .profile import Profile
from .workload import BLOCK_TOKENS

_MAX_IDLE_S = 2.0  # A longer time with no open request is skipped, since it would hold only heartbeats.
_UNCHUNKED_PREFILL_TOKENS = 8192  # the token budget that short prompts share with `--chunked-prefill-size -1`
_FIRST_TICK_S = 0.25
_TOKEN_OF_BYTE = bytes(byte % VOCAB_SIZE for byte in range(256))


@dataclass(frozen=True)
class Layout:
    """The numbers of prefill and decode workers in a cluster."""

    prefill: int  # With 0, the cluster is not disaggregated, and the `decode` workers run both phases.
    decode: int
    chunked_prefill_size: int | None = None  # overrides the profile's, and is for one attention rank
    is_shared: bool = False  # One prefill worker and one decode worker share a device.
    ranks: int = 1  # the attention ranks of each worker, each on its own device

    @property
    def devices(self) -> int:
        return 1 if self.is_shared else (self.prefill + self.decode) * self.ranks

    def __str__(self) -> str:
        if self.prefill:
            return f"{self.prefill} prefill + {self.decode} decode" + " on one device" * self.is_shared
        chunks = f", chunks of {self.chunked_prefill_size}" if self.chunked_prefill_size else ""
        return f"{self.decode} unsplit{chunks}"


def predict(
    profile: Profile,
    layout: Layout,
    arrivals: Sequence[Arrival],
    link_bytes_per_s: float = math.inf,
    dp_attention: DpAttention | None = None,
    patience_s: float = math.inf,
) -> list[Trace]:
    """Returns the token times of each request, as `twostroke bench` would record them.

    With `dp_attention`, the profile must be its `rank_profile`. A request fails if it has not ended
    `patience_s` after the last arrival, which keeps the simulation of an overloaded cluster short.
    """
    with logs_silenced():
        cluster = ProfiledCluster(profile, layout, link_bytes_per_s, dp_attention)
        world, traces, due_s = cluster.world, [], cluster.world.now
        for number, arrival in enumerate(arrivals):
            due_s += (arrival.timestamp - arrivals[max(0, number - 1)].timestamp) / 1000
            while cluster.num_finished < number and due_s > world.now + _MAX_IDLE_S:
                world.run(1.0)
            due_s = min(due_s, world.now + _MAX_IDLE_S)
            traces.append(trace := Trace(due_s))
            world.at(due_s, partial(cluster.submit, number, arrival, trace))
        while cluster.num_finished < len(arrivals) and world.now < due_s + patience_s:
            world.run(1.0)
    for trace in traces:
        if not trace.ended_s:
            trace.ended_s, trace.error = world.now, "it had not ended when the simulation did"
    return traces


class ProfiledCluster(SimulatedRouter):
    """A simulated router with the workers of a layout. It is ready for requests once it is constructed."""

    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        link_bytes_per_s: float = math.inf,
        dp_attention: DpAttention | None = None,
    ) -> None:
        world, specs = World(seed=0), _worker_specs(profile, layout)
        shared_device = Device(world) if layout.is_shared else None
        group: AttentionGroup[StepWork] | None = None
        for spec in specs:
            if layout.ranks > 1 and not spec.dp_rank:
                group = AttentionGroup(world, layout.ranks)
            worker = SimulatedWorker(world, spec, group)
            executor = ProfiledExecutor(worker, profile, shared_device or Device(world), dp_attention)
            _start_worker(worker, executor, ProfiledTransport(worker, profile, link_bytes_per_s))
        settings = RouterSettings(local_prefill_tokens=profile.local_prefill_tokens)
        super().__init__(world, Process(world), "router", settings, specs)
        self.num_finished = 0
        self._num_submits = 0  # A request that is handed off is submitted to two workers.
        self._profile = profile
        world.run(1.0 + COLD_START_S * (not layout.prefill))  # A new router waits for a missing role.

    def submit(self, number: int, arrival: Arrival, trace: Trace) -> None:
        """Submits one request now. Its `trace` fills in as the simulation runs."""
        overhead_s, times = 0.0, trace.token_times_s

        def finish(error: str | None) -> None:
            trace.ended_s, trace.error = self.world.now + overhead_s, error
            trace.prompt_tokens, trace.output_tokens = arrival.input_length, len(times)
            self.num_finished += 1

        def on_event(event: TokenEvent) -> None:
            if event.failure:
                finish(event.failure.message)
                return
            times.append(self.world.now + overhead_s)
            if event.finish:
                trace.cached_tokens = event.cached_tokens
                finish(None)

        request = Submit(str(number), _prompt(number, arrival), Sampling(arrival.output_length))
        self._num_submits = 0
        try:
            self.dispatcher.submit(request, on_event)
        except ApiError as error:
            finish(str(error))
        # The simulated network is instant, and the profile's overhead stands for HTTP and all messages.
        overhead_s = self._profile.overhead_s(arrival.input_length, has_handoff=self._num_submits > 1)

    def _send(self, worker: Worker, message: ToEngine) -> None:
        self._num_submits += isinstance(message, Submit)
        super()._send(worker, message)


class _NoGrammars(Grammars):
    """Replaces the grammar compiler, since a planned request has neither a grammar nor a stop token."""

    def __init__(self) -> None:
        self.eos_token_ids = frozenset()


def _start_worker(worker: SimulatedWorker, executor: ProfiledExecutor, transport: ProfiledTransport) -> None:
    no_checksums = cast(Checksummer, None)  # The workers' settings leave checksums off.
    agent = RankAgent(LAYOUT, Ranks(), 1, transport, no_checksums, worker.post)
    handoff = Handoff(worker.spec.settings, IDENTITY, agent, transport, worker, worker, worker.world.clock)
    worker.start(executor, handoff, _NoGrammars(), _FIRST_TICK_S)


def _worker_specs(profile: Profile, layout: Layout) -> list[WorkerSpec]:
    num_pages = profile.max_total_tokens // profile.page_size
    chunk_tokens = layout.chunked_prefill_size or profile.chunked_prefill_size
    config = SchedulerConfig(
        kv_specs=stand_in_specs(page_size=profile.page_size),
        context_length=num_pages * profile.page_size,
        max_running=profile.max_running_requests,
        chunk_tokens=chunk_tokens if chunk_tokens > 0 else _UNCHUNKED_PREFILL_TOKENS,
        growth_tokens=profile.num_reserved_decode_tokens,
        chunked_prefill=chunk_tokens > 0,
    )
    counts: dict[WorkerRole, int] = {"prefill": layout.prefill, "decode": layout.decode}
    engine, specs = EngineSettings(model_path=MODEL_NAME), []
    for role, count in counts.items():
        settings = WorkerSettings(engine=engine, disaggregation_mode=role, watchdog_timeout=math.inf)
        specs += [WorkerSpec(f"{role}-{index}", role, num_pages, config, settings) for index in range(count)]
    return [rank for spec in specs for rank in spec.divided(layout.ranks)]


def _prompt(number: int, arrival: Arrival) -> list[int]:
    """Makes up a prompt. Equal `hash_ids` give equal tokens, so the prefix cache sees the trace's sharing."""
    blocks = [Random(f"block {block}").randbytes(BLOCK_TOKENS) for block in arrival.hash_ids]
    own = Random(number).randbytes(arrival.input_length)
    return list(b"".join([*blocks, own])[: arrival.input_length].translate(_TOKEN_OF_BYTE))
