"""Forms each step's batch from the waiting and running requests. It holds no tensors and does no I/O."""
