"""The router's `/health_generate`, which tries each model by itself."""

import asyncio
from functools import partial

from ..common.api.backend import count_tokens
from ..common.api.errors import ApiError
from ..common.api.status_routes import GenerationProbe
from .routing.model_names import Scope
from .workers.connections import Cluster


class ModelProbes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._placer = cluster.dispatcher.placer
        self._probes: dict[Scope, GenerationProbe] = {}

    async def check(self, name: str | None) -> None:
        """Raises a 503 unless the model of that name makes a token. Without a name, any model will do.

        The first token ends the wait, so that one stuck model cannot make a load balancer drop the router.
        """
        names = self._placer.names
        scopes = [names.resolve(name)] if name else names.groups()
        checks = [asyncio.create_task(self._problem_of(scope)) for scope in scopes]
        problems = []
        try:
            for check in asyncio.as_completed(checks):
                if (problem := await check) is None:
                    return
                problems.append(problem)
        finally:
            for task in checks:
                task.cancel()
        raise ApiError(503, "; ".join(problems))

    async def _problem_of(self, scope: Scope) -> str | None:
        if scope not in self._probes:
            self._probes[scope] = GenerationProbe(
                self._cluster.dispatcher,
                partial(self._count_tokens, scope),
                self._cluster.settings.health_generate_timeout,
                partial(self._placer.model_of, scope),
            )
        try:
            await self._probes[scope].check()
        except ApiError as error:
            return str(error)
        return None

    async def _count_tokens(self, scope: Scope) -> int:
        """Prefill's tokens say nothing of hand-offs, so they count only if there is no decode worker."""
        workers = self._placer.names.workers_of(scope)
        engines = self._cluster.engines("decode", workers) or self._cluster.engines(None, workers)
        return await count_tokens(engines, with_prompts=False)
