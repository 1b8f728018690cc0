"""Benchmarks of speed, memory and accuracy. Run one from the repository's root: `python -m benchmarks.NAME`.

docs/benchmarks.md has the results. A floor is the least time that the hardware allows for some work: the
larger of its bytes over the measured copy bandwidth, and its FLOPs over the measured GEMM throughput. "Of the
limit" is the floor divided by the measured time.

`footprint`, `hardware`, `raw_links`, `readers`, `request_cost_cases`, `rows`, `servers`, `shapes` and
`stand_in_worker` are helpers of the other modules.
"""
