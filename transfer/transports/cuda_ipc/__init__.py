"""The transport between two processes on one host, which maps the peer's KV cache through CUDA IPC."""
