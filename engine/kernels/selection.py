"""Decides whether a device gets the tuned kernels, and explains the decision for the log and for `doctor`."""

from typing import NamedTuple

import torch

# Gluon's API changes between releases, so the Gluon kernels are used only with these.
# pyproject.toml allows the same releases.
TESTED_TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")
_HOPPER = 9


def has_tuned_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the tuned tile sizes and our Hopper kernels apply, as they do for 16-bit models on Hopper."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_properties(device).major == _HOPPER
    return is_hopper and dtype.itemsize == 2


def triton_is_tested() -> bool:
    """Whether the installed Triton is a release on which the Gluon kernels may be imported."""
    return _triton_version().startswith(tuple(f"{release}." for release in TESTED_TRITON_RELEASES))


class KernelChoice(NamedTuple):
    is_tuned: bool
    description: str  # names the kernels, and gives the reason if they are not the tuned ones


def choice_of_kernels(device: torch.device, dtype: torch.dtype, is_invariant: bool = False) -> KernelChoice:
    """`is_invariant` says that deterministic mode is on, in which a Triton GEMM takes the place of cuBLAS."""
    mode = " in deterministic mode" if is_invariant else ""
    if device.type == "cpu":
        kernels = f"the PyTorch reference kernels for the CPU{mode} (torch {torch.__version__})"
        return KernelChoice(False, kernels)
    suffix = f"{mode} (torch {torch.__version__}, Triton {_triton_version()})"
    if not has_tuned_kernels(device, dtype):
        gpu = torch.cuda.get_device_properties(device)
        reason = (
            "the tuned kernels need --dtype bfloat16 or float16"
            if gpu.major == _HOPPER
            else f"the tuned kernels need compute capability 9.0, and this GPU has {gpu.major}.{gpu.minor}"
        )
        kernels = "the general Triton kernels" if is_invariant else "the general Triton kernels and cuBLAS"
        return KernelChoice(False, f"{kernels}{suffix}, because {reason}")
    if not triton_is_tested():
        first, *_, last = TESTED_TRITON_RELEASES
        reason = f"the Gluon GEMM needs Triton {first} to {last}; `pip install .` brings such a release"
        gemm = "Triton GEMM" if is_invariant else "cuBLAS"
        return KernelChoice(False, f"the Hopper kernels with the slower {gemm}{suffix}, because {reason}")
    return KernelChoice(True, f"the tuned Hopper kernels with the Gluon GEMM{suffix}")


def _triton_version() -> str:
    import triton  # an engine on the CPU never pays for this import

    return str(triton.__version__)
