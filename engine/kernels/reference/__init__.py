"""The reference kernels in plain PyTorch.

They are the CPU path, and the GPU kernels are tested against them.
"""
