"""From settings to a rank that is ready to step, and on rank 0 to an engine."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ..common.errors import SetupError
from ..common.kv_layout import Fingerprint, KvLayout
from ..common.messages import EngineStats
from ..common.ranks import Ranks
from ..common.settings import EngineSettings
from . import kv_pool
from .capacity import Capacity, plan_capacity
from .collectives import connect_collectives
from .core import Engine, Lane
from .graphs import graph_shapes
from .kernels.interface import Kernels
from .kernels.twins import TorchKernels
from .lanes import CudaLane, ThreadLane
from .limits import Limits
from .models.config import ModelConfig, ModelSource, read_model
from .models.decoder import Decoder
from .models.dump import TensorDump
from .models.families import Latent
from .models.hub import model_folder
from .models.parts import Parts
from .models.quantization import choose_scheme
from .models.sharding import Sharding
from .models.tensors import TensorReader, weight_bytes
from .models.weights import Checkpoint, DummyWeights, Weights
from .pages import PagePool
from .rank_steps import LeadingLane
from .runner import ModelRunner
from .scheduler import Scheduler
from .speculation.draft_model import check_vocabularies, draft_settings
from .speculation.model_drafter import ModelDrafter
from .speculation.ngram import NgramDrafter
from .speculation.speculator import Drafter, Speculator
from .split import Split, SplitEngine
from .split_lanes import split_cores, split_gpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank:
    runner: ModelRunner
    source: ModelSource
    fingerprint: Fingerprint  # of the whole model
    kv: Tensor  # this rank's heads of the pages that the scheduler hands out
    limits: Limits
    threads: int
    has_two_lanes: bool
    gpu_splits: list[Split]
    size_bytes: int  # of weights and pool
    draft: "LoadedRank | None"  # the draft model, on rank 0


def choose_device(settings: EngineSettings, rank: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = settings.base_gpu_id + rank % settings.ranks_per_host * settings.gpu_id_step
    if index >= torch.cuda.device_count():
        flags = "--base-gpu-id" if settings.tp_size == 1 else "--base-gpu-id, --gpu-id-step or --tp-size"
        raise SetupError(
            f"there is no GPU {index}: torch {torch.__version__} sees {torch.cuda.device_count()}; "
            f"change {flags}, or use --device cpu"
        )
    return torch.device("cuda", index)


def load_rank(
    settings: EngineSettings, ranks: Ranks, cache_folder: Path, progress: Callable[[str], None]
) -> LoadedRank:
    """All ranks of a worker do this together."""
    device = choose_device(settings, ranks.rank)
    try:
        threads = settings.cpu_threads or torch.get_num_threads()
        settings = replace(settings, cpu_threads=threads)
        draft = None if ranks.rank else _load_draft(settings, device, cache_folder, progress)
        return _load(settings, ranks, device, cache_folder, progress, draft)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{device} ran out of memory; free it, or lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def start_engine(loaded: LoadedRank, ranks: Ranks, wake: Callable[[], None]) -> Engine | SplitEngine:
    """On rank 0. `wake` is called, from any thread, when a lane that needs no polling has news."""
    pages = len(loaded.kv)
    scheduler = Scheduler(loaded.limits, PagePool(pages), EngineStats(kv_pages_capacity=pages))
    if count := loaded.limits.draft_tokens:
        scheduler.speculator = Speculator(_drafter(loaded), count, scheduler.stats, time.monotonic)
    if loaded.has_two_lanes:
        splits = loaded.gpu_splits or split_cores(loaded.runner, loaded.threads, wake)
        return SplitEngine(scheduler, splits, time.monotonic)
    lane: Lane = (
        CudaLane(loaded.runner) if loaded.kv.is_cuda else ThreadLane(loaded.runner, loaded.threads, wake)
    )
    return Engine(scheduler, lane if ranks.size == 1 else LeadingLane(lane, ranks), time.monotonic)


def _drafter(loaded: LoadedRank) -> Drafter:
    if (draft := loaded.draft) is None:
        return NgramDrafter()
    return ModelDrafter(draft.limits, len(draft.kv), min(m.source.config.vocab_size for m in (loaded, draft)))


def _load_draft(
    settings: EngineSettings, device: torch.device, cache_folder: Path, progress: Callable[[str], None]
) -> LoadedRank | None:
    if (path := settings.speculative_draft_model_path) is None:
        return None
    model = read_model(model_folder(settings.model_path, with_weights=False))
    try:
        check_vocabularies(settings.model_path, model.config.vocab_size, path)
        own = draft_settings(settings, path, device)
        return _load(
            own, Ranks(), device, cache_folder, lambda text: progress(f"draft model: {text}"), is_draft=True
        )
    except SetupError as error:
        raise SetupError(f"cannot use the draft model {path!r}: {error}") from None


def _load(
    settings: EngineSettings,
    ranks: Ranks,
    device: torch.device,
    cache_folder: Path,
    progress: Callable[[str], None],
    draft: LoadedRank | None = None,
    is_draft: bool = False,
) -> LoadedRank:
    source = read_model(model_folder(settings.model_path, with_weights=False))
    config, dtype_name = source.config, _choose_dtype(settings, source, device)
    dtype, on_gpu = getattr(torch, dtype_name), device.type == "cuda"
    threads = settings.cpu_threads or torch.get_num_threads()
    # Only one thread at a time may have an OpenMP team. With more team members than cores, they sleep
    # between operations instead of spinning, which slows a decode step by half.
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(device)
    own_gpu = device if on_gpu and settings.gpu_id_step else None
    # GPUs of two kinds would pad a step differently, and their collectives would not meet.
    hardware = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    agreed = {"the device": hardware, "the library of collectives": "NCCL" if own_gpu else "gloo"}
    if settings.quantization and config.traits.mixture:
        raise SetupError("--quantization is not implemented for experts; leave it out")
    scheme, whole = choose_scheme(settings, source.scheme), _choose_layout(settings, config, dtype_name)
    quantization = str(scheme) if scheme else None
    agreed |= {"quantization": quantization or "none", "kv_cache_dtype": whole.kv_cache_dtype}
    ranks.agree(agreed | {"dtype": dtype_name, "config": config.digest()})

    sharding = Sharding.of(config, whole, ranks.rank, ranks.size, settings.ep_size)
    layout = whole.per_rank(ranks.size)
    kernels = _choose_kernels(device, dtype, config.heads // ranks.size, layout, config.traits.latent)
    collectives = connect_collectives(ranks, own_gpu)
    open_weights = cache(partial(_open_weights, settings, device, cache_folder))
    size_bytes = weight_bytes(sharding, dtype, scheme if on_gpu else None, open_weights)
    draft_bytes = draft.size_bytes if draft else 0
    capacity = plan_capacity(settings, config, size_bytes, layout, device, ranks, draft_bytes, is_draft)
    pages, limits = capacity.pages, capacity.limits

    dump_folder = settings.debug_tensor_dump_output_folder
    dump = TensorDump(Path(dump_folder), ranks.rank) if dump_folder else None
    progress("loading the weights")
    weights = open_weights()
    cos_sin = source.cos_sin(limits.context_length).to(device)
    first_on_host = ranks.rank % settings.ranks_per_host == 0
    with ThreadPoolExecutor(2, "loader", torch.set_num_threads, (threads,)) as loaders:
        digest = loaders.submit(weights.digest if first_on_host else str)
        parts = Parts(sharding, TensorReader(weights, dtype, device, scheme), kernels, cos_sin, layout.is_fp8)
        model = loaders.submit(Decoder, parts, collectives).result()
    ranks.agree({"weights": digest.result()} if first_on_host else {})
    kv = kv_pool.allocate(layout, pages + 1, device)
    runner = ModelRunner(model, kernels, kv, layout, capacity.rows, layout.pages_for(limits.context_length))
    runner.draft = draft.runner if draft else None
    sizes = f"a pool of {pages * layout.page_size} tokens, a context of {limits.context_length}"
    precision = f"{dtype_name}, with weights in {scheme}" if scheme else dtype_name
    log.info("%s in %s: %s", "the draft model" if is_draft else device, precision, sizes)

    splits = []
    if on_gpu:
        # Mooncake's copies wait for the default stream, and so would wait for every step that is queued.
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
        progress("compiling kernels and capturing CUDA graphs")
        graphs = collectives.capturable and not (settings.disable_cuda_graph or dump)
        splits = _warm_up_gpu(runner, kernels, capacity, graphs, settings.enable_pdmux)
    model.dump = dump  # only now, so that it holds no warm-up
    fingerprint = Fingerprint(config.digest(), ranks.gather(digest.result(), str)[0], whole, quantization)
    return LoadedRank(
        runner,
        source,
        fingerprint,
        kv[:pages],
        limits,
        threads,
        settings.enable_pdmux,
        splits,
        capacity.size_bytes,
        draft,
    )


def _choose_dtype(settings: EngineSettings, source: ModelSource, device: torch.device) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if device.type == "cpu":  # many CPUs have no fast 16-bit arithmetic
        return "float32"
    return source.dtype if source.dtype in ("float32", "float16") else "bfloat16"


def _choose_layout(settings: EngineSettings, config: ModelConfig, dtype: str) -> KvLayout:
    asked = settings.kv_cache_dtype
    if asked not in ("auto", "fp8_e4m3", dtype):
        raise SetupError(f"--kv-cache-dtype {asked} needs --dtype {asked}, and the model runs in {dtype}")
    if asked == "fp8_e4m3" and config.traits.latent:
        raise SetupError("--kv-cache-dtype fp8_e4m3 is not implemented for latent attention; use auto")
    shape = config.layers, config.kv_heads, settings.page_size, config.head_size
    return KvLayout(*shape, dtype, asked if asked == "fp8_e4m3" else "auto")


def _open_weights(settings: EngineSettings, device: torch.device, cache_folder: Path) -> Weights:
    if settings.load_format == "dummy":
        return DummyWeights(device)
    return Checkpoint(model_folder(settings.model_path, with_weights=True), cache_folder)


def _choose_kernels(
    device: torch.device, dtype: torch.dtype, heads: int, layout: KvLayout, latent: Latent | None
) -> Kernels:
    if device.type == "cpu":
        return TorchKernels()
    from .kernels.gpu import TritonKernels  # a CPU build of torch comes without Triton

    if latent:
        return TritonKernels.for_latents(device, dtype, heads, latent.rank, latent.rotary_size)
    return TritonKernels(device, dtype, heads, layout.kv_heads, layout.head_size)


def _warm_up_gpu(
    runner: ModelRunner, kernels: Kernels, capacity: Capacity, graphs: bool, two_lanes: bool
) -> list[Split]:
    from .kernels.gpu import TritonKernels

    assert isinstance(kernels, TritonKernels)
    rows, context_length = capacity.rows, capacity.limits.context_length
    longest, most_tokens = min(capacity.step_tokens, context_length), capacity.step_tokens + rows
    runner.warm_up(kernels.lengths_to_warm_up(longest), context_length - 1)
    shapes = (
        graph_shapes(rows, most_tokens, kernels.tuning.piece_target, kernels.tile_tokens) if graphs else []
    )
    splits = split_gpu(runner, shapes, longest) if two_lanes else []
    if shapes and not splits:
        runner.capture_graphs(shapes)
    torch.cuda.synchronize()
    return splits
