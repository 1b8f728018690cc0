"""The `Kernels` of the CPU in deterministic mode. The loader creates them in place of `TorchKernels`."""

from ..reference.backend import TorchKernels


class InvariantTorchKernels(TorchKernels):
    """Implements `Kernels` in PyTorch, with results that do not depend on the batch or on the threads."""

    is_batch_invariant = True
