"""Benchmarks of speed, memory and accuracy. Run one from the repository's root: `python -m benchmarks.NAME`.

docs/benchmarks.md has the results. A floor is the least time that the hardware allows for some work: the
larger of its bytes over the measured copy bandwidth, and its FLOPs over the measured GEMM throughput. "Of the
limit" is the floor divided by the measured time.

`footprint`, `hardware`, `in_process`, `raw_links`, `readers`, `request_cost_cases`, `servers`, `shapes`,
`stand_in_worker` and `tiny_models` are helpers of the other modules.
"""
