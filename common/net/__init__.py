"""Addresses, sockets, HTTP connections and TLS."""
