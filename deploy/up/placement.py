"""Assigns GPUs, cores and memory to the local workers of `up`, and chooses their KV transfer backend.

The functions are pure: the caller probes the machine and passes in what it found.
"""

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
# The CUDA context, CUDA graphs and activations of one process. They are outside --mem-fraction-static.
GPU_OVERHEAD_BYTES = 3 * GIB


def plan_workers(
    settings: UpSettings, loopback: str, gpus: Sequence[Gpu], cores: int
) -> dict[str, WorkerSettings]:
    """Returns each worker's settings by its name, prefill workers first. `gpus` is empty on the CPU."""
    if reason := settings.allowed_peers.refusal(loopback):
        raise SetupError(f"the workers of `up` use loopback, but {reason}; add it, or leave the flag out")
    if settings.engine.enable_pdmux or _should_use_pdmux(settings, gpus):
        (engine,) = _place_engines(settings, gpus, cores, 0, 1)
        shared = replace(settings, allow_unauthenticated=False)
        return {"worker": worker_settings(shared, "null", loopback, replace(engine, enable_pdmux=True))}
    prefill, decode = settings.pools
    engines = _place_engines(settings, gpus, cores, prefill, decode)
    workers: list[tuple[Role, int]] = [("prefill", index) for index in range(prefill)]
    workers += [("decode", index) for index in range(decode)]
    backend = _choose_backend(settings, gpus, engines)
    shared = replace(settings, allow_unauthenticated=False, disaggregation_transfer_backend=backend)
    return {
        f"{role}-{index}": worker_settings(shared, role, loopback, engine)
        for (role, index), engine in zip(workers, engines, strict=True)
    }


def worker_settings(settings: UpSettings, role: Role, host: str, engine: EngineSettings) -> WorkerSettings:
    """Returns the settings of one worker, which listens on a free port of `host`."""
    engine = engine.for_prefill() if role == "prefill" else engine
    values = {each.name: getattr(settings, each.name) for each in fields(WorkerSettings)}
    values |= {"host": host, "port": ANY_PORT, "disaggregation_mode": role, "engine": engine}
    values |= {"ssl_certfile": None, "ssl_keyfile": None}  # Only the router serves HTTPS.
    return WorkerSettings(**values)


def gpus_of(worker: WorkerSettings, first: int) -> range:
    """Returns the GPUs of all ranks of all replicas of a worker whose first GPU is `first`."""
    step, ranks = worker.engine.gpu_id_step, worker.engine.ranks * worker.dp_size
    return range(first, first + ranks * step, step) if step else range(first, first + 1)


def pdmux_candidate_gpu(settings: UpSettings) -> int | None:
    """Returns the GPU on which `up` may choose pdmux by itself, or None if the flags already decide.

    pdmux is not chosen without CUDA graphs or chunked prefill, because long eager steps would stall the
    decode requests.
    """
    engine = settings.engine
    has_no_graphs = engine.disable_cuda_graph or engine.debug_tensor_dump_output_folder
    needs_eager_steps = has_no_graphs or engine.chunked_prefill_size == -1
    needs_pools = settings.disaggregation_flag or needs_eager_steps or engine.ranks * settings.dp_size > 1
    return None if needs_pools or engine.enable_pdmux else engine.base_gpu_id


def _should_use_pdmux(settings: UpSettings, gpus: Sequence[Gpu]) -> bool:
    """On a single GPU that supports it, one pdmux worker has more goodput than two worker processes."""
    return pdmux_candidate_gpu(settings) == len(gpus) - 1 and gpus[-1].supports_pdmux


def _choose_backend(settings: UpSettings, gpus: Sequence[Gpu], engines: Sequence[EngineSettings]) -> Backend:
    """Returns the backend that the user named, or else cuda-ipc if it can work, or else tcp."""
    requested, problem = settings.disaggregation_transfer_backend, _cuda_ipc_problem(settings, gpus, engines)
    if requested == "cuda-ipc" and problem:
        raise SetupError(
            f"--disaggregation-transfer-backend cuda-ipc cannot work, because {problem}; "
            "leave the flag out, or use tcp"
        )
    return requested or ("tcp" if problem else "cuda-ipc")


def _cuda_ipc_problem(
    settings: UpSettings, gpus: Sequence[Gpu], engines: Sequence[EngineSettings]
) -> str | None:
    """Returns why CUDA IPC cannot work between these workers, or None if it can.

    Workers can switch roles, so every rank of each worker must be able to map every other worker's KV pools.
    """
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


