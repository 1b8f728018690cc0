"""The HTTP API and text handling, written once for routers and workers."""
