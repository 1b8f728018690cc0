"""The cuda-ipc transport, for two workers on one host. The sender maps the receiver's KV pool."""
