"""Data-parallel (DP) attention: several schedulers and KV pools in one worker, which share the experts."""
