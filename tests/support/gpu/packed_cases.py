"""Random weight-only quantised matrices for the kernel tests."""

import torch

from twostroke.engine.kernels.interface import FP8, PackedMatrix

from .kernel_cases import DEVICE


def random_matrix(name, n, k, dtype, group=32, experts=()):
    """Returns a matrix whose product with normal inputs has a standard deviation of about 1 or less."""

    def random_bytes(low, high, *shape):
        return torch.randint(low, high, (*experts, *shape), dtype=torch.uint8, device=DEVICE)

    kind, group = "fp4" if "fp4" in name else name[:4], {"mxfp4": 32, "nvfp4": 16}.get(name, group)
    codes, groups = random_bytes(0, 256, n, k if kind == "int8" else k // 2), -(-k // group)
    uniform = torch.rand(*experts, groups, n, device=DEVICE)
    if name == "mxfp4":
        largest = 126 - k.bit_length() // 2
        return PackedMatrix(kind, codes, random_bytes(largest - 5, largest + 1, groups, n), group)
    if name == "nvfp4":  # the high power makes some scales subnormal or zero
        output_scales = (1 + torch.rand(*experts, n, device=DEVICE)) / (700 * k**0.5)
        return PackedMatrix(kind, codes, (448 * uniform**6).to(FP8), group, output_scales=output_scales)
    levels = 16 if kind == "int4" else 256
    zero_points = random_bytes(0, levels, groups, n) if "zero points" in name else None
    return PackedMatrix(kind, codes, ((uniform - 0.2) * 4 / (levels * k**0.5)).to(dtype), group, zero_points)
