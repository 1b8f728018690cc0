"""Turns the scheduler's output into tensors, and runs the model on them."""
