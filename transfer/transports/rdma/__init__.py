"""The transports that use a transfer library, Mooncake or NIXL."""
