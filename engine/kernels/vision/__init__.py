"""The Triton kernels of a vision tower, whose attention has no mask and no KV cache."""
