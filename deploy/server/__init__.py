"""The process that answers HTTP: a router, or the API server of a worker."""
