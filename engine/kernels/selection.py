"""Decides whether a device gets the tuned kernels, and explains the decision for the log and for `doctor`."""

import torch

# Gluon's API changes between releases, so the Gluon GEMM is used only with those that it has run on.
# pyproject.toml allows the same releases.
TESTED_TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")
_HOPPER = 9


def has_tuned_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """The tuned tile sizes, cuDNN's attention and our own GEMMs are for 16-bit models on Hopper."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_properties(device).major == _HOPPER
    return is_hopper and dtype.itemsize == 2


def triton_is_tested() -> bool:
    return _triton_version().startswith(tuple(f"{release}." for release in TESTED_TRITON_RELEASES))


def describe_kernels(device: torch.device, dtype: torch.dtype) -> str:
    """Names the kernels that a model of that dtype runs on, and the reason if they are not the tuned ones."""
    if device.type == "cpu":
        return f"the PyTorch reference kernels (torch {torch.__version__}), because it is on the CPU"
    versions = f"(torch {torch.__version__}, Triton {_triton_version()})"
    if not has_tuned_kernels(device, dtype):
        gpu = torch.cuda.get_device_properties(device)
        reason = (
            "need --dtype bfloat16 or float16"
            if gpu.major == _HOPPER
            else f"need Hopper (compute capability 9.0), and this GPU has {gpu.major}.{gpu.minor}"
        )
        return f"the general Triton kernels and cuBLAS {versions}, because the tuned kernels {reason}"
    if not triton_is_tested():
        first, *_, last = TESTED_TRITON_RELEASES
        return (
            f"the tuned Hopper kernels {versions}, but with the slower cuBLAS in place of the Gluon GEMM, "
            f"which needs Triton {first} to {last}; `pip install .` brings a tested release"
        )
    return f"the tuned Hopper kernels with the Gluon GEMM {versions}"


def _triton_version() -> str:
    import triton  # an engine on the CPU never pays for this import

    return str(triton.__version__)
