"""The engine processes of one worker: one for each replica.

Divides a worker's devices among its replicas. Pure: what the machine has comes in as arguments.
"""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import replace

from ...common.config.engine import DEFAULT_MEM_FRACTION, EngineSettings
from ...common.config.server import WorkerSettings
from ...common.protocol.worker_info import WorkerInfo
from ..process.child import Child, probe_gpus, unless_one_exits
from ..process.environment import usable_cores
from ..process.parent import EngineReady


def plan_replicas(settings: WorkerSettings, on_gpus: bool, cores: int) -> list[WorkerSettings]:
    """Each replica's settings, which are those of a worker by itself."""
    engine, count = settings.engine, settings.dp_size
    return [
        replace(
            settings,
            dp_size=1,
            engine=replace(
                engine,
                device="cuda" if on_gpus else "cpu",
                base_gpu_id=engine.base_gpu_id + rank * engine.ranks * engine.gpu_id_step,
                cpu_threads=threads,
                mem_fraction_static=_memory_share(engine, count, on_gpus),
            ),
        )
        for rank, threads in enumerate(divide_threads(engine.cpu_threads or cores, count))
    ]


def divide_threads(threads: int, count: int) -> list[int]:
    """Each gets at least one, and the first get those that are left over."""
    return [max(1, threads // count + (index < threads % count)) for index in range(count)]


def _memory_share(engine: EngineSettings, count: int, on_gpus: bool) -> float | None:
    has_own_gpus = on_gpus and engine.gpu_id_step > 0
    is_sized_in_tokens = engine.mem_fraction_static is None and engine.max_total_tokens is not None
    if has_own_gpus or is_sized_in_tokens:
        return engine.mem_fraction_static
    return (engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cuda" if on_gpus else "cpu"]) / count


class Engines:
    def __init__(self, on_progress: Callable[[str], None]) -> None:
        self.exits: list[asyncio.Task[str]] = []  # each says why its engine ended
        self._on_progress = on_progress
        self._children: list[Child] = []

    async def start(self, settings: WorkerSettings) -> None:
        if settings.dp_size == 1:
            self._children = [Child("the engine", "worker.main", settings, on_progress=self._on_progress)]
        else:
            for rank, replica in enumerate(plan_replicas(settings, await _on_gpus(settings), usable_cores())):
                self._children.append(self._start_replica(f"replica {rank}", replica))
        self.exits = [asyncio.create_task(child.ended()) for child in self._children]

    async def ready(self) -> list[WorkerInfo]:
        """Raises as soon as one fails, even if it was ready and another still loads."""

        async def each_ready() -> list[WorkerInfo]:
            return [(await child.ready(EngineReady)).info for child in self._children]

        return await unless_one_exits(self.exits, each_ready())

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
