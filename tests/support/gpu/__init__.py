"""Helpers for the kernel tests: inputs, offline compilation, SM ids, and compute-sanitizer's logs."""
