"""The HTTP API that routers and workers share. Start with `routes.py`, where a request enters."""
