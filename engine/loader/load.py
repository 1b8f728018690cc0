"""Starts a rank: loads its weights, allocates its KV pool and warms it up. On rank 0, also builds the engine.

A worker's start-up code calls `load_rank` in every rank's process, and then `start_engine` in rank 0's.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import RankPosition, Ranks
from ...common.errors import SetupError
from ...common.kv_layout import Fingerprint
from ...common.protocol.engine import EngineStats
from ...common.protocol.images import ImageSpec
from ..core import Engine, Executor
from ..data_parallel.agreement import StepAgreement
from ..data_parallel.all_to_all import AllToAllDispatcher
from ..data_parallel.dispatch import GatherDispatcher, PassSizes, TokenDispatcher
from ..data_parallel.engine import DpAttentionEngine
from ..data_parallel.expert_load import ExpertLoad
from ..data_parallel.overlap_rule import OverlapRule
from ..distributed.collectives import Collectives, ProcessGroups, connect_ranks
from ..distributed.executor import BroadcastExecutor
from ..kernels.selection import choice_of_kernels
from ..kv_cache import tensors
from ..kv_cache.page_pool import PagePool
from ..lora.adapters import digests_of
from ..lora.bank import AdapterBank
from ..models.causal_lm import CausalLM
from ..models.source import ModelSource
from ..models.tensor_dump import TensorDump
from ..pdmux.engine import PdmuxEngine, SmPartition
from ..pdmux.executors import partition_cores
from ..runner.executor import CudaExecutor, ThreadExecutor
from ..runner.model_runner import ModelRunner
from ..runner.torch_threads import AdaptiveThreads
from ..runner.warmup import warm_up_gpu
from ..scheduler.config import SchedulerConfig
from ..scheduler.images import ImageScheduler
from ..scheduler.scheduler import Scheduler
from ..speculation.draft_config import build_draft_config, draft_model_errors
from ..speculation.draft_model_planner import DraftModelPlanner
from ..speculation.setup import add_speculation, build_speculator
from .determinism import warn_of_vllm_switch
from .hub import download_weights
from .memory_plan import MemoryPlan, plan_memory
from .rank_config import RankConfig, build_rank_config
from .vision import load_images

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank:
    """A rank that is ready to run steps."""

    runner: ModelRunner
    source: ModelSource
    fingerprint: Fingerprint  # of the whole model, not of this rank's slice
    place: RankPosition
    kv: Tensor  # this rank's layers and heads of the pages that the scheduler hands out
    limits: SchedulerConfig
    threads: int
    uses_pdmux: bool
    sm_partitions: list[SmPartition]
    draft: "LoadedRank | None"  # the draft model, on rank 0
    adapters: dict[str, str]  # each LoRA adapter's digest, by name
    image_spec: ImageSpec | None = None  # None if only text is served


def choose_device(settings: EngineSettings, rank: int) -> torch.device:
    """Returns the CPU, or this rank's GPU as `--base-gpu-id` and `--gpu-id-step` number them."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = settings.base_gpu_id + rank % settings.ranks_per_host * settings.gpu_id_step
    if index >= torch.cuda.device_count():
        flags = "--base-gpu-id" + (", --gpu-id-step, --tp-size or --pp-size" if settings.ranks > 1 else "")
        raise SetupError(
            f"there is no GPU {index}: torch {torch.__version__} sees {torch.cuda.device_count()}; "
            f"change {flags}, or use --device cpu"
        )
    return torch.device("cuda", index)


def load_rank(
    settings: EngineSettings,
    ranks: Ranks,
    cache_folder: Path,
    progress: Callable[[str], None],
    tokenizer_path: str | None = None,
) -> LoadedRank:
    """Loads this rank's slice of the model, and on rank 0 any draft model. All ranks call it together."""
    warn_of_vllm_switch(settings)
    device = choose_device(settings, ranks.worker.rank)
    settings = replace(settings, cpu_threads=settings.cpu_threads or torch.get_num_threads())
    # Only one thread at a time may have an OpenMP team. With more team members than cores, they sleep
    # between operations instead of spinning, which slows a decode step by half.
    torch.set_num_threads(1)

    def configure() -> tuple[RankConfig, RankConfig | None]:
        model = build_rank_config(settings, ranks.worker, device, cache_folder, tokenizer_path)
        return model, None if ranks.rank else build_draft_config(model, cache_folder)

    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        model, draft = configure()
        groups = connect_ranks(settings, ranks.worker, model.place, device)
        plan, draft_plan = plan_memory(model, draft, ranks.worker)
        # The model fits by that plan. If the plan saw only config.json, it is redone with the weights.
        absent = [each.settings.model_path for each in (model, draft) if each and each.lacks_weights]
        for name in absent:
            download_weights(name, progress)
        if any(ranks.worker.gather(bool(absent), bool)):
            model, draft = configure()
            plan, draft_plan = plan_memory(model, draft, ranks.worker)
        loaded_draft = _load_draft(draft, draft_plan, progress) if draft and draft_plan else None
        return _load(str(device), model, plan, ranks, groups, progress, loaded_draft)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{device} ran out of memory; free it, or lower --mem-fraction-static or --chunked-prefill-size"
        ) from None


