"""One engine for every role: scheduling, page accounting, the model and its kernels."""
