"""The state that all parts of one run share: its scenario, the active faults, the trace and the counts."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from twostroke.deploy.simulator.timeline import Process, do_nothing
from twostroke.deploy.simulator.world import World
from twostroke.transfer.protocol import Body, Heartbeat, Hello

from .dp_attention import with_dp_attention
from .draft_head import with_draft_head
from .images import taking_images
from .scenario import Scenario

# These faults last for a while, and may hit each message, write or step in that time.
TransientFault = Literal[
    "messages delayed",
    "messages repeated",
    "messages dropped",
    "hand-off link cut",
    "token link stalled",
    "writes late",
    "writes fail",
    "writes damaged",
    "step slow",
    "step hung",
]

# Tickets are the only values that the seed does not fix. The code only compares them, so traces omit them.
_TICKET = re.compile(r"ticket=\d+, ")


@dataclass
class RunStats:
    """What one or more runs have covered."""

    runs: Counter[str] = field(default_factory=Counter)  # by severity
    requests: Counter[str] = field(default_factory=Counter)  # by outcome
    faults: Counter[str] = field(default_factory=Counter)  # only those that hit while a request was open
    effects: Counter[str] = field(default_factory=Counter)
    transitions: set[tuple[Enum, Enum]] = field(default_factory=set)  # of the hand-off's state machines

    def add(self, other: "RunStats") -> None:
        for name, counts in vars(self).items():
            counts.update(vars(other)[name])


@dataclass(eq=False)
class _ActiveFault:
    kind: TransientFault
    host: str | None  # None means every host
    probability: float
    until: float
    is_counted: bool = False


class FaultyWorld(World):
    """A world in which every delay is random, and a message may be late, repeated or lost."""

    slots_per_s = 512

    def __init__(
        self,
        seed: int,
        trace: Callable[[str], None] | None = None,
        has_state: bool = False,
        has_images: bool = False,
        has_draft_head: bool = False,
        has_dp_attention: bool = False,
    ) -> None:
        super().__init__(seed)
        self.scenario = Scenario.draw(self.random, has_state)
        if has_images:
            self.scenario = replace(self.scenario, workers=taking_images(self.scenario.workers, self.random))
        if has_draft_head:
            self.scenario = replace(self.scenario, workers=with_draft_head(self.scenario.workers))
        if has_dp_attention:
            self.scenario = with_dp_attention(self.scenario, self.random)
        self.stats = RunStats(runs=Counter([self.scenario.severity]))
        self.num_open_requests = 0
        self.faults_end_at = 0.0  # when the effects of all faults so far will be over
        self.active_faults: list[_ActiveFault] = []
        self.trace = trace

    def log(self, source: object, *words: object) -> None:
        if self.trace:
            self.trace(_TICKET.sub("", f"{self.now:9.4f} {source}: {' '.join(map(str, words))}"))

    def jitter(self, duration_s: float) -> float:
        """Returns a random time from 0.5 to 1.5 times the given one."""
        return duration_s * (0.5 + self.random.random())

    def draw_outage_s(self) -> float:
        """Most outages are short. Some outlast the router's time-out, and some the hand-off's too."""
        scenario = self.scenario
        silence_s = scenario.router_settings.health_check_timeout_secs
        return self.random.uniform(0, self.random.choice([0.1, 0.6, 2 * silence_s, 2 * scenario.timeout_s]))

    def record_fault(self, name: str, where: object) -> bool:
        """Counts the fault if a request is open, and returns whether it did."""
        self.log(where, "FAULT:", name)
        if self.num_open_requests:
            self.stats.faults[name] += 1
        return bool(self.num_open_requests)

    def expect_effects_for(self, duration_s: float) -> None:
        """Keeps the run from checking for leaks until this much time has passed."""
        self.faults_end_at = max(self.faults_end_at, self.now + duration_s)

    def activate(self, kind: TransientFault, host: str | None, probability: float, duration_s: float) -> None:
        self.log(host or "everywhere", f"{kind} with a chance of {probability} for {duration_s:.3f} s")
        faults, fault = self.active_faults, _ActiveFault(kind, host, probability, self.now + duration_s)
        faults.append(fault)
        self.later(duration_s, lambda: faults.remove(fault) if fault in faults else None)

    def hits(self, kind: TransientFault, *hosts: str) -> float:
        """Draws whether such a fault hits these hosts now. Returns its remaining seconds if so, or else 0."""
        for fault in self.active_faults:
            if (
                fault.kind == kind
                and fault.host in (None, *hosts)
                and self.random.random() < fault.probability
            ):
                fault.is_counted = fault.is_counted or self.record_fault(kind, " and ".join(hosts))
                return fault.until - self.now
        return 0.0

    def message_delay_s(self) -> float:
        return self.jitter(self.scenario.message_s)

    def control_delays_s(self, source, target, body: Body) -> list[float]:
        delays, hosts = [self.message_delay_s()], (source.host, target.host)
        if self.active_faults:
            if self.hits("hand-off link cut", *hosts) or self.hits("messages dropped", *hosts):
                delays.clear()
            elif self.hits("messages delayed", *hosts):
                delays[0] += self.draw_outage_s()
            if delays and self.hits("messages repeated", *hosts):
                delays.append(self.random.choice([self.jitter(delays[0]), self.draw_outage_s()]))
            if not isinstance(body, Hello | Heartbeat):  # These never stop, so a run cannot wait for them.
                self.expect_effects_for(max(delays, default=0))
        if self.trace:
            self.log(source, f"to {target}, after {[round(delay, 4) for delay in delays]}:", body)
        return delays


class FaultyProcess(Process):
    """A process whose calls wait while it is frozen, and are lost once it is killed."""

    is_alive = True
    killed_at = math.inf
    frozen_until = 0.0

    @property
    def is_frozen(self) -> bool:
        return self._timeline.now < self.frozen_until

    def freeze(self, duration_s: float) -> None:
        self.frozen_until = max(self.frozen_until, self._timeline.now + duration_s)
        self.at(self.frozen_until, do_nothing)

    def kill(self) -> None:
        self.is_alive, self.killed_at, self.frozen_until = False, self._timeline.now, 0.0

    def _on_slot(self, slot: int) -> None:
        if self.is_alive and not self.is_frozen:
            super()._on_slot(slot)
        else:
            self._calls += self._calls_by_slot.pop(slot)
