"""`python -m twostroke.deploy.gpu_probe REPORT_FD`: lists the GPUs and exits.

Asking a GPU for its free memory makes a CUDA context, which only the end of the process gives back.
"""

import ctypes
import sys

from .parent import Parent
from .reports import Fatal, Gpu, GpusFound


def find_gpus() -> list[Gpu]:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []  # without a driver there is no need to spend seconds on importing torch
    import torch

    if not torch.cuda.is_available():
        return []
    return [
        Gpu(torch.cuda.get_device_name(index), *torch.cuda.mem_get_info(index))
        for index in range(torch.cuda.device_count())
    ]


def main() -> None:
    parent = Parent(int(sys.argv[1]))
    try:
        parent.report(GpusFound(find_gpus()))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        parent.report(Fatal(f"cannot use every GPU ({cause}); choose some with CUDA_VISIBLE_DEVICES"))
        sys.exit(1)


if __name__ == "__main__":
    main()
