"""`python -m twostroke.deploy.gpu_probe REPORT_FD`: lists the GPUs and exits.

Asking a GPU for its free memory makes a CUDA context, which only the end of the process gives back.
"""

import ctypes
import json
import sys

from ..common.errors import SetupError
from ..transfer.transports.cuda_driver import pci_address
from .parent import Parent
from .reports import Fatal, Gpu, GpusFound


def find_gpus(divide: int | None) -> GpusFound:
    """Tries two lanes only on the GPU `divide`, and only if that is the last."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return GpusFound([])  # without a driver there is no need to spend seconds on importing torch
    import torch

    if not torch.cuda.is_available():
        return GpusFound([])
    gpus = [
        Gpu(
            torch.cuda.get_device_name(index),
            *torch.cuda.mem_get_info(index),
            pci_address(index),
            index == divide == torch.cuda.device_count() - 1 and _divides_well(index),
        )
        for index in range(torch.cuda.device_count())
    ]
    return GpusFound(gpus, int(str(torch.version.cuda).partition(".")[0]))


def _divides_well(index: int) -> bool:
    """Two lanes were measured on Hopper, and need a library and a driver that not every machine has."""
    import torch

    from ..engine.green_contexts import stream_pairs

    if torch.cuda.get_device_capability(index)[0] != 9:
        return False
    try:
        return bool(stream_pairs(torch.device("cuda", index)))
    except SetupError:
        return False


def main() -> None:
    parent = Parent(int(sys.argv[1]))
    try:
        parent.report(find_gpus(json.loads(parent.settings_json)))
    except (RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        parent.report(Fatal(f"cannot use every GPU ({cause}); choose some with CUDA_VISIBLE_DEVICES"))
        sys.exit(1)


if __name__ == "__main__":
    main()
