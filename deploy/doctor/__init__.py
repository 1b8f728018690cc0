"""`twostroke doctor`, which diagnoses KV transfer on this host or between two running workers."""
