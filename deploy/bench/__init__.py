"""`twostroke bench`, a load generator for any OpenAI-compatible server.

`workload.py` generates requests, `client.py` sends and times them, and `results.py` computes TTFT, ITL and
throughput. `sweep.py` repeats that at several rates, and `goodput.py` evaluates those runs. Flags and JSON
fields call TTFT `first_token` and ITL `gap`.
"""
