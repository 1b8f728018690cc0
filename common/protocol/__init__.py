"""The messages that routers, API servers and engines exchange.

Class names and field names are part of the wire format, so a rename would break rolling upgrades.
`tests/compatibility/` pins them.
"""
