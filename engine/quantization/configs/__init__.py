"""Reads the `quantization_config` of each publisher, and refuses by name what the engine cannot run."""
