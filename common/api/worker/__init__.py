"""The HTTP API on a worker's own port, served by that worker's engines."""