def start_engine(
    loaded: LoadedRank, ranks: Ranks, wake: Callable[[], None], agreement: StepAgreement | None = None
) -> Engine | PdmuxEngine:
    """Builds rank 0's scheduler and engine. A CPU executor calls `wake`, from its thread, after a step.

    With DP attention, `agreement` connects the engine to those of the other attention ranks.
    """
    pages = len(loaded.kv)
    scheduler = Scheduler(loaded.limits, PagePool(pages), EngineStats(kv_pages_capacity=pages))
    if loaded.limits.draft_tokens:
        planner = None
        if draft := loaded.draft:
            planner = DraftModelPlanner(draft.limits, len(draft.kv), draft.source.config.vocab_size)
        scheduler.speculator = build_speculator(loaded.limits, scheduler.stats, planner)
    if loaded.limits.images and loaded.runner.images and (encoder := loaded.runner.images.encoder):
        encoder.preprocessor.wake = wake
        scheduler.images = ImageScheduler(scheduler, loaded.limits.images, encoder.preprocessor)
    if loaded.uses_pdmux:
        partitions = loaded.sm_partitions or partition_cores(loaded.runner, loaded.threads, wake)
        return PdmuxEngine(scheduler, partitions, time.monotonic)
    executor: Executor = (
        CudaExecutor(loaded.runner)
        if loaded.kv.is_cuda
        else ThreadExecutor(loaded.runner, loaded.threads, wake)
    )
    executor = executor if ranks.size == 1 else BroadcastExecutor(executor, ranks)
    if agreement:
        dispatcher = loaded.runner.dispatcher
        assert dispatcher
        return DpAttentionEngine(
            scheduler,
            executor,
            time.monotonic,
            agreement,
            lambda sizes: dispatcher.has_host_sync(PassSizes.of(sizes)),
        )
    return Engine(scheduler, executor, time.monotonic)


def _load_draft(draft: RankConfig, plan: MemoryPlan, progress: Callable[[str], None]) -> LoadedRank:
    name = "the draft model"
    with draft_model_errors(draft.settings.model_path):
        return _load(name, draft, plan, Ranks(), ProcessGroups(), lambda text: progress(f"{name}: {text}"))