def _place_engines(
    settings: UpSettings, gpus: Sequence[Gpu], cores: int, prefill: int, decode: int
) -> list[EngineSettings]:
    """Returns each worker's engine settings, with its part of the GPUs or of the CPU's cores and memory."""
    if gpus:
        return _place_on_gpus(settings, gpus, prefill, decode)
    engine, count = settings.engine, prefill + decode
    if engine.device == "cuda":
        raise SetupError("--device cuda was given, but torch sees no GPU; use --device cpu")
    # Prefill is compute-bound, and its workers come first, so they get any cores that are left over.
    return [
        replace(
            engine,
            device="cpu",
            cpu_threads=engine.cpu_threads or threads,
            mem_fraction_static=(engine.mem_fraction_static or DEFAULT_MEM_FRACTION["cpu"]) / count,
        )
        for threads in divide_threads(cores, count)
    ]


def _place_on_gpus(
    settings: UpSettings, gpus: Sequence[Gpu], prefill: int, decode: int
) -> list[EngineSettings]:
    engine = settings.engine
    if engine.base_gpu_id >= len(gpus):
        raise SetupError(f"--base-gpu-id is {engine.base_gpu_id}, but the last GPU is {len(gpus) - 1}")
    span = gpus_of(settings, 0)
    first_gpus = range(engine.base_gpu_id, len(gpus) - span[-1], len(span) * span.step)
    if not first_gpus:
        needed = ", ".join(map(str, gpus_of(settings, engine.base_gpu_id)))
        raise SetupError(
            f"with {engine.ranks_as_flags} and --dp-size {settings.dp_size} a worker needs the GPUs "
            f"{needed}, but the last is {len(gpus) - 1}; lower them, or share one GPU with --gpu-id-step 0"
        )
    assigned = _assign_gpus(prefill, decode, first_gpus)
    workers_on = Counter(assigned)
    ranks_on_a_gpu = engine.ranks * settings.dp_size // len(span)

    def fraction(first_gpu: int) -> float:
        processes, requested = workers_on[first_gpu] * ranks_on_a_gpu, engine.mem_fraction_static
        used = gpus_of(settings, first_gpu)
        totals = (_usable_mem_fraction(gpu_id, gpus[gpu_id], processes, requested) for gpu_id in used)
        return min(totals) / workers_on[first_gpu]

    return [replace(engine, device="cuda", base_gpu_id=i, mem_fraction_static=fraction(i)) for i in assigned]


def _assign_gpus(prefill: int, decode: int, gpu_ids: range) -> list[int]:
    """Returns each worker's first GPU.

    The roles share a GPU only if they must, so prefill does not raise ITL.
    """
    gpu_ids = gpu_ids[: prefill + decode]
    if len(gpu_ids) == 1:
        return [gpu_ids[0]] * (prefill + decode)
    split = min(max(round(len(gpu_ids) * prefill / (prefill + decode)), 1), len(gpu_ids) - 1)
    pools = ((prefill, gpu_ids[:split]), (decode, gpu_ids[split:]))
    return [ids[index % len(ids)] for count, ids in pools for index in range(count)]


def _usable_mem_fraction(gpu_id: int, gpu: Gpu, processes: int, requested: float | None) -> float:
    """Returns the fraction of a GPU's memory that the workers on it divide among themselves.

    A fraction that the user gave is checked only against free memory, without `GPU_OVERHEAD_BYTES`.
    """
    free = f"GPU {gpu_id} has {gpu.free_bytes / GIB:.1f} GiB free"
    if requested is not None:
        if requested * gpu.total_bytes > gpu.free_bytes:
            wanted = requested * gpu.total_bytes / GIB
            raise SetupError(f"--mem-fraction-static {requested} is {wanted:.1f} GiB, but {free}; lower it")
        return requested
    usable_bytes = gpu.free_bytes - processes * GPU_OVERHEAD_BYTES
    if usable_bytes < processes * GIB / 2:
        raise SetupError(
            f"{free}, and each of its {processes} engine processes needs about "
            f"{GPU_OVERHEAD_BYTES // GIB} GiB beyond its weights and KV pool; "
            "free it, start fewer workers, or set --mem-fraction-static"
        )
    return min(DEFAULT_MEM_FRACTION["cuda"], usable_bytes / gpu.total_bytes)
