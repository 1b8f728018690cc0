"""Starts the engine processes of a worker, one for each DP replica, and divides the devices among them."""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ...common.cgroups import host_memory
from ...common.config.engine import DEFAULT_MEM_FRACTION, EngineSettings
from ...common.config.server import WorkerSettings
from ...common.protocol.worker_info import WorkerInfo
from ..process.child import Child, probe_gpus, unless_one_exits
from ..process.environment import usable_cores
from ..process.parent import EngineReady

AnyWorkerSettings = TypeVar("AnyWorkerSettings", bound=WorkerSettings)


def plan_replicas(settings: WorkerSettings, on_gpus: bool, cores: int) -> list[WorkerSettings]:
    """Returns each replica's settings, as those of a worker with `--dp-size 1`."""
    engine, count = settings.engine, settings.dp_size
    fraction = _mem_fraction(engine, count, on_gpus)
    shared = replace(engine, device="cuda" if on_gpus else "cpu", mem_fraction_static=fraction)
    replicas = []
    for rank, threads in enumerate(divide_threads(engine.cpu_threads or cores, count)):
        first_gpu = engine.base_gpu_id + rank * engine.ranks * engine.gpu_id_step
        replicas.append(replace(shared, base_gpu_id=first_gpu, cpu_threads=threads))
    return [replace(settings, dp_size=1, engine=replica) for replica in replicas]


def within_free_ram(settings: AnyWorkerSettings) -> AnyWorkerSettings:
    """Lowers `--mem-fraction-static` to the share of the RAM that is free, before CPU engines divide it.

    Engines that start together would otherwise each count on the same free memory.
    """
    engine, (free, total) = settings.engine, host_memory()
    if free >= (engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cpu"]) * total:
        return settings
    return replace(settings, engine=replace(engine, mem_fraction_static=max(1, free) / total))


def divide_threads(threads: int, count: int) -> list[int]:
    """Divides threads into `count` parts of at least one. The first parts get the remainder."""
    return [max(1, threads // count + (index < threads % count)) for index in range(count)]


def _mem_fraction(engine: EngineSettings, count: int, on_gpus: bool) -> float | None:
    """Returns one replica's `mem_fraction_static`. Replicas divide it only if they share a device."""
    has_own_gpus = on_gpus and engine.gpu_id_step > 0
    is_sized_in_tokens = engine.mem_fraction_static is None and engine.max_total_tokens is not None
    if has_own_gpus or is_sized_in_tokens:
        return engine.mem_fraction_static
    return (engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cuda" if on_gpus else "cpu"]) / count


class EngineProcesses:
    """The engine processes that a worker's API server runs as children."""

    def __init__(self, on_progress: Callable[[str], None]) -> None:
        self.exits: list[asyncio.Task[str]] = []  # Each result says why that engine exited.
        self._on_progress = on_progress
        self._children: list[Child] = []

    async def start(self, settings: WorkerSettings) -> None:
        if settings.dp_size == 1:
            self._children = [Child("the engine", "worker.main", settings, on_progress=self._on_progress)]
        else:
            on_gpus = await _uses_gpus(settings)
            settings = settings if on_gpus else within_free_ram(settings)
            for rank, replica in enumerate(plan_replicas(settings, on_gpus, usable_cores())):
                self._children.append(self._start_replica(f"replica {rank}", replica))
        self.exits = [asyncio.create_task(child.ended()) for child in self._children]

    async def ready(self) -> list[WorkerInfo]:
        """Waits for every engine to load. Raises as soon as any engine exits, even one that was ready."""

        async def each_ready() -> list[WorkerInfo]:
            return [info for child in self._children for info in (await child.ready(EngineReady)).infos]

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


async def _uses_gpus(settings: WorkerSettings) -> bool:
    if settings.engine.device != "auto":
        return settings.engine.device == "cuda"
    return bool((await probe_gpus()).gpus)
