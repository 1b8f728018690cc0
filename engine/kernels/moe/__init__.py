"""The Triton kernels of an MoE layer. `layer.py` runs routing, two grouped GEMMs and the combination."""
