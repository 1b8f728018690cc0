"""Runs prefill and decode side by side on one GPU, each on its own share of the SMs."""
