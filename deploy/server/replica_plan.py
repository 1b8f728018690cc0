"""Divides a worker's devices among its replicas. Pure: what the machine has comes in as arguments."""

from dataclasses import replace

from ...common.config.server import DEFAULT_MEM_FRACTION, EngineSettings, WorkerSettings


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
