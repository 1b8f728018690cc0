"""`twostroke up --ray` runs the workers on the nodes of a Ray cluster, and `twostroke scale` resizes them.

`workers.py` is the entry point. It keeps a `WorkerSlot` for each worker (`pools.py`), and each slot starts
one `WorkerRun` after another in its placement group. Only `workers.py`, `session.py`, `worker_run.py` and
`actor.py` import Ray.
"""
