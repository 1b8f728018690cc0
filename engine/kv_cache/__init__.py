"""The paged KV cache: its page pool, its prefix cache, and the pages that each request holds."""
