"""The sums and the transcendental functions of the reference kernels, as PyTorch computes them.

PyTorch may round these differently for another batch size or number of threads. Deterministic mode therefore
gives the reference kernels the subclass in `invariant/cpu_math.py`. All else that they compute is a maximum
or a basic operation of IEEE 754, which has only one correct result.
"""

import torch
from torch import Tensor
from torch.nn import functional


class Arithmetic:
    """PyTorch's own operations. A reduction is over the last dimension, which it keeps with a size of 1."""

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiplies [..., rows, k] by [..., n, k], which gives [..., rows, n]."""
        return x @ weight.mT

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def mean(self, x: Tensor) -> Tensor:
        return x.mean(-1, keepdim=True)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        """Returns float32, whatever the dtype of `x`."""
        return torch.log_softmax(x, -1, dtype=torch.float32)

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def log1p(self, x: Tensor) -> Tensor:
        return x.log1p()

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def gelu(self, x: Tensor) -> Tensor:
        """Returns GELU's tanh approximation."""
        return functional.gelu(x, approximate="tanh")

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Returns `cap * tanh(x / cap)`. It may overwrite `x`."""
        return x.div_(cap).tanh_().mul_(cap)

    def cos_sin(self, angles: Tensor) -> Tensor:
        """Maps [..., n] to [..., 2 * n]: the cosines, and then the sines."""
        return torch.cat((angles.cos(), angles.sin()), dim=-1)


TORCH_ARITHMETIC = Arithmetic()
