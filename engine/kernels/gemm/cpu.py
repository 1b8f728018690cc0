"""GEMMs on the CPU. A decode step is bound by reading the weights, so their storage matters."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from ..interface import Kernels, LinearKernel, TorchLinear

_FLOAT32_ROUNDING = 2.0**-24
_ROWS_PER_CHECK = 1024
_MIN_ONEDNN_WEIGHTS = 2**17  # with fewer, finding or compiling a kernel takes longer than it saves
# oneDNN and torch each keep a kernel for every shape, and so for every number of rows. A step needs a few.
# At their default of 1,024, a worker's memory creeps up by hundreds of MiB.
_KERNEL_CACHES, _KERNELS_KEPT = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "32"


def cpu_linear(kernels: Kernels, weight: Tensor, bias: Tensor | None, shared: bool) -> LinearKernel:
    """Picks the fastest GEMM for this matrix. A `shared` matrix stays alive, so oneDNN does not copy it."""
    if weight.dtype == torch.float32 and weight.is_cpu:  # tests also run the reference on GPU tensors
        if "fbgemm" in torch.backends.quantized.supported_engines and _fits_float16(weight):
            return FbgemmLinear(kernels, weight, bias)
        is_large = weight.numel() >= _MIN_ONEDNN_WEIGHTS
        if is_large and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            return OneDnnLinear(kernels, weight, bias, repack=not shared)
    return TorchLinear(kernels, weight, bias)


class FbgemmLinear(LinearKernel):
    """Runs a GEMM in FBGEMM, which stores the weights in float16 and computes in float32.

    That halves the memory traffic and changes no result.
    """

    is_repacked = True

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(kernels)
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self._gemm: Callable[..., Tensor] = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, x: Tensor) -> Tensor:
        return self._gemm(x, self.packed)


class OneDnnLinear(LinearKernel):
    """Runs a GEMM in oneDNN.

    For a few tokens oneDNN is about twice as fast as torch's default, and faster still with repacked weights.
    """

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None, repack: bool) -> None:
        super().__init__(kernels)
        for name in _KERNEL_CACHES:  # the libraries read these at the first GEMM
            os.environ.setdefault(name, _KERNELS_KEPT)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 8) if repack else weight
        self.bias, self.is_repacked = bias, repack
        self._gemm: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: Tensor) -> Tensor:
        return self._gemm(x, self.weight, self.bias, "none", [], "")


def _fits_float16(weight: Tensor) -> bool:
    """Whether storing the weights in float16 adds less error than float32 arithmetic does.

    That is so for weights from a 16-bit checkpoint.
    """
    return all(
        torch.dist(rows, rows.half().float()) <= _FLOAT32_ROUNDING * torch.linalg.vector_norm(rows)
        for rows in torch.split(weight, _ROWS_PER_CHECK)
    )
