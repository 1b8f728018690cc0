"""Speculative decoding: a step also computes guessed tokens, and keeps those that it would have sampled."""
