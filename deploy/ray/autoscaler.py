"""Decides the pools' sizes from the router's traffic, by the model of `twostroke plan`. It does no I/O."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...common.protocol.registration import WorkerRole
from ...common.protocol.scaling import ROLES, Sighting, Traffic
from ..plan.profile import Profile
from ..plan.sizing import Load, Targets
from .settings import RaySettings
from .sizing import Model

SHRINK_AFTER_WINDOWS = 10
FULL_KV_USAGE = 0.9

PoolSizes = Mapping[WorkerRole, int]


@dataclass(frozen=True)
class Decision:
    sizes: dict[WorkerRole, int]  # of the pools that change
    load: Load
    strained: tuple[WorkerRole, ...]

    def __str__(self) -> str:
        load, sizes = self.load, " and ".join(f"{size} {role}" for role, size in self.sizes.items())
        return (
            f"{sizes} worker(s), for {load.requests_per_s:.3g} requests a second of {load.prompt_tokens:.0f} "
            f"prompt and {load.output_tokens:.0f} output tokens"
            + "".join(f"; {role} has not kept up" for role in self.strained)
        )


class Autoscaler:
    """A pool grows at once, and shrinks to the most that it has needed in the last ten windows."""

    def __init__(self, profile: Profile, settings: RaySettings, replicas: int) -> None:
        self.model = Model(profile, Targets(settings.first_token_limit_ms / 1e3, settings.gap_limit_ms / 1e3))
        self._settings, self._replicas = settings, replicas
        self._window_s = settings.scale_window_secs
        self._traffic: deque[tuple[float, Traffic]] = deque()
        self._pools: Mapping[WorkerRole, Sequence[Sighting | None]] = dict.fromkeys(ROLES, ())
        self._strained_since: dict[WorkerRole, float] = {}
        self._needs: dict[WorkerRole, dict[int, float]] = {role: {} for role in ROLES}  # when last, by size
        self._sizes: dict[WorkerRole, int] = {}
        self._asked: dict[WorkerRole, int] = {}
        self._steps_until = self._rests_until = -math.inf

    def observe(
        self, now: float, traffic: Traffic, pools: Mapping[WorkerRole, Sequence[Sighting | None]]
    ) -> None:
        """A worker that does not serve yet is None."""
        self._traffic.append((now, traffic))
        self._forget_traffic(now)
        self._pools = pools
        for role in ROLES:
            if self._is_strained(role):
                self._strained_since.setdefault(role, now)
            else:
                self._strained_since.pop(role, None)

    def decide(self, now: float, sizes: PoolSizes) -> Decision | None:
        load = self.load(now)
        engines = self.model.sizes(load)
        strained = tuple(
            role for role in ROLES if now - self._strained_since.get(role, now) >= self._window_s
        )
        wanted = {}
        for role in ROLES:
            needed = max(math.ceil(getattr(engines, role) / self._replicas), self._settings.bounds(role)[0])
            cordoned = sum(worker.is_cordoned for worker in self._pools[role] if worker)
            # The model knows averages and a profile, either of which may be wrong.
            needed = max(needed + cordoned, min(sizes[role], self._filled(role) + cordoned))
            needed = max(needed, sizes[role] + 1) if role in strained else needed
            wanted[role] = self._hold(now, role, sizes[role], needed)
        self._asked = self._within_room(now, sizes, wanted)
        return Decision(self._asked, load, strained) if self._asked else None

    def note_no_room(self, now: float) -> None:
        """The last decision could not be placed. Growth goes on by single workers, or else rests."""
        growth = sum(max(0, size - self._sizes[role]) for role, size in self._asked.items())
        self._steps_until = now + self._window_s
        if growth <= 1:
            self._rests_until = now + self._window_s

    def load(self, now: float) -> Load:
        """Time before the first traffic counts as idle, so that one request is no surge."""
        self._forget_traffic(now)

        def total(name: str) -> int:
            return sum(getattr(traffic, name) for _, traffic in self._traffic)

        requests, begun = total("requests"), total("begun")
        prompt_tokens = total("prompt_tokens") / max(1, requests)
        cached_tokens = min(prompt_tokens, total("cached_tokens") / max(1, begun))
        # When arrivals fall off, most tokens are of requests that began before the window.
        longest = max((traffic.longest_output for _, traffic in self._traffic), default=0)
        output_tokens = min(longest, total("output_tokens") / max(1, begun))
        return Load(requests / self._window_s, prompt_tokens, output_tokens, cached_tokens)

    def _hold(self, now: float, role: WorkerRole, size: int, needed: int) -> int:
        needs = self._needs[role]
        if size != self._sizes.get(role) and size != self._asked.get(role):  # somebody else has set it
            needs.clear()
            needs[size] = now
        self._sizes[role] = size
        _, high = self._settings.bounds(role)
        needed = min(needed, high)
        needs[needed] = now
        recent = max(each for each, at in needs.items() if now - at < SHRINK_AFTER_WINDOWS * self._window_s)
        return max(needed, min(size, recent, high))

    def _within_room(self, now: float, sizes: PoolSizes, wanted: PoolSizes) -> dict[WorkerRole, int]:
        changes = {role: wanted[role] for role in ROLES if wanted[role] < sizes[role]}
        growing = [role for role in ROLES if wanted[role] > sizes[role]]
        if not growing or (now < self._rests_until and not changes):
            return changes
        if now >= self._steps_until:
            return changes | {role: wanted[role] for role in growing}
        neediest = max(growing, key=lambda role: wanted[role] / max(1, sizes[role]))
        return changes | {neediest: sizes[neediest] + 1}

    def _forget_traffic(self, now: float) -> None:
        while self._traffic and self._traffic[0][0] <= now - self._window_s:
            self._traffic.popleft()

    def _serving(self, role: WorkerRole) -> list[Sighting]:
        return [worker for worker in self._pools[role] if worker and worker.takes_requests]

    def _filled(self, role: WorkerRole) -> int:
        """With fewer workers than this, a pool would be strained at once, and grow again."""
        usage = sum(worker.kv_usage for worker in self._serving(role))
        return math.ceil(usage / FULL_KV_USAGE) if role == "decode" else 0

    def _is_strained(self, role: WorkerRole) -> bool:
        """Never while a worker starts, which may be the cure."""
        if not (seen := self._serving(role)) or None in self._pools[role]:
            return False
        if role == "decode":
            return fmean(worker.kv_usage for worker in seen) > FULL_KV_USAGE
        queued = fmean(worker.queued_prompt_tokens for worker in seen)
        return self.model.profile.step_s(tokens=queued) > self.model.targets.first_token_s
