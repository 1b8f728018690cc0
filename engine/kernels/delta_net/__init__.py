"""The interface and the Triton kernels of Gated DeltaNet, a linear attention with a recurrent state."""
