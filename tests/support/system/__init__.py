"""Helpers for tests marked `system`: network namespaces, and programs that pip does not install."""
