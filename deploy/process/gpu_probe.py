"""A short-lived process that reports this machine's GPUs to its parent. `child.probe_gpus` starts it.

Querying a GPU's free memory creates a CUDA context, which is released only when the process exits.
"""

import json
import sys

from ...common.errors import SetupError
from ...transfer.transports.cuda_ipc.driver import pci_address, share
from .cuda_check import missing_kernels, require_working_cuda
from .parent import Fatal, Gpu, GpusFound, Parent


def find_gpus(pdmux_gpu: int | None) -> GpusFound:
    """Describes every visible GPU.

    The test for pdmux runs only on `pdmux_gpu`, the first GPU that `up` may use, and only if no GPU follows
    it, because `up` chooses pdmux by itself only when it has a single GPU.
    """
    if not require_working_cuda():
        return GpusFound([])  # Without a GPU, this saves the seconds that importing torch takes.
    import torch

    from ...engine.kernels.selection import choice_of_kernels

    gpus, count = [], torch.cuda.device_count()
    for index in range(count):
        kernels = choice_of_kernels(torch.device("cuda", index), torch.bfloat16)
        gpu = Gpu(
            torch.cuda.get_device_name(index),
            *torch.cuda.mem_get_info(index),
            pci_address(index),
            supports_pdmux=index == pdmux_gpu == count - 1 and _supports_pdmux(index),
            problem=missing_kernels(index),
            unreachable_by_ipc=tuple(owner for owner in range(count) if not _can_map(index, owner)),
            kernels=kernels.description,
            has_tuned_kernels=kernels.is_tuned,
        )
        gpus.append(gpu)
    return GpusFound(gpus, int(str(torch.version.cuda).partition(".")[0]))


def _can_map(writer: int, owner: int) -> bool:
    """Whether a process on the GPU `writer` can map, through CUDA IPC, a tensor on the GPU `owner`."""
    import torch

    if writer != owner:
        # MIG instances of one card have the same PCI address, and CUDA IPC does not cross instances.
        return pci_address(writer) != pci_address(owner) and torch.cuda.can_device_access_peer(writer, owner)
    return _allocations_have_ipc_handles(owner)


def _allocations_have_ipc_handles(index: int) -> bool:
    """Whether tensors have CUDA IPC handles. With `expandable_segments` or `cudaMallocAsync` they do not."""
    import torch

    with torch.cuda.device(index):
        tensor = torch.empty(1, device="cuda")
        try:
            share(tensor.data_ptr())
        except OSError:
            return False
    return True


def _supports_pdmux(index: int) -> bool:
    """Whether this GPU has working green contexts and is a Hopper, on which pdmux was measured."""
    import torch

    from ...engine.pdmux.green_contexts import stream_pairs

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
    except SetupError as error:
        parent.report(Fatal(str(error)))
        sys.exit(1)
    except (RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        parent.report(Fatal(f"cannot use every GPU ({cause}); choose some with CUDA_VISIBLE_DEVICES"))
        sys.exit(1)


if __name__ == "__main__":
    main()
