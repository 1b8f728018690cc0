"""What one rank is to load of a model: its types, its share and its kernels. No weight is loaded for that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import Place, Ranks
from ...common.errors import SetupError
from ...common.kv_layout import KvLayout
from ..kernels.interface import Kernels
from ..kernels.reference.backend import TorchKernels
from ..kv_cache.specs import KvCacheSpecs
from ..layers.attention import mha_backend, mla_backend
from ..lora.adapters import Adapter, digests_of, read_adapters
from ..lora.bank import adapter_bytes
from ..models.config import ModelConfig, ModelSource, read_model
from ..models.sharding import Sharding
from ..quantization.config import Fp8Scheme, choose_scheme
from .checkpoint import Checkpoint, DummyWeights, Weights
from .hub import model_folder
from .tensor_reader import weight_bytes


@dataclass(frozen=True)
class RankConfig:
    settings: EngineSettings
    device: torch.device
    place: Place
    source: ModelSource
    dtype: torch.dtype
    scheme: Fp8Scheme | None
    kv_specs: KvCacheSpecs
    layout: KvLayout
    sharding: Sharding
    kernels: Kernels
    open_weights: Callable[[], Weights]  # fetches them, the first time
    weight_bytes: int  # with the adapters
    adapters: dict[str, Adapter]  # by name


def build_rank_config(
    settings: EngineSettings, ranks: Ranks, device: torch.device, cache_folder: Path
) -> RankConfig:
    """All ranks do this together, and must come to the same choices."""
    source = read_model(model_folder(settings.model_path, with_weights=False))
    config, dtype_name = source.config, _choose_dtype(settings, source, device)
    dtype, on_gpu = getattr(torch, dtype_name), device.type == "cuda"
    if settings.quantization and config.traits.mixture:
        raise SetupError("--quantization is not implemented for experts; leave it out")
    scheme, kv_specs = choose_scheme(settings, source.scheme), _build_kv_specs(settings, config, dtype_name)
    whole = kv_specs[0].layout
    ranks.agree(
        {
            # GPUs of two kinds would pad a step differently, and their collectives would not meet.
            "the device": torch.cuda.get_device_name(device) if on_gpu else "the CPU",
            "quantization": str(scheme or "none"),
            "kv_cache_dtype": whole.kv_cache_dtype,
            "dtype": dtype_name,
            "config": config.digest(),
        }
    )
    if settings.pp_size > whole.layers:
        units = "layers" if whole.layers == config.layers else f"repeats of {len(config.pattern)} layers"
        raise SetupError(f"--pp-size {settings.pp_size} is more than this model's {whole.layers} {units}")
    place = Place.of(ranks.rank, ranks.size, settings.pp_size)
    layout = kv_specs[0].rank_layout(place)
    sharding = Sharding.of(
        config, whole.of_stage(place.stage, place.stages), place.rank, place.ranks, settings.ep_size
    )
    kernels = _choose_kernels(device, dtype, sharding)
    weights = cache(partial(_open_weights, settings, device, cache_folder))
    size_bytes = weight_bytes(sharding, dtype, scheme if on_gpu else None, weights)
    adapters = read_adapters(settings, sharding, dtype)
    ranks.agree({"--lora-paths": str(digests_of(adapters))})
    size_bytes += adapter_bytes(adapters.values(), sharding, dtype)
    return RankConfig(
        settings,
        device,
        place,
        source,
        dtype,
        scheme,
        kv_specs,
        layout,
        sharding,
        kernels,
        weights,
        size_bytes,
        adapters,
    )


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
    shape = config.layers_in_a_page, config.kv_heads, settings.page_size, config.head_size
    layout = KvLayout(*shape, dtype, asked if asked == "fp8_e4m3" else "auto")
    windows = map(config.window_at, range(len(config.pattern)))
    return KvCacheSpecs.from_layout(layout, windows, is_mla=config.traits.latent is not None)


def _open_weights(settings: EngineSettings, device: torch.device, cache_folder: Path) -> Weights:
    if settings.load_format == "dummy":
        return DummyWeights(device)
    return Checkpoint(model_folder(settings.model_path, with_weights=True), cache_folder)


def _choose_kernels(device: torch.device, dtype: torch.dtype, sharding: Sharding) -> Kernels:
    """Also creates the attention back end, so that a head shape is refused before any weight is fetched."""
    if device.type == "cpu":
        return TorchKernels()
    from ..kernels.triton_backend import TritonKernels  # a CPU build of torch comes without Triton

    kernels, latent = TritonKernels(device, dtype), sharding.config.traits.latent
    if latent:
        mla_backend(kernels, sharding, latent)
    else:
        mha_backend(kernels, sharding)
    return kernels
