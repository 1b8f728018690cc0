"""Implements the router's `/health_generate`, which checks that a model can generate tokens.

`app.py` passes `ModelProbes.check` to the status routes. There is one `GenerationProbe` for each `Scope`. A
scope selects the workers that may serve a request: it is a served model name, or None for all workers that
were started without `--served-model-name` (see `routing/model_names.py`).
"""

from functools import partial

from ..common.api.backend import count_tokens
from ..common.api.errors import first_success
from ..common.api.status_routes import GenerationProbe
from .routing.model_names import Scope
from .workers.connections import Cluster


class ModelProbes:
    """Checks that the router's models can generate tokens."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._placer = cluster.dispatcher.placer
        self._probes: dict[Scope, GenerationProbe] = {}

    async def check(self, name: str | None) -> None:
        """Raises a 503 unless the named model generates a token. Without a name, any one model is enough.

        The first token ends the wait, so one stuck model cannot make a load balancer drop the whole router.
        """
        names = self._placer.names
        await first_success(map(self._check_scope, [names.resolve(name)] if name else names.groups()))

    async def _check_scope(self, scope: Scope) -> None:
        if scope not in self._probes:
            self._probes[scope] = GenerationProbe(
                self._cluster.dispatcher,
                partial(self._count_tokens, scope),
                self._cluster.settings.health_generate_timeout,
                partial(self._placer.model_of, scope),
            )
        await self._probes[scope].check()

    async def _count_tokens(self, scope: Scope) -> int:
        """Returns how many tokens the scope's workers have generated for all traffic, not only for probes.

        The probe takes a rise in this count as proof of health. Only decode workers are counted, because a
        prefill worker samples first tokens even while every hand-off fails. Prefill workers are counted
        instead if no decode worker is reachable, since they then serve whole requests.
        """
        workers = self._placer.names.workers_of(scope)
        engines = self._cluster.engines("decode", workers) or self._cluster.engines(None, workers)
        return await count_tokens(engines, with_prompts=False)
