"""Injects faults into real workers under load. `python -m tests.support.chaos` runs many random ones."""
