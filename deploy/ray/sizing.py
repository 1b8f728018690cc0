"""Gives the autoscaler the pool sizes for a load: `plan`'s estimate, corrected by a background simulation."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from ...common.errors import SetupError
from ..plan.profile import Profile
from ..plan.sizing import Load, Sizes, Slo, pool_sizes
from ..process.child import Child
from ..process.parent import Simulated

SIMULATION_TIMEOUT_S = 300.0
# A load that has changed by less than this share is not simulated again. A lower cache hit rate counts as 0.
_TOLERANCE = 0.1
_NO_CORRECTION = Sizes(0, 0)


class PoolSizer:
    """Computes the pool sizes that a load needs, without waiting for a simulation.

    It uses the queueing formulas, and adds the difference from them that the latest simulation found.
    """

    def __init__(self, profile: Profile, slo: Slo) -> None:
        self.profile, self.slo = profile, slo
        self._simulated: Load | None = None
        # The correction is a number of workers. A ratio would be multiplied by a surge.
        self._correction = _NO_CORRECTION

    def sizes(self, load: Load) -> Sizes:
        estimate = pool_sizes(self.profile, load, self.slo)
        return Sizes(*(max(1, size + more) for size, more in zip(estimate, self._correction, strict=True)))

    async def keep_corrected(
        self, latest: Callable[[], Load], window_s: float, log: Callable[[str], None]
    ) -> None:
        """Simulates the latest load again and again, until it is cancelled.

        It pauses for at least as long as each simulation took, so it uses at most half a core.
        """
        pause_s, last_error = window_s, None
        while True:
            await asyncio.sleep(pause_s)
            begun = time.monotonic()
            try:
                await self.correct(latest())
            except SetupError as error:
                if last_error != (last_error := str(error)):
                    log(f"scaling by the estimate alone: {error}")
            pause_s = max(window_s, time.monotonic() - begun)

    async def correct(self, load: Load) -> None:
        """Updates the correction by simulating this load, unless the load is close to the last one.

        After a `SetupError`, the estimate is used uncorrected until the load changes.
        """
        if load.cached_tokens < _TOLERANCE * load.prompt_tokens:
            load = replace(load, cached_tokens=0.0)
        if self._simulated and _are_close(load, self._simulated):
            return
        self._simulated, correction = load, _NO_CORRECTION
        try:
            if load.requests_per_s and load.prompt_tokens:
                found, estimate = await self._simulate(load), pool_sizes(self.profile, load, self.slo)
                # The simulation models cache hits as one shared prefix, which is the best case. So for a load
                # with hits, its result may add workers to the estimate, but never remove any.
                min_correction = 0 if load.cached_tokens else -sum(estimate)
                correction = Sizes(
                    max(min_correction, found.prefill - estimate.prefill),
                    max(min_correction, found.decode - estimate.decode),
                )
        finally:
            self._correction = correction

    async def _simulate(self, load: Load) -> Simulated:
        arguments = self.profile, load, self.slo
        child = Child("the simulation", "ray.simulation_process", arguments, on_progress=lambda _: None)
        try:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(child.ready(Simulated), SIMULATION_TIMEOUT_S)
            raise SetupError(f"the simulation takes over {SIMULATION_TIMEOUT_S:g} s")
        finally:
            await child.stop()


def _are_close(one: Load, other: Load) -> bool:
    def figures(load: Load) -> tuple[float, ...]:
        computed = load.prompt_tokens - load.cached_tokens
        return load.requests_per_s, load.prompt_tokens, computed, load.output_tokens

    pairs = zip(figures(one), figures(other), strict=True)
    return all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs)
