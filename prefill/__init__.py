"""The prefill worker's part of a hand-off: it computes a prompt's KV, and sends it to a decode worker.

`exporter.py` runs each hand-off, `peers.py` tracks the decode workers, and `kv_writes.py` issues the writes.
"""
