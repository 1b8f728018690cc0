"""The transports, which copy byte ranges from one worker's KV pool into another's.

`interface.py` defines what a transport does, and `registry.py` starts the one that
`--disaggregation-transfer-backend` names: `tcp.py`, `cuda_ipc/`, or Mooncake or NIXL in `rdma/`.
"""
