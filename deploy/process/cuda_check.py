"""Stops start-up where there is an NVIDIA GPU that the installed torch cannot use, and names the remedy.

`torch.cuda.is_available()` is False both without a GPU and with a broken install. Only the first case may
fall back to the CPU, so this module asks the driver itself. torch is imported only if a GPU is present.
"""

import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from ...common.errors import SetupError
from ...transfer.transports.cuda_ipc import driver

TORCH_REQUIREMENT = "torch>=2.11,<2.17"  # as in pyproject.toml
_OR_USE_CPU = "To run on the CPU instead, pass --device cpu."

_CUDA_ERROR_NO_DEVICE = 100
# What to do about the errors that `cuInit` returns only on a machine with a GPU, by their `CUresult`.
_DRIVER_REMEDIES = {
    802: "Start nvidia-fabricmanager, in the same version as the driver.",
    803: (
        "The driver's kernel module and its libcuda.so.1 have different versions. Reboot if the driver was "
        "just upgraded, and take any CUDA `compat` folder out of LD_LIBRARY_PATH."
    ),
    804: "This GPU cannot use CUDA forward compatibility. Take the `compat` folder out of LD_LIBRARY_PATH.",
}
_GENERAL_REMEDY = (
    "Check that nvidia-smi works and that the nvidia-uvm module is loaded, and take any CUDA `stubs` folder "
    "out of LD_LIBRARY_PATH. A container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility."
)


class TorchBuild(NamedTuple):
    """One of the package indexes at download.pytorch.org. Compute capability 8.6 is written as 86."""

    index_name: str
    oldest_driver_cuda: tuple[int, int]
    compute_capabilities: range


# Best first. PyTorch publishes cu128 up to torch 2.11 and cu126 up to torch 2.14, and pip takes the newest
# release in the index. cu126 runs on every CUDA 12 driver. Triton cannot compile for GPUs older than 7.0.
_TORCH_BUILDS = (
    TorchBuild("cu130", (13, 0), range(75, 130)),
    TorchBuild("cu128", (12, 8), range(75, 130)),
    TorchBuild("cu126", (12, 0), range(70, 100)),
)


def require_working_cuda(device_folder: Path = Path("/dev")) -> bool:
    """Returns whether an NVIDIA GPU is visible. Raises `SetupError` if one is and torch cannot use it."""
    if not _driver_has_gpus(device_folder):
        return False
    import torch

    driver_cuda = driver.cuda_version()
    if torch.version.cuda is None:
        problem = "is built without CUDA"
    elif int(torch.version.cuda.partition(".")[0]) > driver_cuda[0]:
        problem = f"is built for CUDA {torch.version.cuda} and needs a newer driver"
    elif not torch.cuda.is_available():
        problem = f"is built for CUDA {torch.version.cuda} and cannot initialize it"
    else:
        return True
    # The newest GPU decides, since an older one beside it often only drives a display.
    capability = max(map(driver.compute_capability, range(driver.device_count())))
    raise SetupError(
        f"this machine has an NVIDIA GPU whose driver supports CUDA {driver_cuda[0]}.{driver_cuda[1]}, but "
        f"torch {torch.__version__} {problem}. {_OR_USE_CPU} {_install_advice(capability)}"
    )


def missing_kernels(gpu_index: int) -> str | None:
    """Returns what to install if this build of torch has no kernels for the GPU, or else None."""
    import torch

    major, minor = torch.cuda.get_device_capability(gpu_index)
    capability, architectures = 10 * major + minor, torch.cuda.get_arch_list()
    if torch.version.cuda is None or any(_runs_on(each, capability) for each in architectures):
        return None
    return (
        f"GPU {gpu_index} ({torch.cuda.get_device_name(gpu_index)}) has compute capability {major}.{minor}, "
        f"but torch {torch.__version__} has kernels only for {', '.join(architectures)}. To use other GPUs, "
        f"set CUDA_VISIBLE_DEVICES. {_OR_USE_CPU} {_install_advice(capability)}"
    )


def _driver_has_gpus(device_folder: Path) -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        driver.initialize()
        return driver.device_count() > 0
    except OSError as error:
        status = error.status if isinstance(error, driver.DriverError) else 0
        # An image with CUDA's libraries gives other errors on a machine that has no GPU at all.
        has_gpu = status in _DRIVER_REMEDIES or any(device_folder.glob("nvidia[0-9]*"))
        if status == _CUDA_ERROR_NO_DEVICE or not has_gpu:
            return False
        remedy = _DRIVER_REMEDIES.get(status, _GENERAL_REMEDY)
        raise SetupError(
            f"this machine has an NVIDIA GPU, but its driver does not work ({error}). {remedy} {_OR_USE_CPU}"
        ) from None


def _runs_on(architecture: str, capability: int) -> bool:
    """A cubin (`sm_86`) runs on later GPUs of its own major version, and PTX (`compute_86`) on all later."""
    kind, _, number = architecture.partition("_")
    built_for = int(number.rstrip("af"))
    return built_for <= capability and (kind == "compute" or built_for // 10 == capability // 10)


def _install_advice(capability: int) -> str:
    """Returns a sentence that ends with the pip command, so that the command is easy to copy."""
    builds = [build for build in _TORCH_BUILDS if capability in build.compute_capabilities]
    if not builds:
        return f"No supported build of torch runs on compute capability {capability / 10:.1f}."
    fitting = [build for build in builds if build.oldest_driver_cuda <= driver.cuda_version()]
    index_url = f"https://download.pytorch.org/whl/{(fitting or builds)[0].index_name}"
    # Without --force-reinstall, pip would keep the installed torch, which meets the requirement too.
    pip = f"{shlex.quote(sys.executable)} -m pip"
    command = f"{pip} install --force-reinstall '{TORCH_REQUIREMENT}' --index-url {index_url}"
    if fitting:
        return f"To use the GPU, install the build that fits it and its driver: {command}"
    return f"To use the GPU, upgrade its driver to release 580 or later (CUDA 13), and then run: {command}"
