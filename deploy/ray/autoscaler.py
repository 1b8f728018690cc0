"""Decides the pool sizes from the router's traffic, using the cost model of `twostroke plan`.

It does no I/O. `workers.py` feeds it the router's reports, and applies its decisions.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...common.protocol.registration import WorkerRole
from ...common.protocol.scaling import ROLES, Sighting, Traffic
from ..plan.profile import Profile
from ..plan.sizing import Load, Slo
from .settings import RaySettings
from .sizing import PoolSizer

SHRINK_AFTER_WINDOWS = 10
FULL_KV_USAGE = 0.9

PoolSizes = Mapping[WorkerRole, int]


@dataclass(frozen=True)
class Decision:
    """New pool sizes, with the reasons for the log."""

    sizes: dict[WorkerRole, int]  # only for the pools that change
    load: Load
    overloaded: tuple[WorkerRole, ...]

    def __str__(self) -> str:
        load, sizes = self.load, " and ".join(f"{size} {role}" for role, size in self.sizes.items())
        return (
            f"{sizes} worker(s), for {load.requests_per_s:.3g} requests/s of {load.prompt_tokens:.0f} "
            f"prompt and {load.output_tokens:.0f} output tokens"
            + "".join(f"; the {role} pool is overloaded" for role in self.overloaded)
        )


class Autoscaler:
    """Chooses the number of prefill and decode workers from the traffic of the last `--scale-window-secs`.

    It grows a pool at once, but shrinks it only to the largest size that it needed in the last ten windows.
    """

    def __init__(self, profile: Profile, settings: RaySettings, replicas: int) -> None:
        self.sizer = PoolSizer(profile, Slo(settings.first_token_limit_ms / 1e3, settings.gap_limit_ms / 1e3))
        self._settings, self._replicas = settings, replicas
        self._window_s = settings.scale_window_secs
        self._traffic: deque[tuple[float, Traffic]] = deque()
        self._pools: Mapping[WorkerRole, Sequence[Sighting | None]] = dict.fromkeys(ROLES, ())
        self._overloaded_since: dict[WorkerRole, float] = {}
        self._last_needed_at: dict[WorkerRole, dict[int, float]] = {role: {} for role in ROLES}  # by size
        self._sizes: dict[WorkerRole, int] = {}
        self._requested: dict[WorkerRole, int] = {}
        self._single_steps_until = self._paused_until = -math.inf

    def observe(
        self, now: float, traffic: Traffic, pools: Mapping[WorkerRole, Sequence[Sighting | None]]
    ) -> None:
        """Records one report of the router. In `pools`, None stands for a worker that is still starting."""
        self._traffic.append((now, traffic))
        self._drop_old_traffic(now)
        self._pools = pools
        for role in ROLES:
            if self._is_overloaded(role):
                self._overloaded_since.setdefault(role, now)
            else:
                self._overloaded_since.pop(role, None)

    def decide(self, now: float, sizes: PoolSizes) -> Decision | None:
        """Returns the pools that should change from their current `sizes`, or None if none should."""
        load = self.load(now)
        engines = self.sizer.sizes(load)
        overloaded = tuple(
            role for role in ROLES if now - self._overloaded_since.get(role, now) >= self._window_s
        )
        wanted = {}
        for role in ROLES:
            needed = max(math.ceil(getattr(engines, role) / self._replicas), self._settings.bounds(role)[0])
            cordoned = sum(worker.is_cordoned for worker in self._pools[role] if worker)
            # The estimate rests on averages and a profile, so the workers' real state can raise it.
            needed = max(needed + cordoned, min(sizes[role], self._workers_for_kv_usage(role) + cordoned))
            needed = max(needed, sizes[role] + 1) if role in overloaded else needed
            wanted[role] = self._delay_shrinking(now, role, sizes[role], needed)
        self._requested = self._limit_growth(now, sizes, wanted)
        return Decision(self._requested, load, overloaded) if self._requested else None

    def on_placement_failed(self, now: float) -> None:
        """Backs off for one window, because Ray had no resources for the last decision.

        The pools then grow by one worker at a time. If even one worker did not fit, they do not grow at all.
        """
        growth = sum(max(0, size - self._sizes[role]) for role, size in self._requested.items())
        self._single_steps_until = now + self._window_s
        if growth <= 1:
            self._paused_until = now + self._window_s

    def load(self, now: float) -> Load:
        """Returns the mean load of the last window.

        The time before the first traffic counts as idle, so that a single request does not look like a surge.
        """
        self._drop_old_traffic(now)

        def total(name: str) -> int:
            return sum(getattr(traffic, name) for _, traffic in self._traffic)

        requests, begun = total("requests"), total("begun")
        prompt_tokens = total("prompt_tokens") / max(1, requests)
        cached_tokens = min(prompt_tokens, total("cached_tokens") / max(1, begun))
        # When arrivals drop, most output tokens belong to earlier requests, so their mean needs a cap.
        longest = max((traffic.longest_output for _, traffic in self._traffic), default=0)
        output_tokens = min(longest, total("output_tokens") / max(1, begun))
        return Load(requests / self._window_s, prompt_tokens, output_tokens, cached_tokens)

    def _delay_shrinking(self, now: float, role: WorkerRole, size: int, needed: int) -> int:
        """Returns the size that the pool should have now, within its bounds and given its recent needs."""
        needs = self._last_needed_at[role]
        if size != self._sizes.get(role) and size != self._requested.get(role):  # It was set by hand.
            needs.clear()
            needs[size] = now
        self._sizes[role] = size
        _, high = self._settings.bounds(role)
        needed = min(needed, high)
        needs[needed] = now
        recent = max(each for each, at in needs.items() if now - at < SHRINK_AFTER_WINDOWS * self._window_s)
        return max(needed, min(size, recent, high))

    def _limit_growth(self, now: float, sizes: PoolSizes, wanted: PoolSizes) -> dict[WorkerRole, int]:
        """Returns the changes to request, with growth limited after a failed placement."""
        changes = {role: wanted[role] for role in ROLES if wanted[role] < sizes[role]}
        growing = [role for role in ROLES if wanted[role] > sizes[role]]
        if not growing or (now < self._paused_until and not changes):
            return changes
        if now >= self._single_steps_until:
            return changes | {role: wanted[role] for role in growing}
        neediest = max(growing, key=lambda role: wanted[role] / max(1, sizes[role]))
        return changes | {neediest: sizes[neediest] + 1}

    def _drop_old_traffic(self, now: float) -> None:
        while self._traffic and self._traffic[0][0] <= now - self._window_s:
            self._traffic.popleft()

    def _serving(self, role: WorkerRole) -> list[Sighting]:
        return [worker for worker in self._pools[role] if worker and worker.takes_requests]

    def _workers_for_kv_usage(self, role: WorkerRole) -> int:
        """Returns the fewest workers whose KV caches hold what is in use. A smaller pool would regrow."""
        usage = sum(worker.kv_usage for worker in self._serving(role))
        return math.ceil(usage / FULL_KV_USAGE) if role == "decode" else 0

    def _is_overloaded(self, role: WorkerRole) -> bool:
        """Returns whether decode's KV caches are full, or prefill's queue alone breaks the TTFT limit.

        A pool does not count as overloaded while one of its workers is starting, since that one may be
        enough.
        """
        if not (seen := self._serving(role)) or None in self._pools[role]:
            return False
        if role == "decode":
            return fmean(worker.kv_usage for worker in seen) > FULL_KV_USAGE
        queued = fmean(worker.queued_prompt_tokens for worker in seen)
        return self.sizer.profile.step_s(tokens=queued) > self.sizer.slo.ttft_s
