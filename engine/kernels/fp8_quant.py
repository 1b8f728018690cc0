"""FP8 (E4M3) in Triton: the conversions and the dynamic scale, for the kernels that read or write FP8.

Before Ada, Triton has no FP8 type, so there a kernel takes FP8 as bytes and converts them with integer
operations.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor

from .interface import FP8
from .launch import kernel


@functools.cache
def storage_type(device: torch.device) -> torch.dtype:
    """Returns the dtype in which kernels on this device take FP8 tensors."""
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return FP8 if has_fp8 else torch.uint8


def as_storage_type(tensor: Tensor) -> Tensor:
    """Views an FP8 tensor in its device's `storage_type`. Any other tensor is returned as it is."""
    return tensor.view(storage_type(tensor.device)) if tensor.dtype == FP8 else tensor


@kernel
def round_to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest FP8 value, and returns it as float32. It saturates, and NaN stays NaN.

    A kernel that also stores the FP8 value must use this instead of `fp8_to_fp16(to_fp8(x))`, for which ptxas
    12.8 assigns wrong registers.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    # Adding 2**20 times the leading bit leaves three mantissa bits. Below 2**-6, FP8 is subnormal.
    leading = tl.maximum(size, 0.015625).to(tl.int32, bitcast=True) & 0x7F800000
    large = (leading + (20 << 23)).to(tl.float32, bitcast=True)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    rounded = ((size + large - large).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@kernel
def to_fp8(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Converts float32 to the nearest FP8 value, in the type `STORED`."""
    if STORED.is_fp8() and tl.target_info.cuda_capability_geq(9):  # on Ada, Triton rounds to float16 first
        stored = x.to(STORED)
    else:
        half = (tl.abs(round_to_fp8(x)) * 0.00390625).to(tl.float16).to(tl.int16, bitcast=True)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (tl.where(x == x, half.to(tl.int32) >> 7, 0x7F) | sign).to(tl.uint8).to(STORED, bitcast=True)
    return stored


@kernel
def fp8_to_fp16(stored: tl.tensor) -> tl.tensor:
    """Converts FP8 to float16, which holds every value exactly."""
    if stored.dtype.is_fp8():
        wide = stored.to(tl.float16)
    else:
        size, sign = stored.to(tl.uint16) & 0x7F, stored.to(tl.uint16) & 0x80
        bits = tl.where(size == 0x7F, 0x7E00, size << 7).to(tl.uint16) | (sign << 8)
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    return wide


@kernel
def load_widened(pointers: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Loads cached values as `TYPE`. It does not apply an FP8 cache's scale."""
    stored = tl.load(pointers)
    if stored.dtype.primitive_bitwidth == 8:
        stored = fp8_to_fp16(stored).to(TYPE)
    return stored


@kernel
def dynamic_scale(largest: tl.tensor, NORMED: tl.constexpr) -> tl.tensor:
    """Returns a row's scale from its largest magnitude. The reference `quantise_rows` explains the rule."""
    largest = tl.maximum(largest, 2.0**-100)
    leading = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return largest * (1 / 448) if NORMED else leading * (1 / 128)
