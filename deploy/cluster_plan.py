"""Divides one machine among the workers of `up`. Pure: what the machine has comes in as arguments."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace

from ..common.address import ANY_PORT
from ..common.errors import SetupError
from ..common.messages import Role
from ..common.settings import DEFAULT_MEM_FRACTION, Backend, EngineSettings, WorkerSettings
from .reports import Gpu
from .up_settings import UpSettings

GIB = 2**30
GPU_OVERHEAD_BYTES = 3 * GIB  # a worker's CUDA context, graphs and activations, which no share covers


def plan_workers(
    settings: UpSettings, loopback: str, gpus: Sequence[Gpu], cores: int
) -> dict[str, WorkerSettings]:
    """Each worker's name and settings, prefill workers first. `gpus` is empty under `--device cpu`."""
    engines = _share_gpus(settings, gpus) if gpus else _share_cpu(settings, cores)
    workers: list[tuple[Role, int]] = [("prefill", index) for index in range(settings.prefill)]
    workers += [("decode", index) for index in range(settings.decode)]
    shared = WorkerSettings(**{each.name: getattr(settings, each.name) for each in fields(WorkerSettings)})
    shared = replace(
        shared,
        host=loopback,
        port=ANY_PORT,
        allow_unauthenticated=False,
        disaggregation_transfer_backend=_backend(settings, bool(gpus)),
    )
    of_role = {
        "prefill": replace(shared, disaggregation_transfer_port=ANY_PORT),
        "decode": replace(shared, disaggregation_bootstrap_port=None, disaggregation_control_port=ANY_PORT),
    }
    return {
        f"{role}-{index}": replace(of_role[role], disaggregation_mode=role, engine=engine)
        for (role, index), engine in zip(workers, engines, strict=True)
    }


def _backend(settings: UpSettings, on_gpus: bool) -> Backend:
    backend = settings.disaggregation_transfer_backend or ("cuda-ipc" if on_gpus else "tcp")
    if backend == "cuda-ipc" and not on_gpus:
        raise SetupError("cuda-ipc moves pages between GPUs, but the workers would run on the CPU; use tcp")
    return backend


def _share_cpu(settings: UpSettings, cores: int) -> list[EngineSettings]:
    engine, count = settings.engine, settings.prefill + settings.decode
    if engine.device == "cuda":
        raise SetupError("--device cuda was given, but torch sees no GPU; use --device cpu")
    # Prefill is bound by arithmetic and comes first, so it gets the cores that are left over.
    return [
        replace(
            engine,
            device="cpu",
            cpu_threads=engine.cpu_threads or max(1, cores // count + (index < cores % count)),
            mem_fraction_static=(engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cpu"]) / count,
        )
        for index in range(count)
    ]


def _share_gpus(settings: UpSettings, gpus: Sequence[Gpu]) -> list[EngineSettings]:
    engine = settings.engine
    if engine.base_gpu_id >= len(gpus):
        raise SetupError(f"--base-gpu-id is {engine.base_gpu_id}, but the last GPU is {len(gpus) - 1}")
    places = _place(settings.prefill, settings.decode, range(engine.base_gpu_id, len(gpus)))
    sharing = Counter(places)
    return [
        replace(
            engine,
            device="cuda",
            base_gpu_id=place,
            mem_fraction_static=_gpu_share(place, gpus[place], sharing[place], engine.mem_fraction_static),
        )
        for place in places
    ]


def _place(prefill: int, decode: int, gpu_ids: range) -> list[int]:
    """Each worker's GPU. Given two or more, the roles never share one, so that no prompt slows a stream."""
    gpu_ids = gpu_ids[: prefill + decode]
    if len(gpu_ids) == 1:
        return [gpu_ids[0]] * (prefill + decode)
    split = min(max(round(len(gpu_ids) * prefill / (prefill + decode)), 1), len(gpu_ids) - 1)
    pools = ((prefill, gpu_ids[:split]), (decode, gpu_ids[split:]))
    return [ids[index % len(ids)] for count, ids in pools for index in range(count)]


def _gpu_share(gpu_id: int, gpu: Gpu, workers: int, asked: float | None) -> float:
    """One worker's share of the GPU's total memory. A user who names the total knows the overhead best."""
    free = f"GPU {gpu_id} has {gpu.free_bytes / GIB:.1f} GiB free"
    if asked is not None:
        if asked * gpu.total_bytes > gpu.free_bytes:
            wanted = asked * gpu.total_bytes / GIB
            raise SetupError(f"--mem-fraction-static {asked} is {wanted:.1f} GiB, but {free}; lower it")
        return asked / workers
    room_bytes = gpu.free_bytes - workers * GPU_OVERHEAD_BYTES
    if room_bytes < workers * GIB / 2:
        raise SetupError(
            f"{free}, and each of its {workers} workers needs about {GPU_OVERHEAD_BYTES // GIB} GiB beyond "
            "its weights and KV pool; free it, start fewer workers, or set --mem-fraction-static"
        )
    return min(DEFAULT_MEM_FRACTION["cuda"], room_bytes / gpu.total_bytes) / workers
