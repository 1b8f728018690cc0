"""Writes the tiny checkpoints, adapters and tokenizers that tests load, and computes reference answers."""
