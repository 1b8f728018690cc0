"""The attention back ends for GPUs, and their kernels."""
