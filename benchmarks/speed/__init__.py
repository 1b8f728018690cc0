"""The speed table: decode steps, TTFT and throughput over HTTP, against their floors and another server.

`__main__.py` is the command. `models.py` has the shapes, `rows.py` the workloads, and `floors.py` the least
time that the hardware allows for each.
"""
