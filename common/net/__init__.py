"""Networking that all processes share: addresses, ZMQ sockets, HTTP connections, TLS and the reactor."""
