"""`twostroke plan` finds how many prefill and decode workers a workload needs to meet its SLO.

`probe.py` times a live worker, and `fit.py` turns those times into a `Profile`. `sizing.py` estimates the
pool sizes from the profile with queueing formulas, and `search.py` refines them by simulating layouts through
`prediction.py`. `comparison.py` instead takes a number of devices, and finds their goodput with and without
disaggregation.
"""
