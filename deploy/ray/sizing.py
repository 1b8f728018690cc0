"""The sizes that `plan` would give a load: its estimate at once, which its simulation then corrects."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from ...common.errors import SetupError
from ..plan.profile import Profile
from ..plan.sizing import Load, Sizes, Targets, pool_sizes
from ..process.child import Child
from ..process.parent import Simulated

LONGEST_SIMULATION_S = 300.0
_TOLERANCE = 0.1  # a load that has moved by less is not simulated again, and fewer cache hits do not count
_NO_CORRECTION = Sizes(0, 0)


class Model:
    def __init__(self, profile: Profile, targets: Targets) -> None:
        self.profile, self.targets = profile, targets
        self._simulated: Load | None = None
        # In workers and not as a ratio, which a surge would multiply.
        self._correction = _NO_CORRECTION

    def sizes(self, load: Load) -> Sizes:
        estimate = pool_sizes(self.profile, load, self.targets)
        return Sizes(*(max(1, size + more) for size, more in zip(estimate, self._correction, strict=True)))

    async def keep_corrected(
        self, latest: Callable[[], Load], window_s: float, log: Callable[[str], None]
    ) -> None:
        """It rests for as long as it has worked, so that it takes half a core at most."""
        rest_s, told = window_s, None
        while True:
            await asyncio.sleep(rest_s)
            begun = time.monotonic()
            try:
                await self.correct(latest())
            except SetupError as error:
                if told != (told := str(error)):
                    log(f"scaling by the estimate alone: {error}")
            rest_s = max(window_s, time.monotonic() - begun)

    async def correct(self, load: Load) -> None:
        """After a `SetupError`, the estimate stands alone until the load has moved."""
        if load.cached_tokens < _TOLERANCE * load.prompt_tokens:
            load = replace(load, cached_tokens=0.0)
        if self._simulated and _are_alike(load, self._simulated):
            return
        self._simulated, correction = load, _NO_CORRECTION
        try:
            if load.requests_per_s and load.prompt_tokens:
                found, estimate = await self._simulate(load), pool_sizes(self.profile, load, self.targets)
                # One prefix for all is the best that cache hits can be, so they may spare no worker.
                least = 0 if load.cached_tokens else -sum(estimate)
                correction = Sizes(
                    max(least, found.prefill - estimate.prefill), max(least, found.decode - estimate.decode)
                )
        finally:
            self._correction = correction

    async def _simulate(self, load: Load) -> Simulated:
        question = self.profile, load, self.targets
        child = Child("the simulation", "ray.simulation_process", question, on_progress=lambda _: None)
        try:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(child.ready(Simulated), LONGEST_SIMULATION_S)
            raise SetupError(f"the simulation takes over {LONGEST_SIMULATION_S:g} s")
        finally:
            await child.stop()


def _are_alike(one: Load, other: Load) -> bool:
    def figures(load: Load) -> tuple[float, ...]:
        computed = load.prompt_tokens - load.cached_tokens
        return load.requests_per_s, load.prompt_tokens, computed, load.output_tokens

    pairs = zip(figures(one), figures(other), strict=True)
    return all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs)
