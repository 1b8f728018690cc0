"""The GPU's attention in deterministic mode. `softmax.py` explains why its bits do not depend on the step."""
