"""The kernels and back ends of DeepSeek's multi-head latent attention (MLA), dense and sparse."""
