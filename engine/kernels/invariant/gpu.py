"""The `Kernels` of a GPU in deterministic mode. The loader creates them in place of `TritonKernels`."""

from ..triton_backend import TritonKernels


class InvariantTritonKernels(TritonKernels):
    """Replaces every kernel of `TritonKernels` whose order of summation follows the step's size."""

    is_batch_invariant = True
