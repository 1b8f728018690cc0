"""Speculative decoding: a step also computes draft tokens, and accepts those that the model samples too."""
