"""Tensor and pipeline parallelism: collectives, and how the other ranks follow rank 0."""
