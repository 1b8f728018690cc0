"""Decides what `--enable-deterministic-inference` covers, and what two workers in that mode must share.

The loader calls it before any weight is downloaded.
"""

import logging
import os
import platform
from hashlib import sha256

import torch

from ... import __version__
from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ..lora.adapters import Adapter, digests_of
from ..models.config import ModelConfig
from ..models.source import ModelSource

log = logging.getLogger(__name__)

_FLAG = "--enable-deterministic-inference"


def warn_of_vllm_switch(settings: EngineSettings) -> None:
    """Tells a user who has set vLLM's switch for this mode that it does nothing here."""
    is_set = os.environ.get("VLLM_BATCH_INVARIANT", "") not in ("", "0")
    if is_set and not settings.enable_deterministic_inference:
        log.warning("VLLM_BATCH_INVARIANT has no effect on Twostroke; use %s", _FLAG)


def check_is_covered(settings: EngineSettings, config: ModelConfig) -> None:
    """Refuses a model that has a layer without a batch-invariant kernel."""
    if config.arch.transformers:
        raise SetupError(
            f"{_FLAG} does not cover the transformers back end, which {settings.model_path} needs; "
            "leave the flag out"
        )


def describe_arithmetic(
    settings: EngineSettings, device: torch.device, source: ModelSource, adapters: dict[str, Adapter]
) -> str:
    """Names everything besides the model and its dtypes that decides the bits of a result.

    The text is part of the fingerprint, so workers exchange pages and take over each other's requests only if
    theirs are equal. The PP size, the page size and the number of SMs change no bit, and these do:

    - TP and EP decide which products a rank sums.
    - A layer that a LoRA adapter targets rounds its output before the activation, also for other requests.
    - Another release of Twostroke or of a library may have other kernels.
    - transformers computes RoPE's frequencies, with a function that two kinds of CPU may round differently.
    """
    if device.type == "cpu":
        parts = [f"{platform.machine()} CPU"]
    else:
        import triton  # a CPU build of torch comes without Triton

        parts = [torch.cuda.get_device_name(device), f"Triton {triton.__version__}"]
    parts += f"torch {torch.__version__}", f"Twostroke {__version__}"
    parts += f"TP {settings.tp_size}", f"EP {settings.ep_size}"
    parts.append(f"RoPE {_short_digest([(values.tolist(), scale) for values, scale in source.ropes])}")
    if adapters:
        parts.append(f"LoRA {_short_digest(sorted(set(digests_of(adapters).values())))}")
    return ", ".join(parts)


def lora_split_bytes(adapters: dict[str, Adapter]) -> int:
    """Returns the memory for one token's partial sums in a GPU's LoRA GEMM, which here always splits K."""
    if not adapters:
        return 0
    from ..kernels.lora import SMALL_TILE_SPLITS  # a CPU build of torch comes without Triton

    rank = max(weights.rank for adapter in adapters.values() for weights in adapter.modules.values())
    # Each of Q, K and V has its own rank, which is padded to a multiple of 16.
    return SMALL_TILE_SPLITS * 3 * -(-rank // 16) * 16 * torch.float32.itemsize


def _short_digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:8]
