"""Implements the router's `/health_generate`, with one `GenerationProbe` for each model."""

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
        """Counts the decode workers' tokens.

        Prefill's prove no hand-off, so they count only if it serves alone.
        """
        workers = self._placer.names.workers_of(scope)
        engines = self._cluster.engines("decode", workers) or self._cluster.engines(None, workers)
        return await count_tokens(engines, with_prompts=False)
