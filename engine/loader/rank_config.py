"""Decides what one rank will load: the dtype, the quantisation, its slice of the model, and the kernels.

This happens before any weight is downloaded, so that the memory planner can refuse a model that does not
fit. The loader repeats it after a download, because only the checkpoint says exactly which matrices it has.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from msgspec import structs

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import RankPosition, Ranks
from ...common.errors import SetupError
from ...common.kv_layout import KvLayout
from ..kernels.interface import Kernels
from ..kernels.invariant.cpu import InvariantTorchKernels
from ..kernels.invariant.cpu_math import EXACT_ARITHMETIC
from ..kernels.reference.arithmetic import TORCH_ARITHMETIC
from ..kernels.reference.backend import TorchKernels
from ..kernels.selection import triton_is_tested
from ..kv_cache.specs import KvCacheSpecs
from ..layers.base import LayerContext
from ..layers.delta_net import draft_input_bytes
from ..layers.parameter import WeightSource
from ..lora.adapters import Adapter, digests_of, read_adapters
from ..lora.bank import adapter_bytes
from ..models.causal_lm import CausalLM
from ..models.config import LINEAR, ModelConfig
from ..models.sharding import Sharding
from ..models.source import ModelSource, read_model
from ..quantization.base import UNQUANTIZED
from ..quantization.configs.reader import choose_quant_config
from ..vision.config import VisionConfig, read_vision_config
from .checkpoint import Checkpoint, DummyWeights
from .determinism import check_is_covered, describe_arithmetic
from .head_config import HeadConfig, HeadFiles, configure_head, find_head
from .hub import model_folder, weight_files


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder, as far as it has been downloaded."""

    folder: Path
    cache_folder: Path  # for the weights' digests
    checkpoint: Checkpoint | None  # None if the weights are random, or are not in the folder
    head: HeadFiles | None = None
    vision: VisionConfig | None = None  # None if only text is served


@dataclass(frozen=True)
class RankConfig:
    """The input of the memory planner and of the loader, for one rank of one model."""

    settings: EngineSettings
    device: torch.device
    place: RankPosition
    source: ModelSource
    dtype: torch.dtype
    kv_specs: KvCacheSpecs
    layout: KvLayout  # of this rank's part of a page
    ctx: LayerContext  # the loader adds the real checkpoint, the collectives and the RoPE tables
    files: ModelFiles
    weight_bytes: int  # including the LoRA adapters, the draft head, and on rank 0 the vision tower
    adapters: dict[str, Adapter]  # by name
    has_lm_head: bool  # if False, the embedding stands in for it, so that warm-up and health checks can run
    head: HeadConfig | None = None
    draft_input_bytes: int = 0  # what the recurrent layers keep of one token of a speculative span

    @property
    def lacks_weights(self) -> bool:
        """Whether the weights are still to be downloaded, so that `weight_bytes` is only a lower bound."""
        return self.files.checkpoint is None and self.settings.load_format != "dummy"

    @property
    def quantization(self) -> str | None:
        """The weight formats as the fingerprint names them.

        Release 0.1.0 dequantised the experts of an FP8 checkpoint, so its workers must not pair with these.
        """
        stored = self.source.quant
        has_fp8_experts = stored and stored.is_fp8 and self.source.config.arch.moe
        return f"{self.ctx.quant.name}, experts included" if has_fp8_experts else self.ctx.quant.name

    @property
    def deterministic(self) -> str | None:
        """The deterministic mode as the fingerprint names it, or None if the mode is off."""
        is_on = self.settings.enable_deterministic_inference
        return describe_arithmetic(self.settings, self.device, self.source, self.adapters) if is_on else None

    def cos_sin(self, positions: int) -> list[torch.Tensor]:
        """Returns the RoPE tables. In deterministic mode they are the same whatever the host's CPU."""
        return self.source.cos_sin(positions, EXACT_ARITHMETIC if self.deterministic else TORCH_ARITHMETIC)

    def open_weights(self) -> WeightSource:
        if self.settings.load_format == "dummy":
            return DummyWeights(self.device)
        # If a file was absent, opening the checkpoint now raises the error that names it.
        return self.files.checkpoint or Checkpoint(self.files.folder, self.files.cache_folder)

    def resized(self, settings: EngineSettings, rank: int) -> "RankConfig":
        """Returns what one rank of a worker with other settings would load of the same model."""
        return _configure(settings, rank, self.device, self.source, self.files, self.adapters)


