"""Faults at random on real workers under load. `python -m tests.support.chaos` is the long run."""
