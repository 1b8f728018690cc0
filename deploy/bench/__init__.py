"""`twostroke bench`: a load generator for any OpenAI-compatible server. `load.run_bench` is its core."""