def _load(
    name: str,
    config: RankConfig,
    plan: MemoryPlan,
    ranks: Ranks,
    groups: ProcessGroups,
    progress: Callable[[str], None],
    draft: LoadedRank | None = None,
) -> LoadedRank:
    """Loads one model, the target or the draft, as `plan` has sized it. The log calls it `name`."""
    settings, source, layout = config.settings, config.source, config.layout
    pages, limits, threads = plan.pages, plan.limits, settings.cpu_threads or 1
    dump_folder = settings.debug_tensor_dump_output_folder
    dump = TensorDump(Path(dump_folder), config.place.rank) if dump_folder else None

    progress("loading the weights")
    pipeline = groups.pipeline
    model, digest = _load_weights(config, plan, ranks.worker, groups, threads)
    kv = tensors.allocate(layout, pages + 1, config.device)  # the extra page is the runner's scratch page
    row_pages = layout.pages_for(limits.context_length)
    runner = ModelRunner(
        model, config.ctx.kernels, kv, layout, plan.rows, row_pages, pipeline, limits.draft_tokens
    )
    if settings.enable_two_batch_overlap and groups.experts:
        thresholds = settings.tbo_decode_token_threshold, settings.tbo_prefill_token_threshold
        runner.overlap_rule = OverlapRule(*thresholds, source.config.arch.state is not None)
    runner.images = load_images(config, model.ctx, ranks, pipeline, plan.rows + 1, limits.context_length)
    vision = config.files.vision if runner.images else None
    limits = limits if vision else replace(limits, images=None)
    if limits.draft_tokens:
        add_speculation(runner, model, config, limits, plan.step_tokens, kv, draft.runner if draft else None)
    quantization = config.quantization
    precision = f"{layout.dtype}, with weights in {quantization}" if quantization else layout.dtype
    sizes = f"a pool of {limits.tokens_in(pages)} tokens, a context of {limits.context_length}"
    log.info("%s in %s: %s", name, precision, sizes)
    if source.quant and (inputs := source.quant.unquantized_inputs):
        log.warning("%s keeps activations in %s where the checkpoint asks for %s", name, layout.dtype, inputs)
    is_tuned, kernels = choice_of_kernels(
        config.device, config.dtype, settings.enable_deterministic_inference
    )
    log.log(logging.WARNING if kv.is_cuda and not is_tuned else logging.INFO, "%s runs %s", name, kernels)

    partitions = []
    if kv.is_cuda:
        progress(f"compiling the {'tuned' if is_tuned else 'untuned'} kernels and capturing CUDA graphs")
        graphs = not (settings.disable_cuda_graph or dump)
        partitions = warm_up_gpu(runner, config, plan, ranks.worker, graphs)
    model.dump = dump  # set only now, so that the warm-up steps are not saved
    digest = ranks.worker.gather(digest, str)[0]
    if head := config.head.describe() if config.head else None:
        ranks.worker.agree({"the draft head": head})
    fingerprint = Fingerprint(
        source.config.digest(), digest, config.kv_specs[0].layout, quantization, config.deterministic, head
    )
    return LoadedRank(
        runner,
        source,
        fingerprint,
        config.place,
        kv[:pages],
        limits,
        threads,
        settings.enable_pdmux,
        partitions,
        draft,
        digests_of(config.adapters),
        vision.spec if vision else None,
    )


def _build_dispatcher(config: RankConfig, collectives: Collectives) -> TokenDispatcher:
    """Returns what moves tokens between this rank and the experts of all ranks, under DP attention."""
    settings, sharding, load = config.settings, config.ctx.sharding, None
    moe = sharding.config.arch.moe
    if moe and settings.enable_expert_distribution_metrics and sharding.tp_rank == 0:
        load = ExpertLoad(moe.routing.num_experts, config.device)
    if settings.moe_a2a_backend == "none":
        return GatherDispatcher(collectives, sharding, load)
    return AllToAllDispatcher(collectives, sharding, load, in_decode=settings.deepep_mode == "normal")


def _load_weights(
    config: RankConfig, plan: MemoryPlan, ranks: Ranks, groups: ProcessGroups, threads: int
) -> tuple[CausalLM, str]:
    """Returns the model and its weights' digest, which the first rank of each host computes meanwhile."""
    checkpoint = config.open_weights()
    positions, images = plan.limits.context_length, plan.limits.images
    positions += plan.step_tokens if images and images.has_mrope else 0  # rows for a step's image tokens
    cos_sin = [table.to(config.device) for table in config.cos_sin(positions)]
    ctx = replace(config.ctx, checkpoint=checkpoint, collectives=groups.tensor_parallel, cos_sin=cos_sin)
    if groups.experts:
        ctx = replace(ctx, dispatcher=_build_dispatcher(config, groups.experts))
    is_first_on_host = ranks.rank % config.settings.ranks_per_host == 0
    # On the CPU, converting weights takes thousands of parallel operations, as a forward pass does.
    before_read = AdaptiveThreads(threads).adjust if ctx.device.type == "cpu" else lambda: None

    def load_model() -> CausalLM:
        model = config.source.family(ctx)
        if config.head:  # It loads first, so that a damaged head is reported without a long wait.
            model.draft_head = config.head.load(model, plan.limits.context_length)
        model.load_weights(checkpoint, before_read)
        if config.adapters:
            model.adapters = AdapterBank(ctx, config.adapters.values(), model.linears(), plan.rows)
        return model

    with ThreadPoolExecutor(2, "loader", torch.set_num_threads, (threads,)) as loaders:
        digest = loaders.submit(checkpoint.digest if is_first_on_host else str)
        model = loaders.submit(load_model).result()
    ranks.agree({"weights": digest.result()} if is_first_on_host else {})
    return model, digest.result()