def build_rank_config(
    settings: EngineSettings,
    ranks: Ranks,
    device: torch.device,
    cache_folder: Path,
    tokenizer_path: str | None = None,
) -> RankConfig:
    """Decides what this rank will load.

    All ranks of a worker call this together, and it fails unless they make the same choices.
    """
    folder = model_folder(settings.model_path, with_weights=False)
    source = read_model(folder, settings.model_impl)
    has_weights = settings.load_format != "dummy" and all(map(Path.exists, weight_files(folder)))
    checkpoint = Checkpoint(folder, cache_folder) if has_weights else None
    head = find_head(settings, source, folder, checkpoint, cache_folder)
    vision = read_vision_config(settings, folder, source.config, tokenizer_path)
    files = ModelFiles(folder, cache_folder, checkpoint, head, vision)
    model = _configure(settings, ranks.rank, device, source, files, adapters=None)
    ranks.agree(
        {
            # GPUs of two kinds would pad a step differently, and their collectives would not match.
            "the device": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
            # The warm-up's dry run, which has collectives, is skipped with an untested Triton.
            "Triton's test status": "tested" if device.type == "cpu" or triton_is_tested() else "untested",
            "quantization": model.quantization or "none",
            "--enable-deterministic-inference": model.deterministic or "off",
            "kv_cache_dtype": model.layout.kv_cache_dtype,
            "dtype": model.layout.dtype,
            "config": source.config.digest(),
            "the inputs that the model's folder allows": "text and images" if vision else "text",
        }
    )
    ranks.agree({"--lora-paths": str(digests_of(model.adapters))})
    return model


def _configure(
    settings: EngineSettings,
    rank: int,
    device: torch.device,
    source: ModelSource,
    files: ModelFiles,
    adapters: dict[str, Adapter] | None,
) -> RankConfig:
    """Checks the settings against the model, and sizes one rank. It reads the adapters if none are given."""
    if source.config.arch.transformers:
        _check_transformers_settings(settings, source)
    if settings.attn_dp_size > 1 and not source.config.arch.moe:
        raise SetupError(
            f"DP attention shares a model's experts among its ranks, and {settings.model_path} has none; "
            "for replicas, use --dp-size without --enable-dp-attention and --attn-dp-size"
        )
    if settings.enable_deterministic_inference:
        check_is_covered(settings, source.config)
    if not (has_lm_head := _has_lm_head(settings, source, files)):
        source = replace(source, config=structs.replace(source.config, tied_embeddings=True))
    config, dtype_name = source.config, _choose_dtype(settings, source, device)
    dtype, quant = getattr(torch, dtype_name), choose_quant_config(settings.quantization, source.quant)
    kv_specs = _build_kv_specs(settings, config, dtype_name, files.head)
    whole = kv_specs[0].layout
    if settings.pp_size > whole.layers:
        units = "layers" if whole.layers == config.layers else f"repeats of {len(config.pattern)} layers"
        raise SetupError(f"--pp-size {settings.pp_size} is more than this model's {whole.layers} {units}")
    engine_ranks = settings.ranks // settings.attn_dp_size
    attn_dp_rank, rank = divmod(rank, engine_ranks)
    place, attn_dp = (
        RankPosition.of(rank, engine_ranks, settings.pp_size),
        (attn_dp_rank, settings.attn_dp_size),
    )
    layout, stage_layout = kv_specs[0].rank_layout(place), whole.of_stage(place.stage, place.stages)
    sharding = Sharding.of(
        config, stage_layout, place.rank, place.ranks, settings.ep_size, quant.has_scale_groups, *attn_dp
    )
    no_weights, kernels = DummyWeights(torch.device("cpu")), _choose_kernels(settings, device, dtype)
    ctx = LayerContext(no_weights, quant, dtype, device, kernels, sharding, has_kv_scales=layout.is_fp8)
    if files.vision:
        ctx = replace(ctx, bidirectional_layers=files.vision.bidirectional_layers)
    model = _build_for_sizing(source, ctx, files.checkpoint)
    adapters = _read_adapters(settings, source, ctx) if adapters is None else adapters
    size = model.total_bytes() + adapter_bytes(adapters.values(), model.linears(), dtype)
    head = configure_head(files.head, settings, model, ctx, whole) if files.head else None
    size += head.weight_bytes if head else 0
    size += files.vision.num_weights * dtype.itemsize if files.vision and rank == 0 else 0
    return RankConfig(
        settings,
        device,
        place,
        source,
        dtype,
        kv_specs,
        layout,
        ctx,
        files,
        size,
        adapters,
        has_lm_head,
        head,
        draft_input_bytes(model, rows=1, max_drafts=0),
    )


