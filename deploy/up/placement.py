"""Divides one machine among the workers of `up`. Pure: what the machine has comes in as arguments."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import permutations, product

from ...common.config.engine import DEFAULT_MEM_FRACTION, EngineSettings
from ...common.config.server import Backend, WorkerSettings
from ...common.errors import SetupError
from ...common.net.address import ANY_PORT
from ...common.protocol.engine import Role
from ..process.parent import Gpu
from ..server.replicas import divide_threads
from .settings import UpSettings

GIB = 2**30
GPU_OVERHEAD_BYTES = 3 * GIB  # a process's CUDA context, graphs and activations, which no share covers


def plan_workers(
    settings: UpSettings, loopback: str, gpus: Sequence[Gpu], cores: int
) -> dict[str, WorkerSettings]:
    """Each worker's name and settings, prefill workers first. `gpus` is empty under `--device cpu`."""
    if reason := settings.allowed_peers.refusal(loopback):
        raise SetupError(f"the workers of `up` meet on loopback, but {reason}; add it, or leave the flag out")
    if settings.engine.enable_pdmux or _divides_one_gpu(settings, gpus):
        (engine,) = _share_gpus(settings, gpus, 0, 1) if gpus else _share_cpu(settings, cores, 1)
        shared = replace(settings, allow_unauthenticated=False)
        return {"worker": worker_settings(shared, "null", loopback, replace(engine, enable_pdmux=True))}
    prefill, decode = settings.pools
    engines = (
        _share_gpus(settings, gpus, prefill, decode)
        if gpus
        else _share_cpu(settings, cores, prefill + decode)
    )
    workers: list[tuple[Role, int]] = [("prefill", index) for index in range(prefill)]
    workers += [("decode", index) for index in range(decode)]
    backend = _backend(settings, gpus, engines)
    shared = replace(settings, allow_unauthenticated=False, disaggregation_transfer_backend=backend)
    return {
        f"{role}-{index}": worker_settings(shared, role, loopback, engine)
        for (role, index), engine in zip(workers, engines, strict=True)
    }


def worker_settings(settings: UpSettings, role: Role, host: str, engine: EngineSettings) -> WorkerSettings:
    """What one worker gets of `up`'s flags, on a free port of that host."""
    engine = engine.without_speculation() if role == "prefill" else engine
    values = {each.name: getattr(settings, each.name) for each in fields(WorkerSettings)}
    values |= {"host": host, "port": ANY_PORT, "disaggregation_mode": role, "engine": engine}
    values |= {"ssl_certfile": None, "ssl_keyfile": None}  # the certificate is the router's
    return WorkerSettings(**values)


def gpus_of(worker: WorkerSettings, first: int) -> range:
    """The GPUs that all the ranks of all its replicas use together."""
    step, ranks = worker.engine.gpu_id_step, worker.engine.ranks * worker.dp_size
    return range(first, first + ranks * step, step) if step else range(first, first + 1)


def pdmux_candidate_gpu(settings: UpSettings) -> int | None:
    """The GPU that gets two lanes if it is the last and divides well. None if the flags alone decide.

    Steps outside graphs would stall streams, and a long prompt that is never split is such a step.
    """
    engine = settings.engine
    has_no_graphs = engine.disable_cuda_graph or engine.debug_tensor_dump_output_folder
    needs_eager_steps = has_no_graphs or engine.chunked_prefill_size == -1
    needs_pools = settings.disaggregation_flag or needs_eager_steps or engine.ranks * settings.dp_size > 1
    return None if needs_pools or engine.enable_pdmux else engine.base_gpu_id


def _divides_one_gpu(settings: UpSettings, gpus: Sequence[Gpu]) -> bool:
    """There, two lanes have more goodput than two processes."""
    return pdmux_candidate_gpu(settings) == len(gpus) - 1 and gpus[-1].supports_pdmux


def _backend(settings: UpSettings, gpus: Sequence[Gpu], engines: Sequence[EngineSettings]) -> Backend:
    named, obstacle = settings.disaggregation_transfer_backend, _obstacle_to_cuda_ipc(settings, gpus, engines)
    if named == "cuda-ipc" and obstacle:
        raise SetupError(
            f"--disaggregation-transfer-backend cuda-ipc cannot work, because {obstacle}; "
            "leave the flag out, or use tcp"
        )
    return named or ("tcp" if obstacle else "cuda-ipc")


