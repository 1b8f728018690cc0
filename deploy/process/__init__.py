"""Child processes, signals, logging, and what a process finds out about its machine."""