def _has_lm_head(settings: EngineSettings, source: ModelSource, files: ModelFiles) -> bool:
    """Returns False for an embedding checkpoint that neither stores an LM head nor ties it.

    Any other checkpoint without a head is damaged, and loading it fails. Before the download, a model with
    sentence-transformers files is taken to have no head, so that its size is not overestimated.
    """
    if source.config.tied_embeddings or settings.load_format == "dummy":
        return True
    if source.config.arch.transformers:  # that back end loads every tensor of transformers' causal LM
        return True
    is_for_embeddings, checkpoint = (files.folder / "modules.json").exists(), files.checkpoint
    if checkpoint is None:
        return not is_for_embeddings
    return checkpoint.has_matrix("lm_head") or not (is_for_embeddings or checkpoint.is_base_model)


def _build_for_sizing(source: ModelSource, ctx: LayerContext, checkpoint: Checkpoint | None) -> CausalLM:
    """Builds the model without allocating it. A quantised checkpoint says which matrices are quantised."""
    model = source.family(replace(ctx, quant=UNQUANTIZED))  # refuses a head shape that the kernels lack
    if not ctx.quant.name:
        return model
    if checkpoint and source.quant:
        source.quant.check_is_used(checkpoint.stored_names(), checkpoint)
        ctx = replace(ctx, checkpoint=checkpoint)
    quantized = source.family(ctx)  # refuses a split that a format does not allow
    # The CPU kernels dequantise the weights, so there quantisation saves nothing.
    return model if ctx.device.type == "cpu" else quantized


def _read_adapters(settings: EngineSettings, source: ModelSource, ctx: LayerContext) -> dict[str, Adapter]:
    """Checks adapters against the layers of all pipeline stages, so that all ranks get the same digests."""
    all_layers = replace(ctx.sharding, layers=range(source.config.layers))
    model = source.family(replace(ctx, sharding=all_layers, kernels=TorchKernels()))
    return read_adapters(settings, (linear.matrix for linear in model.linears()), ctx.dtype)


def _check_transformers_settings(settings: EngineSettings, source: ModelSource) -> None:
    """Refuses the features that need the engine's own layers."""
    asked = {
        "--pp-size": settings.pp_size > 1,
        "--ep-size": settings.ep_size > 1,
        "DP attention": settings.attn_dp_size > 1,
        "--quantization": settings.quantization and not source.quant,
        "--kv-cache-dtype fp8_e4m3": settings.kv_cache_dtype == "fp8_e4m3",
        "--lora-paths": settings.lora_paths,
        "--debug-tensor-dump-output-folder": settings.debug_tensor_dump_output_folder,
    }
    if flag := next((flag for flag, is_set in asked.items() if is_set), None):
        raise SetupError(f"{flag} is not implemented for the transformers back end; leave it out")


def _choose_dtype(settings: EngineSettings, source: ModelSource, device: torch.device) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if device.type == "cpu":  # many CPUs have no fast 16-bit arithmetic
        return "float32"
    return source.dtype if source.dtype in ("float32", "float16") else "bfloat16"


def _build_kv_specs(
    settings: EngineSettings, config: ModelConfig, dtype: str, head: HeadFiles | None
) -> KvCacheSpecs:
    asked = settings.kv_cache_dtype
    if asked not in ("auto", "fp8_e4m3", dtype):
        raise SetupError(f"--kv-cache-dtype {asked} needs --dtype {asked}, and the model runs in {dtype}")
    layout = config.kv_layout(settings.page_size, dtype, asked if asked == "fp8_e4m3" else "auto")
    layout = structs.replace(layout, draft_head=head.kv_shape(layout)) if head else layout
    windows = [config.window_at(layer) for layer, kind in enumerate(config.pattern) if kind != LINEAR]
    return KvCacheSpecs.from_layout(layout, windows)


def _choose_kernels(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> Kernels:
    is_invariant = settings.enable_deterministic_inference
    if device.type == "cpu":
        return InvariantTorchKernels() if is_invariant else TorchKernels()
    # A CPU build of torch comes without Triton.
    from ..kernels.invariant.gpu import InvariantTritonKernels
    from ..kernels.triton_backend import TritonKernels

    return (InvariantTritonKernels if is_invariant else TritonKernels)(device, dtype)
