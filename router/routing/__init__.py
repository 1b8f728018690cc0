"""Chooses the workers for a request: by model name and version, by health, and by the routing policy."""
