"""Loads the matrices of linear and MoE layers in any weight format.

`configs/` reads a checkpoint's description of its quantisation into a `QuantConfig`, which gives each module
a `WeightFormat`. A class in `formats/` converts one published format to the layout that the kernels take. The
methods in `methods.py` fuse and stack the modules of a layer, whatever their format, and bind the kernel.
`online.py` is `--quantization fp8`, and `activation_scales.py` reads the static scales of inputs and of KV.
"""
