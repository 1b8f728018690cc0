"""Discovers workers, connects to them, and tracks their state."""
