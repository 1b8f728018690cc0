"""CUDA streams on disjoint sets of a GPU's processors. torch's own green contexts may overlap."""

from typing import Any, NamedTuple

import torch

from ...common.errors import SetupError

_STREAM_SHARES = (1 / 4, 5 / 16, 3 / 8, 1 / 2)  # 32, 40, 48 and 64 of Hopper's 132 processors
_GROUP = 8  # Hopper hands processors out by eights
SPLITS = len(_STREAM_SHARES) + 1  # at most, with the undivided GPU


class StreamPair(NamedTuple):
    num_sms: int  # of the first
    for_streams: torch.cuda.Stream
    for_prompts: torch.cuda.Stream


def stream_pairs(device: torch.device) -> list[StreamPair]:
    """From the fewest processors for streams upwards. In the last pair, each has the whole GPU."""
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

    def stream_on(num_sms: Any) -> torch.cuda.Stream:
        description = call("cuDevResourceGenerateDesc", [num_sms], 1)
        flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = call("cuGreenCtxCreate", description, gpu, flag)
        handle = call("cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        return torch.cuda.get_stream_from_external(int(handle), device)

    gpu = call("cuDeviceGet", device.index)
    whole = call("cuDeviceGetDevResource", gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    total, pairs = whole.sm.smCount, []
    if total < 2 * _GROUP:
        raise SetupError(f"--enable-pdmux needs {2 * _GROUP} processors or more, and {device} has {total}")
    for count in sorted({max(1, round(total * share / _GROUP)) * _GROUP for share in _STREAM_SHARES}):
        (part,), _, rest = call("cuDevSmResourceSplitByCount", 1, whole, 0, count)
        pairs.append(StreamPair(part.sm.smCount, stream_on(part), stream_on(rest)))
    return [*pairs, StreamPair(total, torch.cuda.Stream(device), torch.cuda.Stream(device))]  # type: ignore[no-untyped-call]
