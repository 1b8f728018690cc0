"""Authentication and access rules: the cluster key, API keys, and which addresses may be dialled."""