def _obstacle_to_cuda_ipc(
    settings: UpSettings, gpus: Sequence[Gpu], engines: Sequence[EngineSettings]
) -> str | None:
    """Workers can switch roles, so every rank of a worker must be able to map every other worker's pools."""
    if not gpus:
        return "the workers would run on the CPU"
    for first, second in permutations([gpus_of(settings, engine.base_gpu_id) for engine in engines], 2):
        for writer, owner in product(first, second):
            if owner in gpus[owner].unreachable_by_ipc:
                return (
                    f"tensors on GPU {owner} cannot be shared between processes, as when "
                    "PYTORCH_CUDA_ALLOC_CONF turns expandable_segments on"
                )
            if owner in gpus[writer].unreachable_by_ipc:
                return f"GPU {writer} has no peer access to GPU {owner}"
    return None


def _share_cpu(settings: UpSettings, cores: int, count: int) -> list[EngineSettings]:
    engine = settings.engine
    if engine.device == "cuda":
        raise SetupError("--device cuda was given, but torch sees no GPU; use --device cpu")
    # Prefill is bound by arithmetic and comes first, so it gets the cores that are left over.
    return [
        replace(
            engine,
            device="cpu",
            cpu_threads=engine.cpu_threads or threads,
            mem_fraction_static=(engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cpu"]) / count,
        )
        for threads in divide_threads(cores, count)
    ]


def _share_gpus(settings: UpSettings, gpus: Sequence[Gpu], prefill: int, decode: int) -> list[EngineSettings]:
    engine = settings.engine
    if engine.base_gpu_id >= len(gpus):
        raise SetupError(f"--base-gpu-id is {engine.base_gpu_id}, but the last GPU is {len(gpus) - 1}")
    span = gpus_of(settings, 0)
    firsts = range(engine.base_gpu_id, len(gpus) - span[-1], len(span) * span.step)
    if not firsts:
        needed = ", ".join(map(str, gpus_of(settings, engine.base_gpu_id)))
        raise SetupError(
            f"with {engine.ranks_as_flags} and --dp-size {settings.dp_size} a worker needs the GPUs "
            f"{needed}, but the last is {len(gpus) - 1}; lower them, or share one GPU with --gpu-id-step 0"
        )
    places = _place(prefill, decode, firsts)
    sharing = Counter(places)
    ranks_on_a_gpu = engine.ranks * settings.dp_size // len(span)

    def share(place: int) -> float:
        processes, asked = sharing[place] * ranks_on_a_gpu, engine.mem_fraction_static
        totals = (_gpu_total(gpu_id, gpus[gpu_id], processes, asked) for gpu_id in gpus_of(settings, place))
        return min(totals) / sharing[place]

    return [replace(engine, device="cuda", base_gpu_id=at, mem_fraction_static=share(at)) for at in places]


def _place(prefill: int, decode: int, gpu_ids: range) -> list[int]:
    """Each worker's first GPU. Given a choice, the roles never share, so that no prompt slows a stream."""
    gpu_ids = gpu_ids[: prefill + decode]
    if len(gpu_ids) == 1:
        return [gpu_ids[0]] * (prefill + decode)
    split = min(max(round(len(gpu_ids) * prefill / (prefill + decode)), 1), len(gpu_ids) - 1)
    pools = ((prefill, gpu_ids[:split]), (decode, gpu_ids[split:]))
    return [ids[index % len(ids)] for count, ids in pools for index in range(count)]


def _gpu_total(gpu_id: int, gpu: Gpu, processes: int, asked: float | None) -> float:
    """The share of a GPU's memory that its workers divide. A user who names it knows the overhead best."""
    free = f"GPU {gpu_id} has {gpu.free_bytes / GIB:.1f} GiB free"
    if asked is not None:
        if asked * gpu.total_bytes > gpu.free_bytes:
            wanted = asked * gpu.total_bytes / GIB
            raise SetupError(f"--mem-fraction-static {asked} is {wanted:.1f} GiB, but {free}; lower it")
        return asked
    room_bytes = gpu.free_bytes - processes * GPU_OVERHEAD_BYTES
    if room_bytes < processes * GIB / 2:
        raise SetupError(
            f"{free}, and each of its {processes} engine processes needs about "
            f"{GPU_OVERHEAD_BYTES // GIB} GiB beyond its weights and KV pool; "
            "free it, start fewer workers, or set --mem-fraction-static"
        )
    return min(DEFAULT_MEM_FRACTION["cuda"], room_bytes / gpu.total_bytes)
