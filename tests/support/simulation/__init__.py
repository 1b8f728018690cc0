"""Seeded fault injection on top of `twostroke.deploy.simulator`.

One seed fixes a cluster (`scenario.py`), its requests (`workload.py`) and its faults (`faults.py`). `run.py`
plays it and raises a `Violation` if a token is wrong, an error has no excuse, a KV write touches a page that
was released, or anything is left over at the end. `python -m tests.support.simulation` runs many seeds.

The leak checks read private attributes of the code under test, because they must prove those empty.
"""
