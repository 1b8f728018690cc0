"""Decides what `--enable-deterministic-inference` covers, and what two workers in that mode must share.

`rank_config.py` calls it before any weight is downloaded.
"""

import platform

import torch

from ... import __version__
from ...common.config.engine import EngineSettings
from ...common.errors import SetupError
from ..models.config import LINEAR, ModelConfig

_FLAG = "--enable-deterministic-inference"


def check_is_covered(settings: EngineSettings, config: ModelConfig) -> None:
    """Refuses a model that has a layer without a batch-invariant kernel."""
    uncovered = {
        "the transformers back end": config.arch.transformers,
        "recurrent layers": LINEAR in config.pattern,
    }
    if part := next((part for part, is_used in uncovered.items() if is_used), None):
        raise SetupError(
            f"{_FLAG} does not cover {part}, which {settings.model_path} needs; leave the flag out"
        )


def describe_arithmetic(settings: EngineSettings, device: torch.device) -> str:
    """Names everything besides the model and its dtypes that decides the bits of a result.

    The text is part of the fingerprint, so workers exchange pages and take over each other's requests only if
    theirs are equal. TP and EP decide which products a rank sums, and a release of a library may change a
    kernel. The PP size, the page size and pdmux change no bit.
    """
    parts = [f"TP {settings.tp_size}", f"EP {settings.ep_size}", f"Twostroke {__version__}"]
    parts.append(f"torch {torch.__version__}")
    if device.type == "cpu":
        return ", ".join((f"{platform.machine()} CPU", *parts))
    import triton  # a CPU build of torch comes without Triton

    return ", ".join((torch.cuda.get_device_name(device), *parts, f"Triton {triton.__version__}"))
