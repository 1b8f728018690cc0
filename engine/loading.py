"""From settings to an engine that is ready to step."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..common.errors import SetupError
from ..common.kv_layout import Fingerprint, KvLayout
from ..common.messages import EngineStats
from ..common.settings import EngineSettings
from . import kv_pool
from .capacity import Capacity, plan_capacity
from .core import Engine, Lane
from .graphs import graph_shapes
from .kernels.interface import Kernels
from .kernels.twins import TorchKernels
from .lanes import CudaLane, ThreadLane
from .models.config import ModelConfig, ModelSource, read_model
from .models.decoder import Decoder
from .models.hub import model_folder
from .models.weights import Checkpoint, DummyWeights, Weights
from .pages import PagePool
from .runner import ModelRunner
from .scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    runner: ModelRunner
    source: ModelSource
    fingerprint: Fingerprint
    kv: Tensor  # the pages that the scheduler hands out


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if settings.base_gpu_id >= torch.cuda.device_count():
        raise SetupError(
            f"there is no GPU {settings.base_gpu_id}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()}; change --base-gpu-id, or use --device cpu"
        )
    return torch.device("cuda", settings.base_gpu_id)


def load_engine(
    settings: EngineSettings, cache_folder: Path, wake: Callable[[], None], progress: Callable[[str], None]
) -> LoadedEngine:
    """`wake` is called, from any thread, when a lane that needs no polling has a result."""
    device = choose_device(settings)
    try:
        return _load(settings, device, cache_folder, wake, progress)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{device} ran out of memory; free it, or lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def _load(
    settings: EngineSettings,
    device: torch.device,
    cache_folder: Path,
    wake: Callable[[], None],
    progress: Callable[[str], None],
) -> LoadedEngine:
    source = read_model(model_folder(settings.model_path, with_weights=False))
    config, dtype_name = source.config, _choose_dtype(settings, source, device)
    dtype = getattr(torch, dtype_name)
    threads = settings.cpu_threads or torch.get_num_threads()
    # Only one thread at a time may have an OpenMP team. With more team members than cores, they sleep
    # between operations instead of spinning, which slows a decode step by half.
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = _choose_kernels(config, device, dtype)
    layout = KvLayout(config.layers, config.kv_heads, settings.page_size, config.head_size, dtype_name)
    capacity = plan_capacity(settings, config, layout, device)
    pages, limits = capacity.pages, capacity.limits

    progress("loading the weights")
    weights: Weights
    if settings.load_format == "dummy":
        weights = DummyWeights(device)
    else:
        weights = Checkpoint(model_folder(settings.model_path, with_weights=True), cache_folder)
    cos_sin = source.cos_sin(limits.context_length).to(device)
    with ThreadPoolExecutor(2, "loader", torch.set_num_threads, (threads,)) as loaders:
        digest = loaders.submit(weights.digest)
        model = loaders.submit(Decoder, config, weights, kernels, cos_sin, dtype).result()
    kv = kv_pool.allocate(layout, pages + 1, device)
    runner = ModelRunner(model, kernels, kv, limits.max_running, layout.pages_for(limits.context_length))
    sizes = f"a pool of {pages * layout.page_size} tokens, a context of {limits.context_length}"
    log.info("%s in %s: %s", device, dtype_name, sizes)

    lane: Lane
    if device.type == "cuda":
        progress("compiling kernels and capturing CUDA graphs")
        _warm_up_gpu(runner, kernels, capacity, graphs=not settings.disable_cuda_graph)
        lane = CudaLane(runner)
    else:
        lane = ThreadLane(runner, threads, wake)
    scheduler = Scheduler(limits, PagePool(pages), EngineStats(kv_pages_capacity=pages))
    fingerprint = Fingerprint(config.digest(), digest.result(), layout)
    return LoadedEngine(Engine(scheduler, lane, time.monotonic), runner, source, fingerprint, kv[:pages])


def _choose_dtype(settings: EngineSettings, source: ModelSource, device: torch.device) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if device.type == "cpu":  # many CPUs have no fast 16-bit arithmetic
        return "float32"
    return source.dtype if source.dtype in ("float32", "float16") else "bfloat16"


def _choose_kernels(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return TorchKernels()
    from .kernels.gpu import TritonKernels  # a CPU build of torch comes without Triton

    return TritonKernels(device, dtype, config.heads, config.kv_heads, config.head_size)


def _warm_up_gpu(runner: ModelRunner, kernels: Kernels, capacity: Capacity, graphs: bool) -> None:
    from .kernels.gpu import TritonKernels

    assert isinstance(kernels, TritonKernels)
    rows, context_length = capacity.limits.max_running, capacity.limits.context_length
    runner.warm_up(kernels.lengths_to_warm_up(min(capacity.step_tokens, context_length)), context_length - 1)
    if graphs:
        most_tokens = capacity.step_tokens + rows
        runner.capture_graphs(
            graph_shapes(rows, most_tokens, kernels.tuning.piece_target, kernels.tile_tokens)
        )
    torch.cuda.synchronize()
