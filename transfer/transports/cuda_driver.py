"""The few calls of the CUDA driver that torch does not offer without pickling."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

HANDLE_BYTES = 64
_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise OSError(f"{name} failed: {(text.value or b'unknown error').decode()}")


def current_context() -> int:
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    return context.value or 0


def use_context(context: int) -> None:
    _call("cuCtxSetCurrent", c_void_p(context))


def pci_address(number: int) -> str:
    """Of one of the visible GPUs, as sysfs spells it."""
    device, text = c_int(), ctypes.create_string_buffer(32)
    _call("cuDeviceGet", byref(device), number)
    _call("cuDeviceGetPCIBusId", text, len(text), device)
    domain, _, rest = text.value.decode().lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def share(pointer: int) -> tuple[bytes, int]:
    """The handle of the allocation that holds `pointer`, and the pointer's offset in it."""
    base, size, handle = c_uint64(), c_size_t(), _Handle()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(pointer))
    _call("cuIpcGetMemHandle", byref(handle), base)
    return bytes(handle), pointer - base.value


def map_shared(handle: bytes) -> int:
    base = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(base), _Handle.from_buffer_copy(handle), _ENABLE_PEER_ACCESS)
    return base.value


def unmap_shared(base: int) -> None:
    _call("cuIpcCloseMemHandle", c_uint64(base))


def copy(target: int, source: int, size: int, stream: int) -> None:
    _call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))
