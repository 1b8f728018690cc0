"""The messages that routers, API servers and engines send each other."""
