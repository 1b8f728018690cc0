"""The engine processes of one worker: one for each replica."""

import asyncio
import sys
from collections.abc import Callable

from ...common.config.server import WorkerSettings
from ...common.protocol.engine import WorkerInfo
from ..process.child import Child, probe_gpus, unless_one_ends
from ..process.environment import usable_cores
from ..process.reports import EngineReady
from .replica_plan import plan_replicas


class Engines:
    def __init__(self, on_progress: Callable[[str], None]) -> None:
        self.endings: list[asyncio.Task[str]] = []  # each says why its engine ended
        self._on_progress = on_progress
        self._children: list[Child] = []

    async def start(self, settings: WorkerSettings) -> None:
        if settings.dp_size == 1:
            self._children = [Child("the engine", "worker.main", settings, on_progress=self._on_progress)]
        else:
            for rank, replica in enumerate(plan_replicas(settings, await _on_gpus(settings), usable_cores())):
                self._children.append(self._start_replica(f"replica {rank}", replica))
        self.endings = [asyncio.create_task(child.ended()) for child in self._children]

    async def ready(self) -> list[WorkerInfo]:
        """Raises as soon as one fails, even if it was ready and another still loads."""

        async def each_ready() -> list[WorkerInfo]:
            return [(await child.ready(EngineReady)).info for child in self._children]

        return await unless_one_ends(self.endings, each_ready())

    async def stop(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._children))

    def _start_replica(self, name: str, settings: WorkerSettings) -> Child:
        return Child(
            f"the engine of {name}",
            "worker.main",
            settings,
            on_progress=lambda text: self._on_progress(f"{name}: {text}"),
            on_output=lambda line: sys.stderr.writelines([f"{name} | {line}\n"]),
        )


async def _on_gpus(settings: WorkerSettings) -> bool:
    if settings.engine.device != "auto":
        return settings.engine.device == "cuda"
    return bool((await probe_gpus()).gpus)
