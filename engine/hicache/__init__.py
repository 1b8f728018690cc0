"""The hierarchical cache, which keeps KV pages in host memory and in storage."""
