"""The mooncake and nixl transports. They use RDMA where the host has a NIC, and otherwise NVLink or TCP.

`mooncake.py` and `nixl.py` wrap the two transfer engines behind the protocols in `base.py`. Everything else
is shared: `transport.py` opens a `channel.py` for each peer, which drives a `writer.py`.
"""
