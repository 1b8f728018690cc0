"""The quantisation methods, and how one is chosen from a checkpoint and the flags."""
