"""The batch-invariant kernels, which `--enable-deterministic-inference` selects.

A kernel is batch-invariant if the bits of a token's result depend only on that token's inputs. They do not
depend on the other tokens of the step, on the token's place among them, or on the number of SMs or threads.
"""
