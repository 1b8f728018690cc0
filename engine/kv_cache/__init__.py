"""The paged KV cache: the layer groups' specs, the page pool with its prefix cache, and the allocator."""
