"""The decode worker's part of a hand-off: it reserves pages, and receives a prompt's KV in them.

`importer.py` runs each hand-off, `admission.py` decides when it gets pages, and `peer.py` connects to one
prefill worker.
"""
