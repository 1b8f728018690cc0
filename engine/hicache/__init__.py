"""HiCache, the hierarchical KV cache, which keeps pages in host memory and in storage. See `controller`."""
