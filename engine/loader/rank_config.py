"""Decides what one rank will load: the dtype, the quantisation, its slice of the model, and the kernels.

This happens before any weight is loaded, so that the memory planner can refuse a model that does not fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import RankPosition, Ranks
from ...common.errors import SetupError
from ...common.kv_layout import KvLayout
from ..kernels.interface import Kernels
from ..kernels.reference.backend import TorchKernels
from ..kv_cache.specs import KvCacheSpecs
from ..layers.base import LayerContext
from ..layers.parameter import WeightSource
from ..lora.adapters import Adapter, digests_of, read_adapters
from ..lora.bank import adapter_bytes
from ..models.causal_lm import CausalLM
from ..models.config import LINEAR, ModelConfig
from ..models.sharding import Sharding
from ..models.source import ModelSource, read_model
from ..quantization.base import UNQUANTIZED
from ..quantization.config import choose_quant_config
from .checkpoint import Checkpoint, DummyWeights
from .hub import model_folder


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
    open_weights: Callable[[], WeightSource]  # the first call downloads them
    weight_bytes: int  # including the LoRA adapters
    adapters: dict[str, Adapter]  # by name


def build_rank_config(
    settings: EngineSettings, ranks: Ranks, device: torch.device, cache_folder: Path
) -> RankConfig:
    """Decides what this rank will load.

    All ranks of a worker call this together, and it fails unless they make the same choices.
    """
    source = read_model(model_folder(settings.model_path, with_weights=False), settings.model_impl)
    if source.config.arch.transformers:
        _check_transformers_settings(settings)
    config, dtype_name = source.config, _choose_dtype(settings, source, device)
    if settings.quantization and config.arch.moe:
        raise SetupError("--quantization is not implemented for experts; leave it out")
    dtype, quant = getattr(torch, dtype_name), choose_quant_config(settings, source.quant)
    kv_specs = _build_kv_specs(settings, config, dtype_name)
    whole = kv_specs[0].layout
    ranks.agree(
        {
            # GPUs of two kinds would pad a step differently, and their collectives would not match.
            "the device": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
            "quantization": quant.name or "none",
            "kv_cache_dtype": whole.kv_cache_dtype,
            "dtype": dtype_name,
            "config": config.digest(),
        }
    )
    if settings.pp_size > whole.layers:
        units = "layers" if whole.layers == config.layers else f"repeats of {len(config.pattern)} layers"
        raise SetupError(f"--pp-size {settings.pp_size} is more than this model's {whole.layers} {units}")
    place = RankPosition.of(ranks.rank, ranks.size, settings.pp_size)
    layout, stage_layout = kv_specs[0].rank_layout(place), whole.of_stage(place.stage, place.stages)
    sharding = Sharding.of(config, stage_layout, place.rank, place.ranks, settings.ep_size)
    no_weights, kernels = DummyWeights(torch.device("cpu")), _choose_kernels(device, dtype)
    ctx = LayerContext(no_weights, quant, dtype, device, kernels, sharding, has_kv_scales=layout.is_fp8)
    open_weights = cache(partial(_open_weights, settings, device, cache_folder))
    model = _build_for_sizing(source, ctx, open_weights)
    adapters = _read_adapters(settings, source, ctx)
    ranks.agree({"--lora-paths": str(digests_of(adapters))})
    size = model.total_bytes() + adapter_bytes(adapters.values(), model.linears(), dtype)
    return RankConfig(
        settings, device, place, source, dtype, kv_specs, layout, ctx, open_weights, size, adapters
    )


def _build_for_sizing(
    source: ModelSource, ctx: LayerContext, open_weights: Callable[[], WeightSource]
) -> CausalLM:
    """Builds the model without allocating it. Only a quantised checkpoint on a GPU is downloaded for this."""
    model = source.family(replace(ctx, quant=UNQUANTIZED))  # refuses a head shape that the kernels lack
    if ctx.device.type == "cpu":  # the CPU kernels dequantise the weights, so quantisation saves nothing
        return model
    return source.family(replace(ctx, checkpoint=open_weights()) if ctx.quant is source.quant else ctx)


def _read_adapters(settings: EngineSettings, source: ModelSource, ctx: LayerContext) -> dict[str, Adapter]:
    """Checks adapters against the layers of all pipeline stages, so that all ranks get the same digests."""
    all_layers = replace(ctx.sharding, layers=range(source.config.layers))
    model = source.family(replace(ctx, sharding=all_layers, kernels=TorchKernels()))
    return read_adapters(settings, (linear.matrix for linear in model.linears()), ctx.dtype)


def _check_transformers_settings(settings: EngineSettings) -> None:
    """Refuses the features that need the engine's own layers."""
    asked = {
        "--pp-size": settings.pp_size > 1,
        "--ep-size": settings.ep_size > 1,
        "--quantization": settings.quantization,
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


def _build_kv_specs(settings: EngineSettings, config: ModelConfig, dtype: str) -> KvCacheSpecs:
    asked = settings.kv_cache_dtype
    if asked not in ("auto", "fp8_e4m3", dtype):
        raise SetupError(f"--kv-cache-dtype {asked} needs --dtype {asked}, and the model runs in {dtype}")
    layout = config.kv_layout(settings.page_size, dtype, asked if asked == "fp8_e4m3" else "auto")
    windows = [config.window_at(layer) for layer, kind in enumerate(config.pattern) if kind != LINEAR]
    return KvCacheSpecs.from_layout(layout, windows, is_mla=config.arch.mla is not None)


def _open_weights(settings: EngineSettings, device: torch.device, cache_folder: Path) -> WeightSource:
    if settings.load_format == "dummy":
        return DummyWeights(device)
    return Checkpoint(model_folder(settings.model_path, with_weights=True), cache_folder)


def _choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return TorchKernels()
    from ..kernels.triton_backend import TritonKernels  # a CPU build of torch comes without Triton

    return TritonKernels(device, dtype)
