"""The kernels of a forward pass: Triton kernels for GPUs, and reference kernels in plain PyTorch."""
