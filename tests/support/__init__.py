"""Helpers that the tests share.

`models` writes tiny checkpoints, `servers` starts real and fake servers, and `harness` runs one component
under a test's control. `gpu` serves the kernel tests, and `system` and `kube` the system tests. `chaos`
injects faults into real clusters, and `simulation` into simulated ones.
"""
