"""Matrix products on the CPU. A decode step is bound by reading the weights, so their storage matters."""

import os

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Linear

_FLOAT32_ROUNDING = 2.0**-24
_ROWS_AT_ONCE = 1024
_LEAST_FOR_ONEDNN = 2**17  # weights; with fewer, finding or compiling its kernel takes longer than it saves
# oneDNN and torch each keep a kernel for every shape, and so for every number of rows. A step needs a few.
# At their default of 1,024, a worker's memory creeps up by hundreds of MiB.
_KERNEL_CACHES, _KERNELS_KEPT = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "32"


def cpu_linear(weight: Tensor, bias: Tensor | None, shared: bool) -> Linear:
    if weight.dtype == torch.float32:
        # FBGEMM stores float16, and computes in float32. That halves the reading and changes no result.
        if "fbgemm" in torch.backends.quantized.supported_engines and _fits_float16(weight):
            halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
            halved_product = torch.ops.quantized.linear_dynamic_fp16.default
            return lambda x: halved_product(x, halved)
        # For a few rows oneDNN is about twice as fast as torch's default, and faster still when prepacked.
        is_large = weight.numel() >= _LEAST_FOR_ONEDNN
        if is_large and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            for name in _KERNEL_CACHES:  # read at the first product
                os.environ.setdefault(name, _KERNELS_KEPT)
            packed = weight if shared else torch.ops.mkldnn._reorder_linear_weight(weight, 8)
            product = torch.ops.mkldnn._linear_pointwise.default
            return lambda x: product(x, packed, bias, "none", [], "")
    return lambda x: functional.linear(x, weight, bias)


def _fits_float16(weight: Tensor) -> bool:
    """True for weights from a 16-bit checkpoint: float16 loses less of them than float32 arithmetic does."""
    return all(
        torch.dist(rows, rows.half().float()) <= _FLOAT32_ROUNDING * torch.linalg.vector_norm(rows)
        for rows in torch.split(weight, _ROWS_AT_ONCE)
    )
