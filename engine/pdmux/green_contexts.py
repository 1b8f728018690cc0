"""Creates pairs of CUDA streams that run on disjoint sets of a GPU's SMs, with CUDA green contexts.

It calls the driver directly, because the green contexts that torch creates may share SMs.
"""

from typing import Any, NamedTuple

import torch

from ...common.errors import SetupError

_DECODE_SHARES = (1 / 4, 5 / 16, 3 / 8, 1 / 2)  # 32, 40, 48 and 64 of Hopper's 132 SMs
_SM_STEP = 8  # Hopper assigns SMs in groups of eight
SPLITS = len(_DECODE_SHARES) + 1  # the most SM partitions, counting the undivided GPU


class StreamPair(NamedTuple):
    """A stream for decode, and one for prefill on the remaining SMs."""

    decode_sms: int
    prefill_sms: int
    decode: torch.cuda.Stream
    prefill: torch.cuda.Stream
    is_whole: bool = False  # whether both streams have all SMs


def stream_pairs(device: torch.device) -> list[StreamPair]:
    """Returns a pair for each partition, by rising `decode_sms`. In the last, both streams have all SMs."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise SetupError("--enable-pdmux needs cuda-bindings; install the extra twostroke[pdmux]") from None

    def call(name: str, *arguments: Any) -> Any:
        try:
            status, *values = getattr(driver, name)(*arguments)
        except RuntimeError as error:  # an older driver lacks the function
            raise SetupError(f"--enable-pdmux needs a driver for CUDA 12.5 or later: {error}") from None
        if status != driver.CUresult.CUDA_SUCCESS:
            raise SetupError(f"--enable-pdmux cannot divide {device}: {name} failed with {status.name}")
        return values if len(values) > 1 else values[0]

    def stream_on(sms: Any) -> torch.cuda.Stream:
        description = call("cuDevResourceGenerateDesc", [sms], 1)
        flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = call("cuGreenCtxCreate", description, gpu, flag)
        handle = call("cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        return torch.cuda.get_stream_from_external(int(handle), device)

    gpu = call("cuDeviceGet", device.index)
    whole = call("cuDeviceGetDevResource", gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    total, pairs = whole.sm.smCount, []
    if total < 2 * _SM_STEP:
        raise SetupError(f"--enable-pdmux needs {2 * _SM_STEP} SMs or more, and {device} has {total}")
    for count in sorted({max(1, round(total * share / _SM_STEP)) * _SM_STEP for share in _DECODE_SHARES}):
        (part,), _, rest = call("cuDevSmResourceSplitByCount", 1, whole, 0, count)
        pairs.append(StreamPair(part.sm.smCount, rest.sm.smCount, stream_on(part), stream_on(rest)))
    decode, prefill = torch.cuda.Stream(device), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    return [*pairs, StreamPair(total, total, decode, prefill, is_whole=True)]
