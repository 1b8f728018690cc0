"""Reads a checkpoint, plans the device's memory, and builds one rank of the model."""
