"""The attention back-end interface, and the Triton back ends with their kernels."""
