"""The transformers back end, which runs transformers' own modules on the engine's paged KV cache.

`source.py` reads the model's configuration, and `probe.py` learns its attention shapes without weights.
`model.py` then loads it (`weights.py`, `tensor_parallel.py`), verifies it (`self_check.py`), and replaces the
modules for which the engine has kernels (`fusion.py`). `attention.py` connects it to the KV cache.
"""
