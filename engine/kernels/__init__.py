"""The operations of a step: Triton kernels for GPUs, and their twins in plain torch."""
