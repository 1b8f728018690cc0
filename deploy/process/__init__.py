"""Process plumbing for every command: child processes, signals, logging, and probes of the machine."""
