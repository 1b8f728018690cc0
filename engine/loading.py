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
from .scheduler import Limits, Scheduler

log = logging.getLogger(__name__)

_DEFAULT_CHUNK_TOKENS = {"cuda": 8192, "cpu": 512}
_FIXED_SCRATCH_BYTES = {"cuda": 2**30, "cpu": 2**28}  # graphs, library workspaces, staging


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
    config = source.config
    context_length = config.context_length(settings.context_length)
    dtype_name = _choose_dtype(settings, source, device)
    dtype = getattr(torch, dtype_name)
    threads = settings.cpu_threads or torch.get_num_threads()
    # Only one thread at a time may have an OpenMP team. With more team members than cores, they sleep
    # between operations instead of spinning, which doubles a decode step's time.
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = _choose_kernels(config, device, dtype)

    progress("loading the weights")
    weights: Weights
    if settings.load_format == "dummy":
        weights = DummyWeights(device)
    else:
        weights = Checkpoint(model_folder(settings.model_path, with_weights=True), cache_folder)
    cos_sin = source.cos_sin(context_length).to(device)
    with ThreadPoolExecutor(2, "loader", torch.set_num_threads, (threads,)) as loaders:
        digest = loaders.submit(weights.digest)
        model = loaders.submit(Decoder, config, weights, kernels, cos_sin, dtype).result()

    progress("allocating the KV pool")
    layout = KvLayout(config.layers, config.kv_heads, settings.page_size, config.head_size, dtype_name)
    split_prompts = settings.chunked_prefill_size != -1
    chunk_tokens = (split_prompts and settings.chunked_prefill_size) or _DEFAULT_CHUNK_TOKENS[device.type]
    step_tokens = chunk_tokens if split_prompts else max(chunk_tokens, context_length)
    rows = settings.max_running_requests
    scratch = _FIXED_SCRATCH_BYTES[device.type] + _activation_bytes(config, dtype, step_tokens + rows, rows)
    useful_pages = 2 * rows * layout.pages_for(context_length)  # every row full, and as much again cached
    pages = kv_pool.count_pages(settings, layout, device, model.weight_bytes, scratch, useful_pages)
    context_length = min(context_length, pages * layout.page_size)
    if settings.context_length is not None and context_length < settings.context_length:
        raise SetupError(
            f"--context-length {settings.context_length} is more than the KV pool's {context_length} tokens; "
            "lower it, or raise --max-total-tokens or --mem-fraction-static"
        )
    kv = kv_pool.allocate(layout, pages + 1, device)
    runner = ModelRunner(model, kernels, kv, rows, layout.pages_for(context_length))
    log.info(
        "%s in %s: pool of %d tokens, context of %d",
        device,
        dtype_name,
        pages * layout.page_size,
        context_length,
    )

    lane: Lane
    if device.type == "cuda":
        progress("compiling kernels and capturing CUDA graphs")
        _warm_up_gpu(runner, kernels, context_length, step_tokens, not settings.disable_cuda_graph)
        lane = CudaLane(runner)
    else:
        lane = ThreadLane(runner, threads, wake)
    limits = Limits(
        page_size=layout.page_size,
        context_length=context_length,
        max_running=rows,
        chunk_tokens=chunk_tokens,
        growth_tokens=settings.num_reserved_decode_tokens,
        prefix_cache=not settings.disable_radix_cache,
        split_prompts=split_prompts,
    )
    engine = Engine(
        Scheduler(limits, PagePool(pages), EngineStats(kv_pages_capacity=pages)), lane, time.monotonic
    )
    return LoadedEngine(
        engine, runner, source, Fingerprint(config.digest(), digest.result(), layout), kv[:pages]
    )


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


def _activation_bytes(config: ModelConfig, dtype: torch.dtype, tokens: int, rows: int) -> int:
    widths = 3 * config.mlp_size + 4 * config.hidden_size + 4 * config.heads * config.head_size
    return (tokens * widths + 2 * rows * config.vocab_size) * dtype.itemsize


def _warm_up_gpu(
    runner: ModelRunner, kernels: Kernels, context_length: int, step_tokens: int, graphs: bool
) -> None:
    from .kernels.gpu import TritonKernels

    assert isinstance(kernels, TritonKernels)
    runner.warm_up(kernels.lengths_to_warm_up(max(2, min(step_tokens, context_length))), context_length - 1)
    if graphs:
        rows = runner.max_running
        runner.capture_graphs(
            graph_shapes(rows, step_tokens + rows, kernels.tuning.piece_target, kernels.tile_tokens)
        )
    torch.cuda.synchronize()
