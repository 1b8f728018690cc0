"""ctypes bindings for the few CUDA driver calls that Twostroke makes directly.

The transports use them for IPC handles, which torch shares only by pickling, and to set a thread's CUDA
context. The start-up checks use them to describe the GPUs when torch cannot initialise CUDA.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

HANDLE_BYTES = 64
_ENABLE_PEER_ACCESS = 1
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # values of `CUdevice_attribute`


class DriverError(OSError):
    """A driver call failed. `status` is the `CUresult` that it returned."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{name} failed: {(text.value or b'unknown error').decode()}", status)


def _read_int(name: str, *arguments: object) -> int:
    value = c_int()
    _call(name, byref(value), *arguments)
    return value.value


def initialize() -> None:
    """Loads and starts the driver, which creates no CUDA context. Raises `OSError` if either step fails."""
    _call("cuInit", 0)


def cuda_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports, such as (12, 4)."""
    version = _read_int("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def device_count() -> int:
    return _read_int("cuDeviceGetCount")


def compute_capability(number: int) -> int:
    """The compute capability of a visible GPU, with 8.6 written as 86."""
    device = _read_int("cuDeviceGet", number)
    major = _read_int("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
    return 10 * major + _read_int("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)


def current_context() -> int:
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    return context.value or 0


def use_context(context: int) -> None:
    """Makes `context` the CUDA context of the calling thread."""
    _call("cuCtxSetCurrent", c_void_p(context))


def pci_address(number: int) -> str:
    """Returns the PCI address of a visible GPU as sysfs spells it, such as 0000:1b:00.0."""
    device, text = _read_int("cuDeviceGet", number), ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", text, len(text), device)
    domain, _, rest = text.value.decode().lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def share(pointer: int) -> tuple[bytes, int]:
    """Returns the IPC handle of the allocation that holds `pointer`, and the pointer's offset in it."""
    base, size, handle = c_uint64(), c_size_t(), _Handle()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(pointer))
    _call("cuIpcGetMemHandle", byref(handle), base)
    return bytes(handle), pointer - base.value


def map_shared(handle: bytes) -> int:
    """Maps another process's allocation, and returns its base address in this process."""
    base = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(base), _Handle.from_buffer_copy(handle), _ENABLE_PEER_ACCESS)
    return base.value


def unmap_shared(base: int) -> None:
    _call("cuIpcCloseMemHandle", c_uint64(base))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queues a device-to-device copy of `size` bytes on `stream`."""
    _call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))
